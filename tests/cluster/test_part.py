"""A shard's rows and its side of the protocol, without Ray or a socket."""

import json
import shutil
import time

import numpy as np
import pytest

import embserve
from embserve import _native
from embserve.cluster.messages import Assignment, fingerprint
from embserve.cluster.part import Part
from embserve.cluster.plan import Slice
from embserve.errors import ModelError, RequestError
from embserve.model import folder
from embserve.model.updating import compact
from tests.helpers.models import T, bare_tables, store
from tests.helpers.server import body


@pytest.fixture
def version(tmp_path):
    return store(bare_tables({"t": T}, {"f": ("t", "sum")}), tmp_path / "m") / "1"


def rows_1_and_2(version):
    manifest = folder.read_manifest(version)
    slices = [Slice(manifest.tables[0], range(1, 3))]
    return Assignment(version, fingerprint(version), manifest, slices)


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
    part = Part(rows_1_and_2(version), mapped, 1)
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
    part = Part(rows_1_and_2(version), False, 1)
    part.catch_up(prepared=1, applied=1)
    assert ask(part, update=1) == [-1, -2]


def test_other_files_under_the_same_number_are_not_loaded(version):
    assignment = rows_1_and_2(version)
    shutil.rmtree(version.parent)
    with pytest.raises(ModelError, match="every node needs the repository"):
        Part(assignment, False, 1)
    store(bare_tables({"t": -T}, {"f": ("t", "sum")}), version.parent)
    with pytest.raises(ModelError, match="aren't those that were loaded"):
        Part(assignment, False, 1)


def test_a_late_order_is_not_run(version):
    with pytest.raises(RequestError) as refusal:
        ask(Part(rows_1_and_2(version), False, 1), waited=0.002, timeout=1000)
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
        ask(Part(rows_1_and_2(version), False, 1), **fault)
    assert refusal.value.status == 400
