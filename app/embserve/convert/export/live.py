"""Exports and cuts a live module, and tries again where export fixed a size by accident."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import torch
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shape_config

from embserve.convert.export import user_lines
from embserve.convert.export.cut import Cut
from embserve.convert.export.entry import Entry
from embserve.convert.export.feature_names import Section
from embserve.convert.export.lengths import answers, answers_if_short, free_lengths, resized
from embserve.convert.export.stand_ins import LOOSE, standing_in
from embserve.convert.export.symbolic_sizes import is_fixed
from embserve.convert.export.tracing import export, sequences_among
from embserve.errors import ModelError

_Example = Mapping[str, torch.Tensor]

_log = logging.getLogger("embserve.import")


def cut_live(entry: Entry, sections: Sequence[Section]) -> tuple[Cut, set[str]]:
    """Returns the cut model, and the symbols of the lengths that each request may choose."""
    try:
        cut = _cut(entry, sections)
    except ModelError:
        if not entry.restore_rows():
            raise
        cut = _cut(entry, sections)
    free = free_lengths(cut, entry.run)
    stuck = _stuck_sequences(entry, cut, free)
    if not stuck:
        return cut, free
    # It helps if the example's length is not the very one at which the model cuts its input.
    lengths = ({name: entry.example[name].shape[1] + step for name in stuck} for step in (1, -1))
    examples = (_with_lengths(entry.example, own) for own in lengths)
    example = next((e for e in examples if answers(entry.run, list(e.values()))), entry.example)
    # This way of tracing writes a slice's length as a formula.
    oblivious = shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    with suppress(ModelError), oblivious:
        other = Cut(_export_loosely(entry, example) or _export(entry, example), sections)
        other_free = free_lengths(other, entry.run)
        if _free_inputs(other, other_free) >= _free_inputs(cut, free) | stuck:
            return other, other_free
    _log.warning(
        "requests must give these inputs the example's length, because the model needs that length "
        "as a plain number, or derives it from another input's: %s",
        ", ".join(sorted(stuck)),
    )
    return cut, free


def _cut(entry: Entry, sections: Sequence[Section]) -> Cut:
    try:
        return Cut(_export(entry, entry.example), sections)
    except ModelError:
        if not sequences_among(entry.example):
            raise
        # Code such as `np.arange(x.shape[1])` can be traced only with a plain number.
        return Cut(_export(entry, entry.example, with_lengths=False), sections)


def _with_lengths(example: _Example, lengths: Mapping[str, int]) -> _Example:
    return {n: resized(t, 1, lengths[n]) if n in lengths else t for n, t in example.items()}


def _free_inputs(cut: Cut, free: set[str]) -> set[str]:
    return {ref.name for ref, axis in cut.free_axes(free) if axis == 1}


def _stuck_sequences(entry: Entry, cut: Cut, free: set[str]) -> set[str]:
    """Returns the inputs whose length is fixed, although the module takes a shorter one."""
    read = {ref.name for output in cut.program.outputs for ref in cut.program.inputs_behind(output)}
    fixed = read & set(sequences_among(entry.example)) - _free_inputs(cut, free)
    stuck = set()
    for length in {entry.example[name].shape[1] for name in fixed}:
        alike = {name for name in fixed if entry.example[name].shape[1] == length}
        shorter = _with_lengths(entry.example, dict.fromkeys(alike, min(length - 1, 2)))
        if answers_if_short(entry.run, list(shorter.values()))[1] is not None:
            stuck |= alike
    return stuck


def _export(entry: Entry, example: _Example, with_lengths: bool = True) -> ExportedProgram:
    failure = None
    try:
        if _has_free_batch(exported := export(entry, [example], with_lengths=with_lengths)):
            return exported
    except ModelError as error:
        failure = error
    if loose := _export_loosely(entry, example, with_lengths):
        return loose
    raise failure or _why_batch_is_fixed(entry, example, with_lengths)


def _why_batch_is_fixed(entry: Entry, example: _Example, with_lengths: bool) -> ModelError:
    """Exports once more, and watches for the line that fixes the batch size."""
    lines: list[str] = []

    def watch(inputs: _Example) -> Any:
        rows: list[Any] = [tensor.shape[0] for tensor in inputs.values() if tensor.dim()]
        sizes = [size.node for size in rows if not is_fixed(size)]
        return user_lines.watching(entry.code, lambda: any(s.expr.is_number for s in sizes), lines)

    with patch.object(entry, "around", watch):
        export(entry, [example], with_lengths=with_lengths)
    if not lines and any(len(tensor) < 2 for tensor in example.values() if tensor.dim()):
        return ModelError("each example input needs two or more rows, or export fixes its size")
    return ModelError(
        "the model needs the batch size as a plain number, as NumPy, `range` or a constant shape "
        "does, so it would take only batches of the example's size: use torch's operations with "
        f"`x.shape[0]`, as in `torch.arange(n).expand(x.shape[0], -1)`{''.join(lines)}"
    )


def _export_loosely(
    entry: Entry, example: _Example, with_lengths: bool = True
) -> ExportedProgram | None:
    with suppress(ModelError), standing_in(LOOSE, entry.code):
        if _has_free_batch(exported := export(entry, [example], with_lengths=with_lengths)):
            return exported
    return None


def _has_free_batch(exported: ExportedProgram) -> bool:
    """Whether the length of some input that the model reads may vary."""
    given = exported.graph_signature.user_inputs
    inputs = [n.meta["val"] for n in exported.graph.nodes if n.name in given and n.users]
    sizes = [tensor.shape[0] for tensor in inputs if tensor.dim()]
    return not sizes or not all(map(is_fixed, sizes))
