"""The plan that `embserve inspect --shards` prints."""

from collections.abc import Iterator

from embserve.cluster.plan import Plan, bytes_of, expected_lookups
from embserve.model.manifest import Manifest
from embserve.runtime.memory import size_text

HEADER = ["Holder", "Table", "Rows", "Size", "Ids a row, expected"]


def places(plan: Plan) -> dict[str, str]:
    """Maps the name of each sharded table to the shards that hold it, as text."""
    shards: dict[str, list[str]] = {}
    for shard, slices in enumerate(plan):
        for each in slices:
            shards.setdefault(each.table.name, []).append(f"shard {shard}")
    return {name: ", ".join(own) for name, own in shards.items()}


def lines(manifest: Manifest, plan: Plan, stage: str) -> Iterator[list[object]]:
    """Yields the totals of the front end and of each shard, with a shard's slices under it."""
    lookups, placed = expected_lookups(manifest), places(plan)
    kept = [table for table in manifest.tables if table.name not in placed]
    size, ids = sum(table.bytes for table in kept), sum(lookups[table.name] for table in kept)
    yield ["front end", "", "", size_text(size), f"{ids:.1f}"]
    for shard, slices in enumerate(plan):
        shares = [lookups[s.table.name] * len(s.rows) / s.table.rows for s in slices]
        yield [f"shard {shard}", "", "", size_text(bytes_of(slices)), f"{sum(shares):.1f}"]
        for each, share in zip(slices, shares, strict=True):
            rows = f"{each.rows.start} to {each.rows.stop - 1}"
            yield ["", stage + each.table.name, rows, size_text(each.bytes), f"{share:.1f}"]
