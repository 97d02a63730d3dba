"""Exports and cuts a live module, and tries again where export fixed a size by accident."""

import builtins
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shape_config

from embserve.convert.export import user_lines
from embserve.convert.export.cut import Cut
from embserve.convert.export.entry import Entry
from embserve.convert.export.feature_names import Section
from embserve.convert.export.lengths import answers, answers_if_short, free_lengths, resized
from embserve.convert.export.symbolic_sizes import is_fixed
from embserve.convert.export.tracing import export, sequences_among
from embserve.errors import ModelError
from embserve.model.graph import find_all

_Example = Mapping[str, torch.Tensor]


def cut_live(entry: Entry, sections: Sequence[Section]) -> tuple[Cut, set[str]]:
    """Returns the cut model, and the symbols of the lengths that each request may choose."""
    try:
        cut = Cut(_export(entry, entry.example), sections)
    except ModelError:
        if not sequences_among(entry.example):
            raise
        # Code such as `np.arange(x.shape[1])` can be traced only with a plain number.
        cut = Cut(_export(entry, entry.example, with_lengths=False), sections)
    free = free_lengths(cut, entry.run)
    stuck = _stuck_sequences(entry, cut, free)
    if not stuck:
        return cut, free
    # This way of tracing writes a slice's length as a formula. It also helps if the example's
    # length is not the very one at which the model cuts its input.
    for change in 1, -1:
        example = _with_lengths(
            entry.example, {n: entry.example[n].shape[1] + change for n in stuck}
        )
        if answers(entry.run, list(example.values())) is None:
            continue
        with suppress(ModelError), shape_config.patch(backed_size_oblivious=True), _symbolic_len():
            other = Cut(_export(entry, example), sections)
            other_free = free_lengths(other, entry.run)
            if _free_inputs(other, other_free) >= _free_inputs(cut, free) | stuck:
                return other, other_free
        break
    return cut, free


def _with_lengths(example: _Example, lengths: Mapping[str, int]) -> _Example:
    return {n: resized(t, 1, lengths[n]) if n in lengths else t for n, t in example.items()}


def _free_inputs(cut: Cut, free: set[str]) -> set[str]:
    shapes = {ref.name: cut.program.traced[ref].shape for ref in cut.tensors}
    return {name for name, shape in shapes.items() if len(shape) > 1 and str(shape[1]) in free}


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
    exported = export(entry, [example], with_lengths=with_lengths)
    if _has_free_batch(exported):
        return exported
    lines: list[str] = []

    def watch(inputs: _Example) -> Any:
        sizes = [t.shape[0] for t in inputs.values() if t.dim() and not is_fixed(t.shape[0])]
        return user_lines.watching(lambda: any(size.node.expr.is_number for size in sizes), lines)

    with _symbolic_len(), patch.object(entry, "around", watch):
        exported = export(entry, [example], with_lengths=with_lengths)
    if _has_free_batch(exported):
        return exported
    with suppress(ModelError), _symbolic_len(), _symbolic_tile():
        if _has_free_batch(exported := export(entry, [example], with_lengths=with_lengths)):
            return exported
    if not lines and any(len(tensor) < 2 for tensor in example.values() if tensor.dim()):
        raise ModelError("each example input needs two or more rows, or export fixes its size")
    raise ModelError(
        "the model needs the batch size as a plain number, as NumPy, `range` or a constant shape "
        "does, so it would take only batches of the example's size: use torch's operations with "
        f"`x.shape[0]`, as in `torch.arange(n).expand(x.shape[0], -1)`{''.join(lines)}"
    )


def _has_free_batch(exported: ExportedProgram) -> bool:
    """Whether the length of some input that the model reads may vary."""
    given = exported.graph_signature.user_inputs
    inputs = [n.meta["val"] for n in exported.graph.nodes if n.name in given and n.users]
    sizes = [tensor.shape[0] for tensor in inputs if tensor.dim()]
    return not sizes or not all(map(is_fixed, sizes))


@contextmanager
def _symbolic_len() -> Iterator[None]:
    """Lets `len(x)` give a symbolic size, as `x.shape[0]` does. Python would make it an int."""
    plain = len

    def symbolic(value: Any) -> Any:
        own = getattr(type(value), "__len__", None)
        return own(value) if inspect.isfunction(own) else plain(value)

    with patch.object(builtins, "len", symbolic):
        yield


@contextmanager
def _symbolic_tile() -> Iterator[None]:
    """Lets `np.tile` repeat positions for each row, which many sequence models do."""
    plain = np.tile

    def symbolic(values: Any, counts: Any) -> Any:
        is_symbolic = bool(find_all(torch.SymInt, counts))
        return torch.tensor(values).tile(counts) if is_symbolic else plain(values, counts)

    with patch.object(np, "tile", symbolic):
        yield
