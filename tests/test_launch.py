"""How a server is wired together from its settings."""

import pickle
import subprocess
import sys

import pytest

from embserve import launch
from embserve.cluster import actors
from embserve.errors import EmbserveError
from embserve.settings import Settings


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"shards": 2}, "both --ray"),
        ({"replicas": 2}, "both --ray"),
        ({"ray": "127.0.0.1:1"}, "--shards N"),
        ({"ray": "127.0.0.1:1", "shards": 2, "device": "cuda"}, "--device cpu"),
    ],
)
def test_flags_that_dont_go_together_are_refused(settings, words):
    with pytest.raises(EmbserveError, match=words):
        launch.serve(Settings(demo=True, port=0, **settings), print)


def test_each_deployment_has_its_own_secret_and_shards_get_no_other(monkeypatch):
    sent = []

    def started(*arguments, **options):
        sent.append(pickle.dumps((arguments, options)))
        raise EmbserveError("no cluster")

    monkeypatch.setattr(actors, "started", started)
    secrets = {"api_key": "front-key", "admin_token": "front-token"}
    for _ in range(2):
        with pytest.raises(EmbserveError, match="no cluster"):
            launch.serve(Settings(demo=True, port=0, ray="127.0.0.1:1", shards=2, **secrets), print)
    assert sent[0] != sent[1]
    assert b"SecretStr" in sent[0] and b"front-" not in sent[0]


@pytest.mark.parametrize(
    ("cores", "gibibytes", "workers"),
    [(1, 64, 1), (4, 64, 1), (5, 64, 2), (16, 64, 7), (192, 512, 32), (64, 4, 5), (64, 0, 1)],
)
def test_http_workers_follow_the_cores_within_the_memory(cores, gibibytes, workers):
    assert launch.default_http_workers(cores, gibibytes << 30) == workers


def test_grpc_without_its_extra_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    with pytest.raises(EmbserveError, match=r"pip install 'embserve\[grpc\]'"):
        launch.serve(Settings(demo=True, port=0, grpc_port=0), print)


def test_a_single_machine_never_imports_ray():
    code = """
import os, sys
from embserve.cli import main
from embserve.launch import Settings, serve
serve(Settings(demo=True, port=0), lambda *_: os._exit(7 + ("ray" in sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 7


def test_an_http_worker_imports_without_torch():
    code = "import sys, embserve.front.worker; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
