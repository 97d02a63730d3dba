import logging

import pytest


@pytest.fixture(autouse=True)
def no_trace_log(monkeypatch):
    """Keeps pytest from capturing torch's trace log, which would slow down every export.

    torch writes that log whenever it has a handler, and pytest adds one unless it propagates.
    """
    log = logging.getLogger("torch.__trace")
    monkeypatch.setattr(log, "propagate", True)
    monkeypatch.setattr(log, "handlers", [])
