"""Runs embserve on the lowest release of each dependency but torch.

Their own dependencies are the newest that fit, as they are for a user with one old pin. These tests
download packages, so they are marked `slow` to keep `make test` free of the network.
"""

import os
import re
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from embserve.cli.main import app
from tests.helpers.grpc_clients import GrpcClient, infer_request
from tests.helpers.server import Server
from tests.helpers.tools import FIXTURES, ROOT

pytestmark = pytest.mark.slow

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DEPENDENCIES = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["grpc"]


def pin(dependency):
    bound = re.match(r"([\w-]+)>=([\d.]+)", dependency)
    assert bound, f"{dependency} has no lower bound"
    return f"{bound[1]}=={bound[2]}"


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    """Puts the old releases first on the path. Torch and embserve come from this environment."""
    site = tmp_path_factory.mktemp("site")
    pins = [pin(dependency) for dependency in DEPENDENCIES if not dependency.startswith("torch>")]
    flags = "--quiet --no-compile --no-warn-conflicts --target"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *flags.split(), site, *pins], check=True
    )
    return os.environ | {"PYTHONPATH": str(site)}


@pytest.fixture(scope="module")
def server(env):
    with Server("--demo", "--http-workers", 2, "--grpc-port", 0, env=env) as server:
        yield server


def run(env, *arguments):
    command = [sys.executable, "-m", "embserve", *map(str, arguments)]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Warning:" not in result.stderr
    return result.stdout


def test_the_demo_answers(server):
    ranking = {"context": {"user": "u17"}, "instances": [{"item": "m3"}, {"item": "m14"}]}
    assert len(server.predict("demo", ranking).json()["predictions"]) == 2
    reply = server.infer("demo", {"dense": [[0.5, 0.1]], "user": [7], "item": [3], "genres": [1]})
    assert 0 < reply.outputs["probability"].item() < 1
    server.get("/v2/models/absent").assert_refused(404)


def test_grpc_answers(server):
    arrays = {name: np.array([3]) for name in ("user", "item")}
    with GrpcClient(server.grpc_address) as client:
        assert client.call("ModelMetadata", {"name": "demo"}).name == "demo"
        assert len(client.call("ModelInfer", infer_request("demo", arrays)).outputs) == 2


def test_the_server_describes_itself(server):
    assert server.get("/openapi.json").json()["paths"]
    assert server.get("/v2/models/demo").json()["name"] == "demo"
    assert b"embserve_" in server.get("/metrics").body
    assert server.log()  # Every line must parse as JSON, which a library's warning would not.


def test_a_load_test_writes_its_report(env, server, tmp_path):
    flags = "--model demo --concurrency 1 --duration 1 --warmup 0 --max-error-rate 0 --report"
    run(env, "loadtest", f"http://{server.address}", *flags.split(), tmp_path / "report.html")
    assert "<svg" in (tmp_path / "report.html").read_text()


def test_import_then_inspect(env, tmp_path):
    dlrm = FIXTURES / "dlrm"
    flags = "--spec", dlrm / "spec.toml", "--check", dlrm / "cases.json", "--dtype", "int8"
    run(env, "import", dlrm / "model.safetensors", "--out", tmp_path / "ctr", *flags)
    assert "int8" in run(env, "inspect", tmp_path / "ctr")


def test_every_command_has_help(env):
    commands = [[], *([command.name] for command in app.registered_commands)]
    with ThreadPoolExecutor(2) as pool:
        for text in pool.map(lambda words: run(env, *words, "--help"), commands):
            assert "Usage" in text
