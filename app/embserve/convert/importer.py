"""Writes a model's next version: whole and checked, or not at all."""

import errno
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from embserve.convert import checkpoint, verify
from embserve.convert.architectures import convert_state_dict, table_names
from embserve.convert.converted import Converted
from embserve.convert.cut import Cut
from embserve.convert.exported import export
from embserve.convert.spec import Spec, apply_spec, read_spec
from embserve.errors import ModelError
from embserve.model import folder
from embserve.model.engine import Options
from embserve.model.loader import load_engine
from embserve.model.manifest import Manifest
from embserve.model.model import Model
from embserve.tables.rows import ROW_TYPES, RowType, encode_rows, row_type_of

# Told the bytes written so far, and their total.
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Imported:
    version: Path
    manifest: Manifest
    cases: int
    largest_error: float
    lossy: bool  # Rows were rounded, so the error is reported and not held to a tolerance.


def save(
    module: torch.nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Sequence[Any] | Mapping[str, Any] | torch.Tensor,
    *,
    spec: str | os.PathLike[str] | None = None,
    dtype: str | None = None,
) -> Path:
    """Imports a live module as the next version in the folder `path`, and returns that version's.

    `example_inputs` are the module's arguments, by position or by name, for two rows or more. The
    stored model is checked against the module on them. `spec` and `dtype` are as in
    `embserve import`. Raises `ModelError`, and writes nothing, if the module can't be served.
    """
    row_type = _row_type(dtype)
    if isinstance(example_inputs, Mapping):
        exported = export(module, (), example_inputs)
    else:
        single = isinstance(example_inputs, torch.Tensor)
        exported = export(module, (example_inputs,) if single else tuple(example_inputs))
    model, cases = _cut(exported)
    settings = read_spec(Path(spec)) if spec else Spec()
    return _write(_finish(model, settings, row_type), Path(path), cases, lambda *_: None).version


def import_checkpoint(
    source: Path,
    out: Path,
    spec: Path | None = None,
    dtype: str | None = None,
    check: Path | None = None,
    progress: Progress = lambda *_: None,
) -> Imported:
    row_type = _row_type(dtype)
    settings = read_spec(spec) if spec else Spec()
    cases: list[verify.Case] = []
    if checkpoint.is_exported(source):
        model, cases = _cut(checkpoint.read_exported(source))
    else:
        state = checkpoint.read_state_dict(source)
        if not spec:
            raise ModelError(
                "a state dict doesn't say the features' order or pooling: describe them with "
                f"--spec, as docs/importing.md shows. Its tables: {', '.join(table_names(state))}"
            )
        with _as_model_error():
            model = convert_state_dict(state, settings)
    if check:
        cases += verify.read_cases(check, model.manifest)
    return _write(_finish(model, settings, row_type), out, cases, progress)


def _row_type(name: str | None) -> RowType | None:
    found = next((known for known in ROW_TYPES if name and known == name.lower()), None)
    if name is not None and found is None:
        raise ModelError(f"dtype {name!r} is not one of: {', '.join(ROW_TYPES)}")
    return found


@contextmanager
def _as_model_error(about: str = "") -> Iterator[None]:
    """A manifest and a table refuse what they can't hold with a ValueError."""
    try:
        yield
    except ValueError as error:
        raise ModelError(f"{about}{error}") from error


def _cut(exported: ExportedProgram) -> tuple[Converted, list[verify.Case]]:
    cut = Cut(exported)
    with _as_model_error():
        model = cut.converted()
    return model, list(verify.cases_from_example(exported, cut, model.manifest))


def _finish(model: Converted, spec: Spec, dtype: RowType | None) -> Converted:
    for name, constant in model.graph.constants.items() if model.graph else ():
        if constant.isnan().any():
            raise ModelError(f"the weight {name!r} holds a NaN")
    with _as_model_error():
        model = apply_spec(model, spec, dtype)
    return replace(model, manifest=replace(model.manifest, imported_at=round(time.time(), 3)))


def _write(
    model: Converted, out: Path, cases: Sequence[verify.Case], progress: Progress
) -> Imported:
    manifest = model.manifest
    lossy = any(
        t.dtype not in ("fp32", row_type_of(model.weights[t.name])) for t in manifest.tables
    )
    with _draft_in(out) as draft:
        folder.write_version(draft, manifest, model.graph, _table_chunks(model, progress))
        stored = Model(load_engine(draft, out.absolute().name, "0", Options(map_tables=True)))
        errors = [verify.largest_error(stored, case) for case in cases]
        for case, error in zip(cases, errors, strict=True):
            if error > verify.TOLERANCE and not lossy:
                raise ModelError(
                    f"the imported model is off by {error:.3g} in {case.name}, so nothing was "
                    "written: check the features' order and pooling, and that rows are independent"
                )
        version = _publish(draft, out)
    return Imported(version, manifest, len(cases), max(errors, default=0.0), lossy)


def _table_chunks(model: Converted, progress: Progress) -> Iterator[torch.Tensor]:
    done, total = 0, sum(table.bytes for table in model.manifest.tables)
    for table in model.manifest.tables:
        with _as_model_error(f"table {table.name!r}: "):
            for chunk in encode_rows(model.weights[table.name], table.dtype):
                yield chunk
                done += chunk.numel()
                progress(done, total)


@contextmanager
def _draft_in(out: Path) -> Iterator[Path]:
    """A folder that servers ignore. Afterwards it is gone, with any folders made only for it."""
    made = [path for path in (out, *out.absolute().parents) if not path.exists()]
    out.mkdir(parents=True, exist_ok=True)
    holder = Path(tempfile.mkdtemp(prefix=".importing-", dir=out))
    try:
        (holder / "version").mkdir()  # With the usual permissions, which the holder lacks.
        yield holder / "version"
    finally:
        shutil.rmtree(holder, ignore_errors=True)
        for path in made:
            with suppress(OSError):  # It holds the new version, or another import's.
                path.rmdir()


def _publish(draft: Path, out: Path) -> Path:
    for path in [*draft.iterdir(), draft]:
        _sync(path)
    while True:
        version = out / str(max(folder.versions(out), default=0) + 1)
        try:
            draft.rename(version)
        except OSError as error:
            if error.errno not in (
                errno.ENOTEMPTY,
                errno.EEXIST,
            ):  # Another import took the number.
                raise
        else:
            _sync(out)
            return version


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
