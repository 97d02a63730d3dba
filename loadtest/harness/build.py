"""Builds the C++ benchmarks."""

import os
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).parents[2]


def build_native(target: str) -> Path:
    """Builds one of `loadtest/native`'s targets, and returns the folder that holds it."""
    folder = _ROOT / "build" / "native-release"
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for arguments in ["-S", _ROOT, "-B", folder, "-G", "Ninja"], ["--build", folder, "-t", target]:
        subprocess.run(["cmake", *arguments], env=env, check=True, stdout=subprocess.DEVNULL)
    return folder / "loadtest" / "native"
