"""A failure is visible in the reply's status, in the log, and in the readiness check."""

import errno
import os
import threading

import pytest
import torch
from torch import nn

import embserve
from embserve.http.routes import infer
from embserve.http.transport import refusals
from embserve.serving import holding
from embserve.telemetry import failures
from tests.helpers.operating import InProcess, publish, value_of
from tests.helpers.server import wait_until


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(refusals, "_failures", failures.FailureLog("embserve.http"))
    with InProcess(publish(tmp_path / "m", 1).parents[1]) as running:
        yield running


def raising(error):
    def fail(*_):
        raise error

    return fail


def logged(caplog, **fields):
    return [r for r in caplog.records if fields.items() <= vars(r).items()]


def test_every_5xx_is_logged_with_its_request_id(server, caplog, monkeypatch):
    runner, replies = server.python_runner("m"), []
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raising(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))))
        replies += server.put_rows("m", [0], [[5, 5]]), server.control("m", "unload")
    monkeypatch.setattr(server.service.repository, "versions", raising(KeyError("a slip")))
    monkeypatch.setattr(runner, "run", raising(RuntimeError("broken")))
    replies += server.get("/v2/models/m"), server.infer("m", {"f": [0]})
    replies += server.get("/v2/models/m/ready"), server.get("/v2/health/ready")
    assert [reply.status for reply in replies] == [500] * 4 + [503] * 2
    for reply in replies:
        assert logged(caplog, request_id=reply.id, status=reply.status, msg="a request failed")
    assert "No space left" in logged(caplog, request_id=replies[0].id)[0].reason
    assert "a slip" in caplog.text


def test_a_flood_of_failures_is_counted_and_hides_no_other(server, caplog, monkeypatch):
    closings = []
    monkeypatch.setattr(failures.FailureLog, "_close_later", lambda *given: closings.append(given))
    monkeypatch.setattr(infer, "BodyReader", raising(MemoryError()))
    assert [value_of(server, "m") for _ in range(40)] == [503] * 40
    monkeypatch.setattr(infer, "BodyReader", raising(KeyError()))
    assert value_of(server, "m") == 500
    assert (len(logged(caplog, status=503)), len(logged(caplog, status=500))) == (5, 1)
    for log, kind in closings:
        log._close(kind)
    assert logged(caplog, status=503, not_logged=35)


def too_much_for_torch(*_):
    torch.empty(1 << 60, dtype=torch.uint8)


@pytest.mark.parametrize(
    "fail", [raising(MemoryError()), raising(OSError(errno.ENOMEM, "")), too_much_for_torch]
)
def test_no_memory_is_a_503_wherever_it_runs_out(server, monkeypatch, fail):
    served = server.service.repository.find("m")
    for holder, name in (infer, "BodyReader"), (server.python_runner("m"), "run"):
        with monkeypatch.context() as patch:
            patch.setattr(holder, name, fail)
            server.infer("m", {"f": [0]}).assert_refused(503, "memory ran out")
    monkeypatch.setattr(served.updater, "write", fail)
    server.put_rows("m", [0], [[5, 5]]).assert_refused(503, "memory ran out")


class Clustered(nn.Module):
    """Each item's row holds the number of the head that scores it, and `slot` picks a bonus."""

    def __init__(self):
        super().__init__()
        self.t = nn.Embedding.from_pretrained(torch.tensor([[0.0], [1], [2], [1]]))
        self.heads, self.bonuses = nn.Linear(1, 3), nn.Linear(1, 2)

    def forward(self, item, slot):
        row = self.t(item)
        return self.heads(row).gather(1, row.long()) + self.bonuses(row).gather(1, slot[:, None])


@pytest.fixture
def clustered(tmp_path):
    example = torch.arange(4), torch.tensor([0, 1, 1, 0])
    return embserve.save(Clustered(), tmp_path / "m", example)


def test_a_model_whose_own_weights_index_out_of_range_fails_readiness(clustered):
    with InProcess(clustered.parent) as server:
        server.infer("m", {"item": [1], "slot": [2]}).assert_refused(400, "too large")
        assert server.get("/v2/health/ready").status == 200
        for item in range(4):  # One bad row fails only its own requests.
            server.put_rows("m", [item], [[9]])
            server.infer("m", {"item": [item], "slot": [0]}).assert_refused(500, "out of bounds")
            assert server.get("/v2/health/ready").status == 200
            server.put_rows("m", [item], [[1]])
        assert server.put_rows("m", [0, 1, 2, 3], [[9]] * 4).status == 200
        server.infer("m", {"item": [1], "slot": [0]}).assert_refused(500, "out of bounds")
        assert "out of bounds" in server.get("/v2/health/ready").json()["error"]
        with InProcess(clustered.parent) as restarted:
            assert restarted.get("/v2/health/ready").status == 503
        assert server.put_rows("m", [0, 1, 2, 3], [[1]] * 4).status == 200
        wait_until(lambda: server.get("/v2/health/ready").status == 200)


def test_a_model_whose_every_answer_overflows_fails_readiness(tmp_path):
    class Squared(nn.Embedding):
        def forward(self, item):
            return super().forward(item) ** 2

    version = embserve.save(nn.Sequential(Squared(4, 1)), tmp_path / "m", torch.arange(4))
    with InProcess(version.parent) as server:
        assert server.put_rows("m", [0, 1, 2, 3], [[1e30]] * 4, table="0").status == 200
        server.infer("m", {"input": [1]}).assert_refused(422)
        wait_until(lambda: server.get("/v2/health/ready").status == 503)


def test_health_and_metrics_answer_while_models_load_and_requests_wait(tmp_path, monkeypatch):
    publish(tmp_path / "m", 1)
    may_load, served, values = threading.Event(), holding.Served.__init__, []
    monkeypatch.setattr(holding.Served, "__init__", lambda *a: may_load.wait(30) and served(*a))
    with InProcess(tmp_path, waits=False) as server:
        early = threading.Thread(target=lambda: values.append(value_of(server, "m")))
        early.start()
        assert server.get("/v2/health/live").status == 200
        assert "loading" in server.get("/v2/health/ready").json()["error"]
        server.get("/v2/models/m/ready").assert_refused(503, "loading")
        assert (server.metric("embserve_loading"), server.metric("embserve_ready")) == (1, 0)
        may_load.set()
        early.join()
        assert values == [1]
        assert (server.metric("embserve_loading"), server.metric("embserve_ready")) == (0, 1)
