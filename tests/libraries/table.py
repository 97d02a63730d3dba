"""Reads and rewrites the table of library models in docs/libraries.md.

`make libraries-table` rewrites it.
"""

import importlib
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import embserve
from tests.helpers.tools import ROOT
from tests.libraries import specimen

PAGE = ROOT / "docs" / "libraries.md"
HEADER = "| Library | Model | Imports | Operations that run in torch |\n|---|---|---|---|\n"
BUILDERS = {
    "torch-rechub": "rechub_models",
    "DeepCTR-Torch": "deepctr_models",
    "FuxiCTR": "fuxictr_models",
    "RecBole": "recbole_models",
}


def builders(library):
    """Imports the library only now, because that takes seconds and most test runs don't need it."""
    return importlib.import_module(f"tests.libraries.{BUILDERS[library]}").MODELS


def listed(library):
    """Returns the page's row for each of the library's models."""
    rows = re.finditer(rf"^\| {library} \| (.+?) \|.*", PAGE.read_text(), re.M)
    return {row[1]: row[0] for row in rows}


def found(library, name):
    """Imports the model, checks its answers, and returns its row."""
    model = specimen.built(builders(library)[name])
    with tempfile.TemporaryDirectory() as scratch:
        try:
            version = specimen.save(model, Path(scratch) / "model")
        except embserve.ModelError as error:
            # A model that fails by itself is a mistake in its builder, and must fail the test.
            model.entry(model.pack(model.draw(4)))
            return f"| {library} | {name} | No: {_cause(error)} | |"
        left = ", ".join(specimen.ops_in_torch(model, version))
    return f"| {library} | {name} | Yes | {left or 'None: it is wholly native'} |"


def _cause(error):
    """Returns the message without its advice and its path, which differs between machines."""
    message, _, place = str(error).partition(" (at ")
    cause = message.removeprefix("torch.export can't trace the model: ").split(": ")[0]
    line = re.search(r"\w+\.py:\d+", place)
    return f"{cause} (`{line[0]}`)" if line else cause


def rewrite():
    models = [(library, name) for library in BUILDERS for name in sorted(builders(library))]
    torch.set_num_threads(1)
    with ProcessPoolExecutor(2) as pool:
        rows = list(pool.map(found, *zip(*models, strict=True)))
    before, _ = PAGE.read_text().split(HEADER)
    PAGE.write_text(before + HEADER + "".join(f"{row}\n" for row in rows))


if __name__ == "__main__":
    rewrite()
