"""The part of `embserve inspect` that describes how a version recommends, and from which items."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from embserve.catalog.files import Catalog, log_of
from embserve.model.manifest import Manifest
from embserve.protocol.metadata import example_context
from embserve.runtime.memory import index_bytes

HEADER = ["Column", "Type", ""]


def stage_lines(manifest: Manifest) -> Iterator[str]:
    plan = manifest.composition
    if not plan:
        if manifest.scored_table:
            yield f"Recommends: the rows of table {manifest.scored_table!r}, by an exact search"
        return
    source = f"table {plan.table!r}" if plan.table else f"column {plan.column!r}"
    query = manifest.stages[manifest.query_stage or ""]
    yield f"Query: a vector of width {plan.width}, from {_inputs_of(query)}"
    yield f"Items: vectors from {f'a tower on {_inputs_of(plan.tower)}' if plan.tower else source}"
    yield f"Search: by {plan.metric}, with the index {plan.index}"
    if plan.query:
        output = plan.rank_by or manifest.outputs[0].name
        yield f"Ranker: takes {plan.retrieve:,} items, and ranks by {output!r}"


def catalog_line(model: Path, catalog: Catalog) -> str:
    numbers = log_of(model).numbers()
    files = f"updates up to {numbers[-1]}, in {len(numbers):,} files"
    return f"Catalog: {catalog.native.count:,} items; {files}"


def item_bytes(manifest: Manifest, catalog: Catalog | None) -> int:
    """Estimates the memory of the catalog and its index, which each loaded version has."""
    plan, stored = manifest.composition, catalog.native.bytes if catalog else 0
    tables = manifest.stages[manifest.query_stage or ""].tables
    table = next((own for own in tables if own.name == manifest.searched_table), None)
    count = catalog.native.count if catalog else table.rows if table else 0
    width = plan.width if plan else table.dim if table else 0
    return stored + index_bytes(count, width, holds_vectors=bool(plan and plan.tower))


def column_lines(manifest: Manifest, catalog: Catalog) -> Iterator[list[str]]:
    plan = manifest.composition
    readers = {
        "ranker": manifest if manifest.query_stage != "" else None,
        "tower": plan and plan.tower,
    }
    for column in catalog.layout.columns:
        uses = ["key"] * (column.name == catalog.layout.key)
        uses += ["vectors"] * bool(plan and column.name == plan.column)
        uses += [
            f"{role}'s input" for role, own in readers.items() if own and column.name in _names(own)
        ]
        yield [column.name, str(column), ", ".join(uses)]


def example_request(manifest: Manifest, catalog: Catalog | None) -> dict[str, Any]:
    columns = catalog.layout.columns if catalog else ()
    body = {"context": example_context(manifest, [own.name for own in columns], True), "top_k": 10}
    if catalog and catalog.native.count:
        first = catalog.cells_of(int(catalog.native.live()[0]))
        shown = [own.name for own in columns if not own.is_list and first[own.name] is not None]
        if fields := [name for name in shown if name != catalog.layout.key][:3]:
            body["fields"] = fields
    return body


def _names(stage: Manifest) -> list[str]:
    return [spec.name for spec in stage.inputs if not spec.optional]


def _inputs_of(stage: Manifest) -> str:
    return ", ".join(_names(stage))
