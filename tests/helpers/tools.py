"""Finds the repository's folders and the external programs that tests need."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
# The search path, including the programs that pip installed beside this Python.
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])


def missing(reason):
    """Skips the test because a tool is missing, or fails it if EMBSERVE_REQUIRE_TOOLS is set."""
    if os.environ.get("EMBSERVE_REQUIRE_TOOLS"):
        pytest.fail(reason)
    pytest.skip(reason)


def tool(name):
    return shutil.which(name, path=PATH) or missing(f"needs {name}, which is not installed")


def make_certificate(folder):
    """Creates a self-signed certificate for 127.0.0.1. Returns its file and its key's file."""
    cert, key = folder / "cert.pem", folder / "key.pem"
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([tool("openssl"), *make.split(), "-out", cert, "-keyout", key], check=True)
    return cert, key
