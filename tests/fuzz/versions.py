"""Writes the small, valid models that the loader's fuzzer starts from."""

import shutil
import sys
from pathlib import Path

import torch

import embserve
from tests.helpers.models import Attender, T, bare_tables, store
from tests.helpers.operating import as_format_1
from tests.helpers.tools import ROOT


def write_plain(folder):
    """A graph that fuses whole, and bare tables of each kind."""
    shutil.copytree(ROOT / "models" / "demo" / "1", folder / "fused" / "1")
    features = {
        "a": ("floats", "sum", {"weighted": True}),
        "b": ("codes", "mean", {"unknown": "skip", "padding_id": 0}),
        "c": ("codes", "none", {"unknown": "default", "default_id": 1}),
    }
    dtypes = {"floats": "fp16", "codes": "int4"}
    store(bare_tables({"floats": T, "codes": T}, features, dtypes), folder / "tables")
    # Format 2's checksums would turn every mutant away before the loader had read it.
    as_format_1(folder / "tables" / "1")


if __name__ == "__main__":
    out = Path(sys.argv[1])
    shutil.rmtree(out, ignore_errors=True)
    write_plain(out)
    # With computed ids, a free size, and nodes that torch runs.
    example = tuple(Attender.inputs(5).values())
    as_format_1(embserve.save(Attender(), out / "mixed", example_inputs=example), cases=False)
    embserve.update_rows(out / "tables", "codes", torch.tensor([3, 0]), T[:2])
