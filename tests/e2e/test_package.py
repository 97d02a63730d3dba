"""An sdist builds a wheel, and that wheel serves the demo with no checkout in sight."""

import os
import subprocess
import sys
import sysconfig

import pytest

from tests.helpers.server import Server
from tests.helpers.tools import PATH, ROOT

pytestmark = pytest.mark.native


def test_the_wheel_from_the_sdist_serves_the_demo(tmp_path):
    def run(*arguments, cwd=tmp_path):
        # Unoptimized and without CUDA: this is about what the packages hold, and should be quick.
        build = {"EMBSERVE_CUDA": "OFF", "CMAKE_ARGS": "-DCMAKE_CXX_FLAGS_RELEASE=-O0"}
        subprocess.run(
            [sys.executable, *arguments],
            cwd=cwd,
            env=os.environ | build | {"PATH": PATH},
            check=True,
        )

    run(
        "-c", f"from scikit_build_core import build; build.build_sdist({str(tmp_path)!r})", cwd=ROOT
    )
    (sdist,) = tmp_path.glob("*.tar.gz")
    run(
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--no-cache-dir",
        "--target",
        "site",
        sdist,
    )

    # -S keeps out the hook of the editable install, which would lead back to the checkout.
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])}
    command = sys.executable, "-S", tmp_path / "site" / "bin" / "embserve"
    with Server("--demo", command=command, env=env, cwd=tmp_path) as server:
        reply = server.infer(
            "demo", {"dense": [[0.5, 0.1]], "user": [7], "item": [3], "genres": [1]}
        )
        assert 0 < reply.outputs["probability"].item() < 1
