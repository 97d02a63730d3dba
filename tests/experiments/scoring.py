"""What the tests of `embserve score` share."""

from functools import cache

import pytest

import embserve
from embserve.errors import EmbserveError
from tests.helpers.operating import command
from tests.helpers.tools import ROOT

pa, pq = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet"])

DEMO = ROOT / "models" / "demo"


@cache
def demo():
    return embserve.load(DEMO)


def probabilities(rows):
    """Returns the demo's answer for each row, sent alone and without any table."""
    requests = ({name: [own] for name, own in row.items() if own is not None} for row in rows)
    return pytest.approx([demo().infer(own)["probability"].item() for own in requests], abs=1e-6)


def written(path, content):
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    else:
        pq.write_table(pa.table(content), path)
    return path


def score(model, file, *flags):
    """Returns the result's columns, and what the command printed."""
    out = file.with_name("out.parquet")
    printed = command("score", model, file, "--out", out, *flags)
    return pq.read_table(out).to_pydict(), printed


def refusal(model, file, *flags):
    """Returns the error, once it has checked that the command left no file behind."""
    before = sorted(file.parent.iterdir())
    with pytest.raises(EmbserveError) as caught:
        score(model, file, *flags)
    assert sorted(file.parent.iterdir()) == before
    assert "\n" not in str(caught.value)
    return str(caught.value)
