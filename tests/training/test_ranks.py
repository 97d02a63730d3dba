"""Saves and publishes under DistributedModelParallel, on two gloo ranks over loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.server import die_with_parent, wait_until
from tests.training.ranks import SCENARIOS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Runs every scenario in one pair of processes, since TorchRec is slow to import."""
    folder = tmp_path_factory.mktemp("ranks")
    with (folder / "log").open("w") as log:
        ranks = [
            subprocess.Popen(
                [sys.executable, "-W", "ignore", "-m", "tests.training.ranks", str(rank), folder],
                cwd=Path(__file__).parents[2],
                env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
                stderr=log,
                preexec_fn=die_with_parent,
            )
            for rank in (0, 1)
        ]
    try:
        wait_until(lambda: all(rank.poll() is not None for rank in ranks), 600)
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.mark.parametrize("name", SCENARIOS)
def test_on_two_ranks(folder, name):
    assert len(list(folder.glob(f"{name}.*.passed"))) == 2, (folder / "log").read_text()[-6000:]
