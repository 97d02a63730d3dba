"""Converts a live module, on one process or on every rank of a sharded trainer."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from embserve.convert.converted import Converted
from embserve.convert.crew import Crew
from embserve.convert.expected_outputs import Case
from embserve.convert.export import structures
from embserve.convert.export.borrowing import borrowed
from embserve.convert.export.cut import Cut
from embserve.convert.export.entry import Entry, resolve
from embserve.convert.export.feature_names import Section
from embserve.convert.export.live import cut_live
from embserve.convert.export.origins import paths_of, with_origins
from embserve.convert.export.reference import Original
from embserve.convert.inventory import Inventory
from embserve.convert.torchrec_types import JAGGED, is_torchrec

# The versions that this process has saved from each module, in order.
saved_versions: WeakKeyDictionary[nn.Module, list[Path]] = WeakKeyDictionary()


def root_of(target: Any) -> nn.Module:
    """Returns the module that owns the weights, still in the wrapper that knows the ranks."""
    wrapper: Any = getattr(target, "__self__", target)
    return wrapper if is_torchrec(wrapper, "DistributedModelParallel") else resolve(target)[0]


def save_live(
    target: Any,
    example: Any,
    sections: list[Section],
    store: Callable[[Cut, Converted, list[Case]], Path],
) -> Path:
    """Converts the model, gives the module back, and then has the leading rank call `store`."""
    owner, function = resolve(target)
    inventory = Inventory(root_of(target))
    is_jagged = any(is_torchrec(leaf, *JAGGED) for _, leaf in structures.tensors_in(example))
    inventory.require_runnable(is_jagged)
    with ExitStack() as loan:
        loan.enter_context(borrowed(owner, inventory.opaque))
        entry = Entry(owner, function, example)
        inventory.keep_unchanged(Inventory(root_of(target)))
        crew = Crew(entry, inventory)

        def lead() -> Path:
            if any(is_torchrec(leaf, *JAGGED) for leaf in entry.example.values()):
                from embserve.convert.torchrec.saving import convert_jagged

                cut, model, cases = convert_jagged(entry, inventory, crew)
            else:
                cut, model, cases = _convert_plain(owner, entry, inventory, sections)
            loan.close()
            suspicion = entry.first_run.suspicion
            return store(cut, model, [replace(c, advice=suspicion or c.advice) for c in cases])

        version = crew.led_by(lead)
    saved_versions.setdefault(owner, []).append(version.resolve())
    return version


def _convert_plain(
    owner: nn.Module, entry: Entry, inventory: Inventory, sections: list[Section]
) -> tuple[Cut, Converted, list[Case]]:
    cut, free = cut_live(entry, sections)
    paths = paths_of(cut.program, inventory.tensors)
    modules = {f"{p}.weight": m for p, m in owner.named_modules() if isinstance(m, nn.Embedding)}
    embeddings = {
        name: modules[path].padding_idx for name, path in paths.items() if path in modules
    }
    model = cut.with_scored_table(cut.converted(free), embeddings)
    model = with_origins(model, cut.program, inventory, paths, entry.first_run)
    return cut, model, Original(cut, entry.run, model.masked_outputs).cases(model.manifest)
