import json
import os
import shlex
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest

from embserve import _native
from tests.helpers.server import Server
from tests.helpers.tools import FIXTURES, ROOT, tool

DLRM = FIXTURES / "dlrm"


def run(*arguments, **env):
    command = [sys.executable, "-m", "embserve", *map(str, arguments)]
    return subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, timeout=120
    )


def test_version_and_info():
    assert run("--version").stdout == f"embserve {version('embserve')}\n"
    facts = dict(line.split(":", 1) for line in run("info").stdout.splitlines())
    assert facts["instruction set"].split()[0] == _native.isa()
    assert {"threads", "huge pages", "CUDA"} <= set(facts)


def test_import_then_inspect(tmp_path):
    flags = ["--spec", DLRM / "spec.toml", "--check", DLRM / "cases.json", "--dtype", "int8"]
    imported = run("import", DLRM / "model.safetensors", "--out", tmp_path / "ctr", *flags)
    assert "Checked 8 cases" in imported.stdout
    lines = [
        line.split()
        for line in run(
            "inspect", tmp_path / "ctr", "--gpu-table-bytes", "1KiB"
        ).stdout.splitlines()
    ]
    assert ["t_genre", "19", "8", "int8", "304", "B", "cuda"] in lines
    assert ["t_user", "61", "8", "int8", "976", "B", "cpu"] in lines
    with Server(tmp_path) as server:
        assert server.predict("ctr", shlex.split(" ".join(lines[-1]))[-1].encode()).status == 200


def test_the_demo_prints_a_curl_line_that_works_and_so_does_the_readmes():
    with Server("--demo") as server:
        _, printed = server.process.stdout.readline(), server.process.stdout.readline()
        readme = (ROOT / "README.md").read_text()
        documented = "curl" + readme.partition("\ncurl")[2].partition("```")[0]
        tool("curl")
        predicted, recommended = (
            json.loads(
                subprocess.check_output(line, shell=True, env=os.environ | {"no_proxy": "*"})
            )
            for line in (printed, documented.replace("127.0.0.1:8000", server.address))
        )
    assert 0 < predicted["predictions"][0]["probability"] < 1
    shown = json.loads(readme.partition("```json")[2].partition("```")[0])["items"]
    assert recommended["items"] == [
        own | {"score": pytest.approx(own["score"], abs=1e-3)} for own in shown
    ]


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        (["serve", "--port", "0"], {}, "or pass --demo"),
        (["serve", DLRM, "--port", "0"], {}, "holds no model"),
        (["serve", "--demo"], {"EMBSERVE_THREADS": "0"}, "--threads: Input should be greater"),
        (["info"], {"EMBSERVE_ISA": "sse9"}, "this processor runs only: portable"),
        (["inspect", "absent"], {}, "absent is not a folder"),
        (["import", "absent.pt", "--out", "absent"], {}, "absent.pt: No such file"),
        (["import", DLRM / "state_dict.pt", "--out", "absent"], {}, "--spec"),
    ],
)
def test_a_mistake_gives_one_clear_line(arguments, env, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Where a draft spec is written.
    result = run(*arguments, **env)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert message in line


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("serve", "--demo", "--port", taken.getsockname()[1])
    assert result.returncode == 1
    assert "change --host or --port" in result.stderr
