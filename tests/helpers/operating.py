"""Publishes versions to swap between, and runs the server in this process for a fast start."""

import json
import shutil
from contextlib import ExitStack

import torch
from starlette.testclient import TestClient
from typer.testing import CliRunner

from embserve.cli.main import app
from embserve.http.app import App
from embserve.http.routes.infer import InferHandler
from embserve.launch import build_access, build_api, build_service
from embserve.runtime.loader import Loader
from embserve.runtime.recorded_cases import record_cases
from embserve.serving.caller import Caller
from embserve.serving.link import Link
from embserve.settings import Settings
from tests.helpers.models import bare_tables, store
from tests.helpers.server import ADMIN_TOKEN, Client, Reply, wait_until


def publish(model, number, value=None, *, shape=(4, 2), feature="f", dtype="fp32", spoil=None):
    """Adds a version atomically. Its table `t` is filled with `value`, by default `number`."""
    weights = {"t": torch.full(shape, float(number if value is None else value))}
    tables = bare_tables(weights, {feature: ("t", "sum")}, {"t": dtype})
    draft = store(tables, model.parent / ".draft") / "1"
    record_cases(draft, Loader(maps_tables=True).open(draft, "draft").engine, [])
    if spoil:
        spoil(draft)
    if model.exists():
        draft.rename(model / str(number))
    else:
        draft.rename(draft.with_name(str(number)))
        draft.parent.rename(model)
    shutil.rmtree(draft.parent, ignore_errors=True)
    return model / str(number)


def as_format_1(version, cases=True):
    """Rewrites a version in format 1. It has checksums, in `cases.json`, only if `cases` is set."""
    manifest = json.loads((version / "manifest.json").read_text())
    sums = {f["name"]: f["crc32"] for f in manifest["files"] if f["name"].endswith("safetensors")}
    for key in "id", "breaks", "files":
        del manifest[key]
    (version / "manifest.json").write_text(json.dumps(manifest | {"format_version": 1}))
    path = version / "cases.json"
    if cases and path.exists():
        path.write_text(json.dumps(json.loads(path.read_text()) | {"crc32": sums}))
    else:
        path.unlink(missing_ok=True)
    return version


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def value_of(server, model, id_=0):
    """Returns the first value of row `id_`, or the HTTP status if the request is refused."""
    reply = server.infer(model, {"f": [id_]})
    return reply.outputs["f"][0, 0] if reply.status == 200 else reply.status


class InProcess(Client, ExitStack):
    def __init__(self, repository, waits=True, **settings):
        super().__init__()
        usual = {"admin_token": ADMIN_TOKEN, "watch_seconds": 0.02}
        self.callback(torch.set_num_threads, torch.get_num_threads())
        settings = Settings(repository=repository, **usual | settings)
        self.service = self.enter_context(build_service(settings))
        with self.service.new_link() as (files, port):
            link = Link(files)
        infer = InferHandler(link, build_access(settings), settings.max_body_bytes)
        app = App(infer, build_api(settings, self.service))
        self._client = self.enter_context(TestClient(app))
        self._client.app_state["caller"] = Caller()

        async def start():
            link.start()
            self.service.start().add_done_callback(lambda _: link.drive(port))

        async def stop():
            link.close()
            self.service.abandon_link(port)
            await self.service.stop()

        self._client.portal.call(start)
        self.callback(self._client.portal.call, stop)
        if waits:
            wait_until(lambda: not self.service.loading)

    def python_runner(self, model):
        """Sends the model's batches through its runner's `run`, which a test can then replace."""
        served = self.service.repository.find(model)
        with served.updater.pause(False):
            served.engine.executor.runner.native = None
        return served.engine.executor.runner

    def request(self, method, path, content=None, headers=None, over=None):
        payload = json.dumps(content).encode() if isinstance(content, dict) else content
        response = self._client.request(method, path, content=payload, headers=headers)
        return Reply(response.status_code, response.headers, response.content)
