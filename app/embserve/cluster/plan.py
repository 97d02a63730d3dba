"""Plans which table rows each shard holds, from the manifest alone."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from pathlib import Path

from embserve.model.manifest import Feature, Manifest, TableInfo
from embserve.storage.checksums import crc32_of
from embserve.storage.table_file import table_starts

# A shard's share is the tables' total size divided by the number of shards. A table is split if it
# is larger than this many shares, or would put every shard this many bytes over its share.
_MOST_SHARES = 1.25
_MOST_BYTES_OVER = 128 << 20
# The number of ids to assume for a row when the manifest doesn't say.
_LIKELY_LENGTH = 10


@dataclass(frozen=True)
class Slice:
    table: TableInfo
    rows: range

    @property
    def bytes(self) -> int:
        return len(self.rows) * self.table.row_bytes

    @property
    def open_rows(self) -> range:
        """Its rows, and for a table's last slice also every row that a new key may get."""
        return range(self.rows.start, 2**62) if self.rows.stop == self.table.rows else self.rows


# Each shard's slices. A shard has at most one slice of a table, and later shards hold later rows.
Plan = list[list[Slice]]


def plan_shards(manifest: Manifest, shards: int, min_bytes: int) -> Plan:
    """Balances bytes and lookups across the shards. Tables under `min_bytes` are left out."""
    plan: Plan = [[] for _ in range(shards)]
    tables = [table for table in manifest.tables if table.bytes >= min_bytes]
    lookups = expected_lookups(manifest)
    all_bytes = sum(table.bytes for table in tables)
    all_lookups = sum(lookups[table.name] for table in tables) or 1
    share = all_bytes / shards

    def load(held: list[Slice]) -> float:
        return bytes_of(held) / all_bytes + sum(lookups[s.table.name] for s in held) / all_lookups

    too_large = []
    for table in sorted(tables, key=lambda t: (t.bytes, lookups[t.name]), reverse=True):
        roomy = [held for held in plan if bytes_of(held) + table.bytes <= share + _MOST_BYTES_OVER]
        if roomy and table.bytes <= share * _MOST_SHARES:
            min(roomy, key=load).append(Slice(table, range(table.rows)))
        else:
            too_large.append(table)
    _pour(too_large, plan)
    return plan


def bytes_of(slices: list[Slice]) -> int:
    return sum(each.bytes for each in slices)


def checksums_of(
    version: Path, slices: list[Slice], on_progress: Callable[[], None] = lambda: None
) -> list[int]:
    """Returns each slice's checksum, so a shard can verify its rows without reading the rest."""
    starts = table_starts(version, [each.table for each in slices])
    return [
        crc32_of(
            version / each.table.file,
            starts[each.table.name] + each.rows.start * each.table.row_bytes,
            each.bytes,
            on_progress,
        )
        for each in slices
    ]


def expected_lookups(manifest: Manifest) -> Counter[str]:
    """Estimates how many ids each table gets for one row of a request."""
    lookups = Counter[str]()
    for feature in manifest.features:
        lookups[feature.table] += _expected_ids(manifest, feature)
    return lookups


def _expected_ids(manifest: Manifest, feature: Feature) -> int:
    spec = next((i for i in manifest.graph_inputs if i.name == (feature.bag or feature.ids)), None)
    if spec is None:
        return 1
    if spec.length:
        return spec.length.most
    if spec.kind == "bag":
        return _LIKELY_LENGTH
    return prod(size if isinstance(size, int) else _LIKELY_LENGTH for size in spec.shape or ())


def _pour(tables: list[TableInfo], plan: Plan) -> None:
    """Splits the tables by rows across the emptiest shards, so those end up equally full."""
    poured, held = sum(table.bytes for table in tables), sorted(map(bytes_of, plan))
    level = min((poured + sum(held[:count])) / count for count in range(1, len(plan) + 1))
    shards = [slices for slices in plan if bytes_of(slices) < level]
    for table in tables:
        first = 0
        while first < table.rows:
            room = round((level - bytes_of(shards[0])) / table.row_bytes)
            end = table.rows if len(shards) == 1 else min(table.rows, first + max(room, 0))
            if end > first:
                shards[0].append(Slice(table, range(first, end)))
            if (first := end) < table.rows:
                del shards[0]
