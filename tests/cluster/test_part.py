"""A shard's rows and its side of the protocol, without Ray or a socket."""

import json
import os
import shutil
import time
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import embserve
from embserve import _native
from embserve.cluster.messages import Assignment
from embserve.cluster.part import Part
from embserve.cluster.plan import Slice, checksums_of
from embserve.errors import ModelError, RequestError
from embserve.storage import version_folder
from embserve.updates.compaction import compact
from tests.helpers.models import T, bare_tables, store
from tests.helpers.operating import flip_last_byte
from tests.helpers.server import body

CUTS = st.sets(st.integers(1, 11), min_size=1, max_size=3)


@pytest.fixture
def version(tmp_path):
    return store(bare_tables({"t": T}, {"f": ("t", "sum")}), tmp_path / "m") / "1"


def assignment_of(version, rows=range(1, 3)):
    manifest = version_folder.read_manifest(version)
    slices = [Slice(manifest.tables[0], rows)]
    return Assignment(
        version,
        version_folder.fingerprint(version),
        manifest,
        "",
        slices,
        checksums_of(version, slices),
    )


def ask(part, update=0, waited=0, timeout=0, **changes):
    order = {"tables": [0], "bags": [2], "lengths": [1, 1], "ids": [0, 1]} | changes
    text = json.dumps(body(order, timeout=timeout)).encode()
    stores = _native.Stores(0, 0, 0, 0, 0, False)
    with _native.ContextGuard(stores, _native.ModelStats("", "", []), b"") as guard:
        time.sleep(waited)
        reply, json_bytes = part.answer(guard, text, len(text), update)
    return np.frombuffer(reply[json_bytes:], np.float32)[::2].tolist()


@pytest.mark.parametrize("mapped", [False, True])
def test_an_update_shows_only_once_it_is_named_and_never_as_old_rows(version, mapped):
    part = Part(assignment_of(version), mapped, 1)
    embserve.update_rows(version, "t", [0, 2, 3], [[1.0, 1], [2, 2], [3, 3]])
    with pytest.raises(RequestError, match="doesn't have update 1"):
        ask(part, update=1)
    part.catch_up(prepared=1, applied=0)
    assert ask(part) == [20, 30]
    assert ask(part, update=1) == [20, 2]
    with pytest.raises(ModelError, match=r"can't see .*2\.safetensors"):
        part.catch_up(prepared=2, applied=1)


def test_a_new_part_catches_up_through_a_compacted_log(version):
    for row in 1, 2:
        embserve.update_rows(version, "t", [row], [[-1.0 * row] * 2])
    compact(version)
    part = Part(assignment_of(version), False, 1)
    part.catch_up(prepared=1, applied=1)
    assert part.updates == (2,)
    assert ask(part, update=2) == [-1, -2]


def test_other_files_under_the_same_number_are_not_loaded(version):
    assignment = assignment_of(version)
    shutil.rmtree(version.parent)
    with pytest.raises(ModelError, match="every node needs the repository"):
        Part(assignment, False, 1)
    store(bare_tables({"t": -T}, {"f": ("t", "sum")}), version.parent)
    with pytest.raises(ModelError, match="aren't those that were loaded"):
        Part(assignment, False, 1)


def test_a_late_order_is_not_run(version):
    with pytest.raises(RequestError) as refusal:
        ask(Part(assignment_of(version), False, 1), waited=0.002, timeout=1000)
    assert refusal.value.status == 504


@pytest.mark.parametrize(
    "fault",
    [
        {"tables": [1]},
        {"tables": [-1]},
        {"tables": [0, 0]},
        {"bags": [1]},
        {"bags": [3]},
        {"lengths": [1, 2]},
        {"lengths": [1, 0]},
        {"lengths": [-1, 3]},
        {"ids": [0, 2]},
        {"ids": [-1, 0]},
        {"weights": [1.0]},
    ],
)
def test_a_bad_order_is_refused(version, fault):
    with pytest.raises(RequestError) as refusal:
        ask(Part(assignment_of(version), False, 1), **fault)
    assert refusal.value.status == 400


@given(data=st.data(), mapped=st.booleans())
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
def test_shards_equal_numpy_through_updates_compaction_and_restarts(tmp_path_factory, data, mapped):
    expected = np.arange(12, dtype=np.float32).repeat(2).reshape(12, 2)
    tables = bare_tables({"t": torch.tensor(expected)}, {"f": ("t", "sum")})
    version = store(tables, tmp_path_factory.mktemp("shards") / "m") / "1"
    spans = [range(*ends) for ends in pairwise([0, *sorted(data.draw(CUTS)), 12])]
    parts, number = [Part(assignment_of(version, rows), mapped, 1) for rows in spans], 0
    for step in data.draw(st.lists(st.sampled_from("uuucr"), min_size=4, max_size=10)):
        if step == "u":
            ids = data.draw(st.lists(st.integers(0, 11), min_size=1, max_size=8))
            rows = [[100.0 * (number + 1) + place] * 2 for place in range(len(ids))]
            number = embserve.update_rows(version, "t", ids, rows)
            for id_, row in zip(ids, rows, strict=True):
                expected[id_] = row
        elif step == "c":
            compact(version)
        else:
            index = data.draw(st.integers(0, len(parts) - 1))
            parts[index] = Part(assignment_of(version, spans[index]), mapped, 1)
        for part, rows in zip(parts, spans, strict=True):
            part.catch_up(number, number)
            order = {"bags": [len(rows)], "lengths": [1] * len(rows), "ids": range(len(rows))}
            assert ask(part, number, **order) == expected[rows.start : rows.stop, 0].tolist()


def test_a_shard_verifies_its_own_rows(version):
    assignment, path = assignment_of(version, range(2, 4)), version / "tables.safetensors"
    status = path.stat()
    flip_last_byte(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(ModelError, match="checksum"):
        Part(assignment, False, 1)
