import gc
import logging
import os

import pytest

import embserve
from embserve.tables import cuda

pytest.register_assert_rewrite("tests.helpers")


# These go first, so that no worker starts one when the others are nearly done.
LONGEST = "on_ray", "package", "lowest", "contexts", "docs", "commands", "repository"


def pytest_configure():
    # Servers read this variable themselves. `make gpu-check` sets it to rerun tests on a GPU.
    embserve.load.__kwdefaults__["device"] = os.environ.get("EMBSERVE_DEVICE", "cpu")


def pytest_collection_modifyitems(items):
    place = {f"test_{name}": index for index, name in enumerate(LONGEST)}
    items.sort(key=lambda item: place.get(item.path.stem, len(place)))


def pytest_collection_finish():
    # Unloading a model runs a full collection, which would otherwise walk every imported module.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := cuda.why_unusable()):
        pytest.skip(f"needs a GPU: {reason}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def no_trace_log(monkeypatch):
    """Keeps pytest from capturing torch's trace log, which would slow down every export.

    torch writes that log whenever it has a handler, and pytest adds one unless it propagates.
    """
    log = logging.getLogger("torch.__trace")
    monkeypatch.setattr(log, "propagate", True)
    monkeypatch.setattr(log, "handlers", [])
