"""Importing the libraries, as these tests do it, makes no network call."""

import subprocess
import sys

import pytest

from tests.helpers.tools import ROOT

pytestmark = pytest.mark.slow

# The hook prints each attempt and stops it, even on a thread whose errors a library would swallow.
PROGRAM = """
import sys

def refuse(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect", "socket.sendto"):
        print("network call:", event, arguments)
        raise OSError("no network")

sys.addaudithook(refuse)
from tests.libraries import table

for library in table.BUILDERS:
    next(iter(table.builders(library).values()))()
"""


def test_no_library_calls_home():
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "network call" not in done.stdout
