"""Runs an import: converts the model, applies the spec, then writes, checks and publishes it."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from embserve.convert.checkpoints import read
from embserve.convert.checkpoints.matrices import Spread, served_chunks
from embserve.convert.converted import Converted
from embserve.convert.expected_outputs import Case, read_cases
from embserve.convert.export.cut import Cut
from embserve.convert.export.feature_names import Section
from embserve.convert.export.lengths import free_lengths
from embserve.convert.export.lowering import as_function
from embserve.convert.export.reference import Original
from embserve.convert.live import save_live
from embserve.convert.spec.apply import apply_spec
from embserve.convert.spec.preprocessing import with_raw_inputs
from embserve.convert.spec.rename import apply_names, renamed_case
from embserve.convert.spec.schema import Spec, as_spec, read_spec, with_vocabularies
from embserve.convert.state_dict.architectures import convert_state_dict
from embserve.convert.state_dict.draft_spec import SpecNeeded
from embserve.convert.state_dict.unused import not_ignored
from embserve.convert.state_dict.weights import Weights
from embserve.convert.verify import Drift, Verdict, verify
from embserve.errors import ModelError, as_model_error, only_model_errors
from embserve.model.manifest import Manifest, TableInfo
from embserve.runtime.update_rows import is_sound
from embserve.storage import version_folder
from embserve.storage.origins_file import write_origins
from embserve.storage.publish import draft_in, publish, require_model_folder
from embserve.storage.survey import Survey
from embserve.storage.table_file import write_tables
from embserve.storage.vocabulary_file import write_keys, write_vocabulary
from embserve.tables.rows import ROW_TYPES, RowType

# A callback that receives the bytes written so far and the total bytes to write.
Progress = Callable[[int, int], None]

_FAILED = "the model can't be imported"
_log = logging.getLogger("embserve.import")


@dataclass(frozen=True)
class Imported(Verdict):
    version: Path
    manifest: Manifest


@dataclass(frozen=True)
class _Order:
    """The options that the user gave for one import."""

    out: Path
    spec: Spec
    dtype: RowType | None
    max_drift: float | None
    check: Path | None = None
    progress: Progress = lambda *_: None

    def __post_init__(self) -> None:
        require_model_folder(self.out)
        if self.max_drift is not None and not self.max_drift >= 0:
            raise ModelError(f"the bound on drift must be 0 or more, not {self.max_drift}")


def save(
    module: torch.nn.Module | Callable[..., Any],
    path: str | os.PathLike[str],
    example_inputs: Any,
    *,
    spec: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    vocabularies: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    max_drift: float | None = None,
) -> Path:
    """Imports a live module as the next version in the folder `path`. Returns the version's path.

    `module` may also be one of a module's methods, such as `model.predict`. `example_inputs` are
    its arguments, by position or by name, for two rows or more. An argument may be any object that
    gives tensors by name. The stored model is checked against the module on those inputs, and on
    batches varied from them. The module is left as it was. Under TorchRec's
    `DistributedModelParallel`, every rank must call this, with a folder that all of them can write.

    `spec` is a spec's file, or a dict with the same keys. `vocabularies` maps an input's name to a
    mapping from its raw values to rows, or to a list of the values in the order of their rows. The
    other options are those of `embserve import`. If the import fails, it raises `ModelError` and
    writes nothing.
    """
    with only_model_errors(_FAILED):
        settings = with_vocabularies(as_spec(spec), {} if vocabularies is None else vocabularies)
        order = _Order(Path(path), settings, _row_type(dtype), max_drift)

        def store(cut: Cut, model: Converted, cases: list[Case]) -> Path:
            return _import(_with_unused(model, cut, settings), cases, order).version

        return save_live(module, example_inputs, _sections(settings), store)


def import_checkpoint(
    source: Path,
    out: Path,
    spec: Path | None = None,
    dtype: str | None = None,
    check: Path | None = None,
    progress: Progress = lambda *_: None,
    max_drift: float | None = None,
) -> Imported:
    """Imports a saved model. For a state dict without a `spec`, raises `SpecNeeded`."""
    settings = read_spec(spec) if spec else Spec()
    order = _Order(out, settings, _row_type(dtype), max_drift, check, progress)
    if read.is_exported(source):
        exported = read.read_exported(source)
        with only_model_errors(_FAILED):
            cut = Cut(exported, _sections(settings))
            model = cut.with_scored_table(cut.converted(free_lengths(cut, None)), None)
            cases = Original(cut, as_function(exported), model.masked_outputs).cases(model.manifest)
        return _import(_with_unused(model, cut, settings), cases, order)
    weights = Weights(read.read_state_dict(source), settings.tables)
    if not spec:
        raise SpecNeeded(weights)
    with as_model_error():
        model = convert_state_dict(weights, settings)
    return _import(model, [], order)


def _row_type(name: str | None) -> RowType | None:
    found = next((known for known in ROW_TYPES if name and known == str(name).lower()), None)
    if name is not None and found is None:
        raise ModelError(f"dtype {name!r} is not one of: {', '.join(ROW_TYPES)}")
    return found


def _sections(spec: Spec) -> list[Section]:
    return [Section(feature.name, feature.table) for feature in spec.features]


def _with_unused(model: Converted, cut: Cut, spec: Spec) -> Converted:
    if cut.left_out:
        _log.warning(
            "outputs without a row for each input are left out: %s", ", ".join(cut.left_out)
        )
    return replace(model, unused=tuple(not_ignored(model.unused, spec.ignore, cut.weight_names)))


def _import(converted: Converted, cases: list[Case], order: _Order) -> Imported:
    with as_model_error():
        model = apply_spec(apply_names(converted, order.spec), order.spec, order.dtype)
        model = with_raw_inputs(model, order.spec)
        cases = [renamed_case(case, converted, model, order.spec) for case in cases]
    manifest = replace(model.manifest, imported_at=round(time.time(), 3))
    if order.check:
        own = read_cases(order.check, manifest)
        cases += [replace(renamed_case(case, model, model, order.spec), raw=True) for case in own]
    manifest = replace(manifest, breaks=change_for_callers(order.out, manifest))

    with draft_in(order.out, sum(table.bytes for table in manifest.tables)) as draft:
        for file, ids in model.vocabularies.items():
            write_vocabulary(draft / file, ids)
        for file, keys in model.keys.items():
            write_keys(draft / file, keys)
        if model.origins:
            write_origins(draft, model.origins)
        write_tables(draft, manifest.tables, _TableChunks(model, order.progress))
        for table in manifest.tables:
            if isinstance(matrix := model.weights[table.name], Spread):
                matrix.write(draft, table)
        version_folder.write_version(draft, manifest, model.graph)
        verdict = verify(draft, model, cases)
        if order.max_drift is not None and verdict.rounding:
            _bound_drift(verdict.drift, order.max_drift)
        version = publish(draft, order.out)
    if model.unused:
        listed = ", ".join(model.unused[:8]) + (", ..." if len(model.unused) > 8 else "")
        _log.warning("%d of the weights went unused: %s", len(model.unused), listed)
    warn_of_break(version, manifest)
    return Imported(version=version, manifest=manifest, **vars(verdict))


def warn_of_break(version: Path, manifest: Manifest) -> None:
    if manifest.breaks:
        _log.warning(
            f"servers refuse {version} until it is accepted: {manifest.breaks}. To accept it, use "
            f"the load route, or run `embserve pin {version.parent} {version.name}`"
        )


def change_for_callers(out: Path, manifest: Manifest) -> str:
    """Returns why the new version would break the callers of older versions, or ""."""
    survey = Survey.of(out)
    number = max(survey.stamps, default=0) + 1
    return survey.breaking(partial(is_sound, out), upcoming=(number, manifest)).get(number, "")


class _TableChunks:
    """Encodes each table that it is called with, and reports the progress over all of them."""

    def __init__(self, model: Converted, progress: Progress) -> None:
        self._model, self._progress = model, progress
        self._done, self._total = 0, sum(table.bytes for table in model.manifest.tables)

    def __call__(self, table: TableInfo) -> Iterator[torch.Tensor]:
        with as_model_error(f"table {table.name!r}: "):
            for chunk in served_chunks(self._model.weights[table.name], table.dtype):
                yield chunk
                self._done += chunk.numel()
                self._progress(self._done, self._total)


def _bound_drift(drift: Mapping[str, Drift], bound: float) -> None:
    if not drift:
        raise ModelError("no request could be made up to measure the drift on: pass --check")
    for name, moved in drift.items():
        # The bound skips a logit, which repeats the probability on an unbounded scale.
        if moved.largest > bound and not (name == "logit" and "probability" in drift):
            raise ModelError(
                f"rounding moves output {name!r} by up to {moved.largest:.3g} ({moved.mean:.3g} on "
                f"average), past the drift of {bound:g} allowed: store rows in a wider type"
            )
