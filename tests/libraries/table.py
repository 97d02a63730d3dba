"""Reads and rewrites the table of library models in docs/libraries.md.

`make libraries-table` rewrites it.
"""

import importlib
import re
import tempfile
from pathlib import Path

import embserve
from tests.helpers.tools import ROOT
from tests.libraries import specimen

PAGE = ROOT / "docs" / "libraries.md"
HEADER = "| Library | Model | Imports | Operations that run in torch |\n|---|---|---|---|\n"
NATIVE = "None: wholly native"
BUILDERS = {
    "torch-rechub": "rechub_models",
    "DeepCTR-Torch": "deepctr_models",
    "FuxiCTR": "fuxictr_models",
    "RecBole": "recbole_models",
}


def builders(library):
    """Imports the library only now, because that takes seconds and most test runs don't need it."""
    return importlib.import_module(f"tests.libraries.{BUILDERS[library]}").MODELS


def models():
    return [(library, name) for library in BUILDERS for name in sorted(builders(library))]


def listed():
    """Returns the page's row for each library and model."""
    rows = re.finditer(rf"^\| ({'|'.join(BUILDERS)}) \| (.+?) \|.*", PAGE.read_text(), re.M)
    return {row.groups(): row[0] for row in rows}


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
    return f"| {library} | {name} | Yes | {left or NATIVE} |"


def _cause(error):
    """Returns the message without its advice and its path, which differs between machines."""
    message, _, place = str(error).partition(" (at ")
    cause = re.split("[:,] ", message.removeprefix("torch.export can't trace the model: "))[0]
    line = re.search(r"\w+\.py:\d+", place)
    return f"{cause} (`{line[0]}`)" if line else cause


def section(rows):
    """Returns the end of the page: the totals, and then the table."""
    imported, native = (sum(text in row for row in rows) for text in ("| Yes |", NATIVE))
    totals = f"Of these {len(rows)} models, {imported} import, and {native} are wholly native."
    return f"{totals}\n\n{HEADER}" + "".join(f"{row}\n" for row in rows)


def rewrite():
    rows = [found(library, name) for library, name in models()]
    PAGE.write_text(re.split(r"(?m)^Of these \d+ models", PAGE.read_text())[0] + section(rows))


if __name__ == "__main__":
    rewrite()
