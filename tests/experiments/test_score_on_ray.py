"""`embserve score --ray`, on a real cluster that can reach only loopback."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

from loadtest.harness.ray_nodes import ray_nodes
from tests.experiments.scoring import DEMO, pq, score, written
from tests.helpers.tools import missing


@pytest.mark.slow
def test_ray_gives_the_same_rows_in_the_same_order(tmp_path, monkeypatch):
    if not find_spec("ray"):
        missing("needs Ray: install embserve[ray]")
    (parts := tmp_path / "parts").mkdir()
    for part, count in enumerate([40_000, 3, 20]):  # The first part takes the longest.
        users = [None if row == 2 else f"u{row % 97}" for row in range(count)]
        columns = {"user": users, "item": [f"m{part + 1}"] * count}
        written(
            parts / f"{part}.parquet", columns | ({"history": [["m9"]] * count} if part else {})
        )
    flags = ["--keep", "user", "--on-error", "skip"]
    expected, _ = score(DEMO, parts, *flags)
    # Ray lowers its actors' priority, and the other tests would then starve them.
    monkeypatch.setenv("RAY_worker_niceness", "0")
    with ray_nodes(1) as nodes:
        command = ["score", DEMO, "parts", "--out", "ray.parquet", "--ray", nodes.address, *flags]
        done = subprocess.run(
            [sys.executable, "-m", "embserve", *command],
            cwd=tmp_path,
            env=os.environ | nodes.variables,
            capture_output=True,
            text=True,
            timeout=240,
        )
    assert done.returncode == 0, done.stderr
    assert pq.read_table(tmp_path / "ray.parquet").to_pydict() == expected
