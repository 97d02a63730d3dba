import random

from embserve.cluster.plan import bytes_of, plan_shards
from embserve.model.manifest import Feature, Input, Manifest, Output, TableInfo
from tests.helpers.operating import command, publish

MIB = 1 << 20


def manifest_of(sizes, lengths=None):
    """Table `i` has `sizes[i]` rows of 256 bytes, and gets `lengths[i]` ids a row."""
    names = [str(index) for index in range(len(sizes))]
    lengths = lengths or [1] * len(sizes)
    return Manifest(
        inputs=tuple(Input(n, shape=(length,)) for n, length in zip(names, lengths, strict=True)),
        features=tuple(Feature(n, n, "sum", n) for n in names),
        tables=tuple(TableInfo(n, rows, 64, "fp32") for n, rows in zip(names, sizes, strict=True)),
        outputs=tuple(Output(n) for n in names),
    )


def names_in(plan):
    return [sorted(each.table.name for each in slices) for slices in plan]


def test_every_row_is_on_one_shard_and_no_shard_is_far_over_its_share():
    chance = random.Random(0)
    for _ in range(300):
        sizes = [int(10 ** chance.uniform(0, 9)) for _ in range(chance.randint(1, 30))]
        manifest = manifest_of(sizes, [chance.randint(0, 100) for _ in sizes])
        shards, least = chance.randint(1, 12), chance.choice([0, MIB])
        plan = plan_shards(manifest, shards, least)
        for table in manifest.tables:
            own = [each.rows for slices in plan for each in slices if each.table == table]
            if table.bytes < least:
                assert not own
                continue
            assert [0, *(r.stop for r in own)] == [*(r.start for r in own), table.rows]
            assert all(own)
        assert all(len(names) == len(set(names)) for names in names_in(plan))
        held = list(map(bytes_of, plan))
        assert max(held) <= sum(held) / shards + 128 * MIB


def test_tables_that_fit_stay_whole():
    plan = plan_shards(manifest_of([100_000] * 26), 2, 0)
    assert list(map(len, plan)) == [13, 13]


def test_busy_tables_are_kept_apart():
    plan = plan_shards(manifest_of([1003, 1002, 1001, 1000], [50, 1, 1, 50]), 2, 0)
    assert names_in(plan) == [["0"], ["1", "2", "3"]]


def test_a_table_too_large_for_one_shard_levels_them():
    plan = plan_shards(manifest_of([1000, 200]), 3, 0)
    assert [[len(each.rows) for each in slices] for slices in plan] == [[200, 200], [400], [400]]


def test_inspect_prints_the_plan(tmp_path):
    publish(tmp_path / "m", 1, shape=(90, 2))
    printed = command("inspect", tmp_path / "m", "--shards", 3, "--shard-min-bytes", 0)
    assert "shard 0, shard 1, shard 2" in printed
    assert all(rows in printed for rows in ("0 to 29", "30 to 59", "60 to 89"))
    assert "0 to 29" not in command("inspect", tmp_path / "m", "--shards", 3)
