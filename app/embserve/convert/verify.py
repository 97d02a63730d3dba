"""Checks a written version against its cases, and measures the error that quantizing adds."""

import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from embserve.convert.checkpoints.mapped import map_file, tensor_at
from embserve.convert.checkpoints.matrices import Matrix, Spread, own_row_type, served_chunks
from embserve.convert.converted import Converted
from embserve.convert.expected_outputs import Case
from embserve.convert.spec.preprocessing import check_defaults
from embserve.errors import ModelError, RequestError, first_line
from embserve.model.manifest import Input, Manifest, TableInfo
from embserve.model.parts import Parts
from embserve.model.sample_requests import sample_request
from embserve.runtime.build import build_engine
from embserve.runtime.engine import Engine
from embserve.runtime.in_process import Model
from embserve.runtime.loader import read_parts
from embserve.runtime.recorded_cases import record_cases
from embserve.runtime.tolerance import is_masked, scales
from embserve.storage import version_folder
from embserve.storage.table_file import map_cold, write_tables
from embserve.tables.rows import FLOAT_TYPES, Table

_Outputs = Mapping[str, torch.Tensor]
_Request = tuple[Mapping[str, Any], bool]  # The inputs, and whether they are raw values.

_SAMPLED_ELEMENTS = 1 << 20
_SCALE_ROWS = 64
# For each request that is generated to measure drift: its rows, and the ids in each bag.
_MADE_UP = ((256, 1), (128, 4))


@dataclass(frozen=True)
class Rounding:
    """A table's quantization error, measured on rows sampled evenly from the table."""

    before: TableInfo
    largest: float
    relative: float  # The root mean square of the errors, over that of the values.


@dataclass(frozen=True)
class Drift:
    """How far quantizing the tables moved one output."""

    largest: float
    mean: float
    rows: int


@dataclass(frozen=True)
class Verdict:
    cases: int
    largest_error: float  # Measured before the tables are quantized.
    unchecked: list[str]  # The preprocessing steps, such as a vocabulary, that no case exercised.
    rounding: dict[str, Rounding]  # By table name, for each table that was quantized.
    drift: dict[str, Drift]  # By output name. Empty if no table was quantized.


def verify(draft: Path, model: Converted, cases: Sequence[Case]) -> Verdict:
    """Checks the version in `draft`, and stores its recorded cases there.

    The check uses the unquantized tables, so that quantization error can't hide a wrong spec.
    """
    manifest = version_folder.read_manifest(draft)
    parts = read_parts(draft, manifest, mapped=model.weights)
    spread = [t for t in manifest.tables if isinstance(model.weights[t.name], Spread)]
    parts = replace(parts, tables=parts.tables | {t.name: map_cold(draft, t) for t in spread})
    unrounded = {
        table.name: replace(table, dtype=own)
        for table in manifest.tables
        if table.dtype not in ("fp32", own := own_row_type(model.weights[table.name]))
    }
    rows = {name: _as_table(model.weights[name], draft.parent) for name in unrounded}
    exact = stored = _start(parts)
    if unrounded:
        tables = tuple(unrounded.get(table.name, table) for table in manifest.tables)
        exact = _start(
            replace(parts, manifest=replace(manifest, tables=tables), tables=parts.tables | rows)
        )

    check_defaults(Model(exact), manifest)
    usual = _usual_outputs(exact, cases) if cases else {}
    if any(_preparation(given) for given in manifest.inputs):
        cases = [_as_meant(exact, case, usual) for case in cases]
    errors = [error for case in cases if (error := _check(exact, case, usual)) is not None]
    rounding = {n: _rounding(unrounded[n], rows[n], parts.tables[n]) for n in unrounded}
    requests = [(case.inputs, case.raw) for case in cases]
    drift = _drift(exact, stored, requests) if unrounded else {}
    record_cases(draft, stored, requests)
    unchecked = _unchecked(manifest, cases)
    return Verdict(len(errors), max(errors, default=0.0), unchecked, rounding, drift)


def _start(parts: Parts) -> Engine:
    try:
        return build_engine(parts, "imported", "0")
    except Exception as error:
        raise ModelError(f"the imported model doesn't run: {first_line(error)}") from error


