"""An sdist builds a wheel, and that wheel serves the demo without access to the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.helpers.server import Server
from tests.helpers.tools import PATH, ROOT

pytestmark = pytest.mark.slow


def python(*arguments, cwd):
    # Without CUDA, and unoptimized unless a compiler cache has the objects: this should be quick.
    env = os.environ | {"EMBSERVE_CUDA": "OFF", "PATH": PATH, "CCACHE_BASEDIR": str(cwd)}
    if "CMAKE_CXX_COMPILER_LAUNCHER" not in env:
        env["CMAKE_ARGS"] = "-DCMAKE_CXX_FLAGS_RELEASE=-O0"
    subprocess.run([sys.executable, *arguments], cwd=cwd, env=env, check=True)


def test_the_wheel_from_the_sdist_serves_the_demo(tmp_path):
    make_sdist = f"from scikit_build_core import build; build.build_sdist({str(tmp_path)!r})"
    python("-c", make_sdist, cwd=ROOT)
    (sdist,) = tmp_path.glob("*.tar.gz")
    shutil.unpack_archive(sdist, tmp_path / "unpacked")
    (source,) = (tmp_path / "unpacked").iterdir()
    flags = "--no-index --no-deps --no-build-isolation --config-settings=build-dir=build/wheel"
    python("-m", "pip", "install", *flags.split(), "--target", tmp_path / "site", ".", cwd=source)
    shutil.rmtree(source)

    # -S keeps out the hook of the editable install, which would lead back to the checkout.
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])}
    command = sys.executable, "-S", tmp_path / "site" / "bin" / "embserve"
    with Server("--demo", command=command, env=env, cwd=tmp_path) as server:
        reply = server.infer(
            "demo", {"dense": [[0.5, 0.1]], "user": [7], "item": [3], "genres": [1]}
        )
        assert 0 < reply.outputs["probability"].item() < 1
        assert b"function poll" in server.get("/").body  # The status page's files are in the wheel.
