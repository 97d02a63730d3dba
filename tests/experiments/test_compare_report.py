"""What `embserve compare` shows, in a terminal and in a real browser."""

import json
import os
import subprocess
import sys

import pyarrow as pa
import pytest

from loadtest.workloads.experiments import Traffic, simulate, write
from tests.helpers.browser import LAPTOP, PHONE, chromium, scrolls_sideways
from tests.helpers.operating import command

HOSTILE = "</title><img src=x onerror=alert(1)>[/bold]\x1b[2J'--" + "w" * 60


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Returns the printed text, the JSON and the page's path."""
    folder = tmp_path_factory.mktemp("log")
    rows, clicks = simulate(Traffic(2000, percent=20, lift=1.4), 0)
    for name, text in ("model", HOSTILE), ("split", f"1=70 2=30 by {HOSTILE}"):
        rows = rows.drop_columns(name).append_column(name, pa.repeat(text, len(rows)))
    flags = "--model", HOSTILE, "--json", folder / "out.json", "--report", folder / "out.html"
    text = command("compare", write(folder, rows, clicks), *flags)
    return text, json.loads((folder / "out.json").read_text()), folder / "out.html"


def test_the_terminal_shows_the_figures_and_the_verdict(run):
    text, results, _ = run
    version = results["versions"]["2"]
    row = f"2 {version['requests']:,} {version['users']:,} {version['click_rate']:.2%}"
    words = " ".join(text.split())
    assert row in words
    assert words.endswith(results["verdict"])
    assert "warning: The users are off from the split" in text
    assert text.startswith(HOSTILE.replace("\x1b", "?"))
    assert "\x1b" not in text


def test_the_report_is_one_page_that_fits_and_keeps_names_as_text(run):
    _, results, file = run
    backgrounds, fetched = set(), set()
    with chromium() as browser:
        for size, scheme in (LAPTOP, "light"), (PHONE, "dark"):
            page = browser.new_page(viewport=size, color_scheme=scheme)
            page.on("request", lambda request: fetched.add(request.url))
            page.goto(file.as_uri())
            assert page.text_content("h1") == f"Versions of {HOSTILE}"
            assert page.text_content(".verdict") == results["verdict"]
            assert page.text_content("p.warning") == results["warnings"][0]
            assert [page.locator(tag).count() for tag in ("img", "script", "svg")] == [0, 0, 2]
            assert not scrolls_sideways(page)
            track, bar = (page.locator(part).first.bounding_box() for part in (".track", ".range"))
            assert track["width"] / 2 < bar["x"] - track["x"] < track["width"] - bar["width"]
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert (len(backgrounds), fetched) == (2, {file.as_uri()})


# The signal arrives during an endless series of queries. Importing torch would fail.
STOPPED = """
import os, signal, sys, threading
sys.modules["torch"] = None
from embserve.cli.main import main
from embserve.experiments.compare import comparison

def load(database, *_):
    assert os.listdir(os.environ["TMPDIR"])
    threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGTERM]).start()
    while True:
        database.execute("SELECT max(hash(range)) FROM range(50_000_000)")

comparison.load = load
main()
"""


def test_a_stopped_comparison_removes_its_temporary_folder(tmp_path):
    arguments = sys.executable, "-c", STOPPED, "compare", "log", "--model", "home"
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (130, "")
    assert not any(tmp_path.iterdir())
