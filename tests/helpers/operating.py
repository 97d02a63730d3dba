"""Versions to swap between, and the whole application in this process, where it starts at once."""

import json
import shutil
from contextlib import ExitStack

import torch
from starlette.testclient import TestClient
from typer.testing import CliRunner

from embserve.cli.main import app
from embserve.http import compatibility
from embserve.http.app import App
from embserve.model.cases import record_cases
from embserve.model.engine import Options
from embserve.model.loader import load_engine
from embserve.serving.batcher import Caller
from embserve.serving.service import Service
from embserve.settings import Settings
from tests.helpers.models import bare_tables, store
from tests.helpers.server import ADMIN_TOKEN, Client, Reply


def publish(model, number, value=None, *, shape=(4, 2), feature="f", dtype="fp32", spoil=None):
    """Adds a version in one step, whose table `t` is all `value`, by default its number."""
    weights = {"t": torch.full(shape, float(number if value is None else value))}
    tables = bare_tables(weights, {feature: ("t", "sum")}, {"t": dtype})
    draft = store(tables, model.parent / ".draft") / "1"
    record_cases(draft, load_engine(draft, "draft", "1", Options(map_tables=True)), [])
    if spoil:
        spoil(draft)
    if model.exists():
        draft.rename(model / str(number))
    else:
        draft.rename(draft.with_name(str(number)))
        draft.parent.rename(model)
    shutil.rmtree(draft.parent, ignore_errors=True)
    return model / str(number)


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def value_of(server, model, id_=0):
    """The first element of a row, or the status of a refusal."""
    reply = server.infer(model, {"f": [id_]})
    return reply.outputs["f"][0, 0] if reply.status == 200 else reply.status


class InProcess(Client, ExitStack):
    def __init__(self, repository, **settings):
        super().__init__()
        usual = {"admin_token": ADMIN_TOKEN, "watch_seconds": 0.02}
        self.callback(torch.set_num_threads, torch.get_num_threads())
        self.service = Service(
            Settings(repository=repository, **usual | settings), compatibility.breaks
        )
        self._client = self.enter_context(TestClient(App(self.service)))
        self._client.app_state["caller"] = Caller()

    def request(self, method, path, content=None, headers=None, over=None):
        payload = json.dumps(content).encode() if isinstance(content, dict) else content
        response = self._client.request(method, path, content=payload, headers=headers)
        return Reply(response.status_code, response.headers, response.content)
