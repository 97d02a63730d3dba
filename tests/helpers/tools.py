import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
# With the tools that pip put beside this Python.
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])


def missing(reason):
    """Skips the test, except where EMBSERVE_REQUIRE_TOOLS says that everything is installed."""
    if os.environ.get("EMBSERVE_REQUIRE_TOOLS"):
        pytest.fail(reason)
    pytest.skip(reason)


def tool(name):
    return shutil.which(name, path=PATH) or missing(f"needs {name}, which is not installed")


def make_certificate(folder):
    """Returns the files of a certificate for 127.0.0.1, and of its key."""
    cert, key = folder / "cert.pem", folder / "key.pem"
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([tool("openssl"), *make.split(), "-out", cert, "-keyout", key], check=True)
    return cert, key
