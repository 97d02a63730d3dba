"""`embserve compose`, which writes a query model, an item source and a ranker as one version."""

import time
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Literal

from embserve.catalog.store import read_catalog
from embserve.convert.importer import change_for_callers, warn_of_break
from embserve.errors import ModelError, as_model_error, suggest
from embserve.machine import usable_cpus
from embserve.model.manifest import QUERY, TOWER, Composition, Manifest, Output
from embserve.model.preprocessing import Vocabulary
from embserve.runtime.build import Compute, build_engine
from embserve.runtime.engine import Engine
from embserve.runtime.loader import Loader, read_parts
from embserve.runtime.recommend.trial import Trial, try_catalog
from embserve.runtime.recorded_cases import read_record, record_cases
from embserve.storage import version_folder
from embserve.storage.publish import draft_in, publish, require_model_folder
from embserve.storage.table_file import write_tables
from embserve.storage.vocabulary_file import write_mapping

_BYTES_COPIED_AT_ONCE = 16 << 20


@dataclass(frozen=True)
class Order:
    query: Path
    items: str  # An item tower's folder, `table:NAME` or `column:NAME`.
    out: Path
    rank: Path | None = None
    rank_by: str | None = None
    metric: Literal["dot", "cosine"] = "dot"
    index: Literal["auto", "exact", "partitioned"] = "auto"
    retrieve: int = 500


@dataclass(frozen=True)
class Composed:
    version: Path
    sources: dict[str, Path]  # The version that each stage is a copy of.
    trial: Trial | None  # None if there are no items yet.


@dataclass(frozen=True)
class _Stage:
    version: Path
    engine: Engine  # It has the version's updates.


def compose(order: Order) -> Composed:
    """Raises ModelError, and writes nothing, if the stages or the catalog don't fit together."""
    require_model_folder(order.out)
    kind, _, name = order.items.partition(":")
    named = {kind: name} if kind in ("table", "column") else {}
    query, ranker = _opened(order.query), _opened(order.rank) if order.rank else None
    tower = None if named else _opened(Path(order.items))
    catalog = read_catalog(order.out)
    plan = _plan(order, named, query, tower, ranker)
    if ranker and catalog:
        inputs, columns = ranker.engine.manifest.inputs, {c.name for c in catalog.layout.columns}
        plan = replace(plan, joined=tuple(own.name for own in inputs if own.name in columns))
    others = {QUERY: query if ranker else None, TOWER: tower}
    stages = {"query": query, "items": tower, "rank": ranker}
    size = sum(t.bytes for own in stages.values() if own for t in own.engine.manifest.tables)

    with draft_in(order.out, size) as draft:
        written = {folder: _write(draft / folder, own) for folder, own in others.items() if own}
        plan = replace(plan, query=written.get(QUERY), tower=written.get(TOWER))
        manifest = _write(draft, ranker or query, plan, order.out)
        trial = try_catalog(draft, order.out.name, catalog)
        version = publish(draft, order.out)
    warn_of_break(version, manifest)
    return Composed(version, {role: own.version for role, own in stages.items() if own}, trial)


def _opened(model: Path) -> _Stage:
    version = version_folder.served_version(model)
    if version_folder.read_manifest(version).composition:
        raise ModelError(f"{version} is composed already: name the models that it was made of")
    loader = Loader(Compute(threads=usable_cpus()), maps_tables=True)
    return _Stage(version, loader.open(version, version.parent.name, with_catalog=False).engine)


def _plan(
    order: Order,
    named: dict[str, str],
    query: _Stage,
    tower: _Stage | None,
    ranker: _Stage | None,
) -> Composition:
    manifest = query.engine.manifest
    widths = {table.name: table.dim for table in manifest.tables}
    table, column = named.get("table"), named.get("column")
    if table is not None and table not in widths:
        raise ModelError(f"the query model has no table {table!r}; {suggest(table, widths)}")
    if column == "":
        raise ModelError("name the column of vectors, as in --items column:embedding")
    width = widths[table] if table else None
    if tower and not (width := _width_of(tower.engine.manifest.outputs[0])):
        raise ModelError("the item tower's first output must be one vector of fp32 for each item")

    # A model that scores a table offers the vector with which it does so, in place of its scores.
    offered: dict[str | None, int] = (
        {None: widths[manifest.scored_table]} if manifest.scored_table else {}
    )
    offered |= {own.name: n for own in manifest.outputs if (n := _width_of(own))}
    fitting = [name for name, own in offered.items() if width in (None, own)]
    if not fitting:
        gives = ", ".join(
            f"{name or 'its query'!r} of width {own}" for name, own in offered.items()
        )
        raise ModelError(
            f"the items' vectors have width {width}, but the query model gives {gives}"
            if gives
            else "the query model must give one vector of fp32 for each row"
        )
    if ranker:
        _check_rank_by(ranker.engine.manifest, order.rank_by)
    elif order.rank_by:
        raise ModelError("--rank-by names an output of the ranker: pass --rank too")
    with as_model_error():
        return Composition(
            # The stages' own manifests follow once they are written.
            tower=tower.engine.manifest if tower else None,
            table=table,
            column=column,
            query_output=fitting[0],
            width=offered[fitting[0]],
            rank_by=order.rank_by,
            metric=order.metric,
            index=order.index,
            retrieve=order.retrieve,
        )


def _width_of(output: Output) -> int:
    """Returns 0 unless the output is one vector of fp32 for each row."""
    sizes = [size for size in output.shape or () if isinstance(size, int)]
    is_vector = sizes and len(sizes) == len(output.shape or ()) and prod(sizes) == sizes[-1]
    return sizes[-1] if is_vector and output.datatype == "FP32" else 0


def _check_rank_by(ranker: Manifest, name: str | None) -> None:
    single = [own.name for own in ranker.outputs if own.is_single]
    if (name := name or ranker.outputs[0].name) not in single:
        raise ModelError(
            f"the ranker has no output {name!r} with one value for each item, to rank by: pass "
            f"--rank-by; {suggest(name, single)}"
        )


def _write(
    folder: Path, stage: _Stage, plan: Composition | None = None, out: Path | None = None
) -> Manifest:
    """Writes a model as it is served, so that the copy needs none of its updates."""
    parts, old = stage.engine.parts, stage.engine.manifest
    folder.mkdir(exist_ok=True)
    files = {
        name: write_mapping(folder / name, parts.vocabularies[name], about)
        for name, about in old.vocabularies.items()
    }
    manifest = replace(
        old,
        imported_at=round(time.time(), 3),
        inputs=tuple(
            replace(i, raw=files[i.raw.file]) if isinstance(i.raw, Vocabulary) else i
            for i in old.inputs
        ),
        tables=tuple(replace(table, file="tables.safetensors") for table in old.tables),
        composition=plan,
        breaks="",
        format_version=2,
    )
    if out:
        manifest = replace(manifest, breaks=change_for_callers(out, manifest))
    write_tables(
        folder,
        manifest.tables,
        lambda t: (
            parts.tables[t.name].data[: t.rows].split(_BYTES_COPIED_AT_ONCE // t.row_bytes + 1)
        ),
    )
    version_folder.write_version(folder, manifest, parts.graph)
    stored = read_parts(folder, version_folder.read_manifest(folder), parts.tables)
    requests = [(case.inputs, case.raw) for case in read_record(stage.version).cases[1:]]
    record_cases(folder, build_engine(stored, "composed", "0"), requests)
    return version_folder.read_manifest(folder)