def _as_table(matrix: Matrix, scratch: Path) -> Table:
    """Views the matrix as a table, or copies it to a scratch file if its layout differs."""
    dtype, (rows, dim) = own_row_type(matrix), matrix.shape
    if (
        isinstance(matrix, torch.Tensor)
        and matrix.is_contiguous()
        and matrix.dtype == FLOAT_TYPES[dtype]
    ):
        return Table(matrix.detach().view(-1).view(torch.uint8).view(rows, -1), dim, dtype)
    if isinstance(matrix, Spread):
        info = TableInfo("exact", rows, dim, dtype)
        folder = Path(tempfile.mkdtemp(dir=scratch))  # It goes with the draft.
        write_tables(folder, [info], lambda _: ())
        matrix.write(folder, info)
        return map_cold(folder, info)
    with tempfile.TemporaryFile(dir=scratch) as file:
        for chunk in served_chunks(matrix, dtype):
            file.write(chunk.numpy().data)
        file.flush()
        mapping = map_file(file)
    return Table(tensor_at(mapping, 0, torch.uint8, (rows, len(mapping) // rows)), dim, dtype)


def _preparation(given: Input) -> str:
    """Names the preprocessing that the server applies to the input, or returns ""."""
    if given.raw:
        return given.raw.kind
    return "scaling" if given.scaling else "length limit" if given.length else ""


def _unchecked(manifest: Manifest, cases: Sequence[Case]) -> list[str]:
    sent = {name for case in cases if case.raw for name, v in case.inputs.items() if _has_value(v)}
    return [
        f"the {step} of {given.name!r}"
        for given in manifest.inputs
        if (step := _preparation(given))
        and given.name not in sent
        and not ("sparse.values" in sent and manifest.holds_ids(given))
    ]


def _has_value(given: Any) -> bool:
    return any(map(_has_value, given)) if isinstance(given, list) else True


def _usual_outputs(engine: Engine, cases: Sequence[Case]) -> _Outputs:
    """Collects many values of each output, because a case may hold too few to show a scale."""
    seen = [case.outputs for case in cases]
    with suppress(RequestError):  # A made-up request needn't suit a model that computes ids.
        seen.append(Model(engine, raw=False).infer(sample_request(engine.manifest, _SCALE_ROWS)))
    values = {
        name: torch.cat([outputs[name].double().flatten() for outputs in seen if name in outputs])
        for name in {name for outputs in seen for name in outputs}
    }
    return {name: own[own.isfinite() & ~is_masked(own)] for name, own in values.items()}


def _as_meant(engine: Engine, case: Case, usual: _Outputs) -> Case:
    """Treats a user's case as raw values, unless it passes only as preprocessed values."""

    def passes(reading: Case) -> bool:
        try:
            _check(engine, reading, usual)
        except ModelError:
            return False
        return True

    prepared = replace(case, raw=False)
    return prepared if case.raw and not passes(case) and passes(prepared) else case


def _check(engine: Engine, case: Case, usual: _Outputs) -> float | None:
    """Returns the largest error relative to scale, or None if a generated case is refused."""
    try:
        found = Model(engine, raw=case.raw).infer(case.inputs)
    except RequestError as error:
        if case.made_up and not error.is_servers_fault:
            return None
        raise ModelError(f"{case.name} is refused, so nothing was written: {error}") from error
    worst = 0.0
    for index, (name, expected) in enumerate(case.outputs.items()):
        if found[name].numel() != expected.numel():
            shapes = f"{list(found[name].shape)}, not {list(expected.shape)}"
            raise ModelError(f"in {case.name}, output {name!r} has shape {shapes}")
        wanted, given = expected.double().flatten(), found[name].double().flatten()
        scale = scales(wanted, usual[name]).clamp(min=case.least_scale)
        errors = ((given - wanted).abs() / scale).nan_to_num(torch.inf)
        errors[is_masked(given) & is_masked(wanted)] = 0
        if (errors > case.tolerance).any() and (ties := case.unsettled()):
            errors[ties[index].flatten()] = 0
        worst = max(worst, float(errors.max()) if len(errors) else 0.0)
        if worst > case.tolerance:
            at = int(errors.argmax())
            raise ModelError(
                f"output {name!r} is off by {abs(float(given[at] - wanted[at])):.3g} in "
                f"{case.name}, where it is {float(given[at]):.7g} and not {float(wanted[at]):.7g}, "
                f"so nothing was written: {case.advice}"
            )
    return worst


def _rounding(before: TableInfo, exact: Table, stored: Table) -> Rounding:
    step = -(-exact.rows * exact.dim // _SAMPLED_ELEMENTS)
    wanted, found = (
        replace(t, data=t.data[::step].contiguous()).dequantize() for t in (exact, stored)
    )
    errors, size = (found - wanted).double(), float(wanted.double().norm())
    return Rounding(before, float(errors.abs().max()), float(errors.norm()) / size if size else 0.0)


def _drift(exact: Engine, stored: Engine, given: Sequence[_Request]) -> dict[str, Drift]:
    made_up = [(sample_request(stored.manifest, rows, length), False) for rows, length in _MADE_UP]
    shifts: dict[str, list[torch.Tensor]] = defaultdict(list)
    for request, raw in [*given, *made_up]:
        wanted = {}
        with suppress(RequestError):  # A made-up request needn't suit a model that computes ids.
            wanted = Model(exact, raw=raw).infer(request)
        try:
            found = Model(stored, raw=raw).infer(request) if wanted else {}
        except RequestError as error:
            raise ModelError(f"with its rows rounded, the model fails: {error}") from error
        for name, values in found.items():
            if values.is_floating_point() and values.numel():
                same = values == wanted[name]  # Two masked scores differ by NaN.
                shifts[name].append((values - wanted[name]).abs().masked_fill(same, 0))
    drift = {}
    for name, parts in shifts.items():
        moved = torch.cat([part.flatten() for part in parts])
        drift[name] = Drift(float(moved.max()), float(moved.mean()), sum(map(len, parts)))
    return drift
