import json
import signal
from dataclasses import dataclass

import pytest

from embserve.cli.main import app
from tests.helpers.models import Attender, T, bare_tables, converted, store
from tests.helpers.server import ADMIN_TOKEN, Server


@dataclass
class Run:
    status: int
    printed: str
    progress: str
    json: dict | None


@pytest.fixture
def loadtest(tmp_path, capsys, monkeypatch):
    """Runs the command in this process, for a short time unless told otherwise."""

    def run(url, *flags, model="m"):
        file = tmp_path / "results.json"
        usual = ["--duration", 0.3, "--warmup", 0, "--json", file]
        usual += ["--model", model] if model else []
        status = app(["loadtest", url, *map(str, [*usual, *flags])], standalone_mode=False)
        results = json.loads(file.read_text()) if file.exists() else None
        return Run(status or 0, *capsys.readouterr(), results)

    monkeypatch.setenv("EMBSERVE_ADMIN_TOKEN", ADMIN_TOKEN)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    features = {"bag": ("t", "mean"), "rows": ("t", "none"), "w": ("t", "sum", {"weighted": True})}
    store(bare_tables({"t": T}, features), root / "tables")
    store(converted(Attender)[1], root / "attender")
    flags = "--demo", "--threads", 1, "--grpc-port", 0
    with Server(root, *flags, "--admin-token", ADMIN_TOKEN) as running:
        yield running
