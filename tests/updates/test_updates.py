"""Follows row updates from each kind of writer to the lookups that see them."""

import errno
import gzip
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch

import embserve
from embserve.tables.memory import build_tables
from embserve.tables.rows import ROW_TYPES
from embserve.updates.compaction import compact
from embserve.updates.log import UpdateLog
from tests.helpers.models import Ranker
from tests.helpers.operating import InProcess, command, publish, value_of
from tests.helpers.server import ADMIN, tensor, wait_until

ROWS = "tables/t/rows"


@pytest.fixture
def version(tmp_path):
    return publish(tmp_path / "m", 1)


def column(model):
    return embserve.load(model).infer({"f": [0, 1, 2, 3]})["f"][:, 0].tolist()


def place(version, number, content):
    """Writes an update's file as a program other than embserve would."""
    (version / "updates").mkdir(exist_ok=True)
    draft = version / "updates" / ".draft"
    draft.write_bytes(content if isinstance(content, bytes) else safetensors.torch.save(content))
    draft.rename(UpdateLog(version).path(number))


def row_file(id_, value):
    rows = torch.full((1, 2), value, dtype=torch.bfloat16)
    return {"t.ids": torch.tensor([id_], dtype=torch.int32), "t.rows": rows}


@pytest.mark.parametrize("memory", ["copy", "mmap"])
@pytest.mark.parametrize("dtype", ROW_TYPES)
def test_rows_are_served_as_an_import_would_have_stored_them(tmp_path, dtype, memory, device):
    version = publish(tmp_path / "m", 1, shape=(9, 17), dtype=dtype)
    stored = (version / "tables.safetensors").read_bytes()
    rows = torch.randn(4, 17, generator=torch.Generator().manual_seed(0))
    weights = torch.ones(9, 17)
    weights[[8, 0, 3]] = rows[1:]
    expected = build_tables([weights], [dtype])[0].dequantize()
    with InProcess(tmp_path, table_memory=memory, device=device) as server:
        assert server.put_rows("m", [3, 8, 0, 3], rows.tolist()).json()["update"] == 1
        served = server.infer("m", {"f": list(range(9))}).outputs["f"]
    np.testing.assert_allclose(served, expected, atol=1e-6)
    np.testing.assert_allclose(embserve.load(version).infer({"f": range(9)})["f"], served)
    assert (version / "tables.safetensors").read_bytes() == stored


def test_a_running_server_takes_new_dense_weights(tmp_path, device):
    model, inputs = Ranker(), Ranker.inputs(5)
    embserve.save(model, tmp_path / "m", inputs)
    publisher = embserve.Publisher(model, tmp_path / "m")
    with InProcess(tmp_path, device=device) as server:
        for _ in range(3):
            for weight in model.parameters():
                weight.detach().uniform_(-0.3, 0.3)
            number = publisher.push()
            wait_until(lambda n=number: server.metric("embserve_last_update") == n)
            found = server.infer("m", inputs).outputs
            for name, expected in embserve.load(tmp_path / "m").infer(inputs).items():
                np.testing.assert_allclose(found[name], expected, atol=1e-5)
        assert np.ptp(found[name]) > 0


def test_every_form_of_writing(version):
    with InProcess(version.parents[1]) as server:
        assert embserve.update_rows(version.parent, "t", torch.tensor([0]), torch.ones(1, 2) * 5)
        wait_until(lambda: server.metric("embserve_last_update", model="m", version="1") == 1)
        assert value_of(server, "m") == 5

        ids, rows = np.array([1], np.int32), np.array([[6, 6]], np.float16)
        inputs = [
            tensor(name, array, datatype)
            | {"data": None, "parameters": {"binary_data_size": array.nbytes}}
            for name, array, datatype in [("ids", ids, "INT32"), ("rows", rows, "FP16")]
        ]
        head = json.dumps({"inputs": inputs}).encode()
        headers = ADMIN | {"Inference-Header-Content-Length": str(len(head))}
        assert server.post("m", head + ids.tobytes() + rows.tobytes(), headers, ROWS).status == 200
        tensors = {"inputs": [tensor("rows", [[7.0, 7.0]]), tensor("ids", [2])]}
        zipped = gzip.compress(json.dumps(tensors).encode())
        assert server.post("m", zipped, ADMIN | {"Content-Encoding": "gzip"}, ROWS).status == 200
        assert server.put_rows("m", [], []).json()["update"] == 4
        place(version, 5, row_file(3, 8))
        assert server.put_rows("m", [0], [[9, 9]]).json()["update"] == 6
        assert [value_of(server, "m", id_) for id_ in range(4)] == column(version) == [9, 6, 7, 8]
        assert server.metric("embserve_updated_rows_total") == 5


def test_one_fault_rejects_the_whole_update(tmp_path):
    version = publish(tmp_path / "m", 1, dtype="fp16")
    good = [5.0, 5.0]
    with InProcess(tmp_path) as server:
        for ids, rows, words in [
            ([0, 4], [good, good], "id 4 is out of range"),
            ([0, -1], [good, good], "id -1 is out of range"),
            ([0, 1.5], [good, good], "'ids'"),
            ([0, 2**64], [good, good], "'ids'"),
            ([0, 1], [good], "rows"),
            ([0, 1], [good, [1.0]], "row"),
            ([0], [[1.0, 2.0, 3.0]], "width 2"),
            ([0], [[]], "width 2"),
            ([0], good, "'rows'"),
            ([0, 1], [good, [1.0, float("nan")]], "row 1 holds a NaN"),
            ([0, 0], [[1.0, float("inf")], good], "row 0 holds a NaN"),
            ([0, 1], [good, [1.0, None]], "row"),
            ([0, 1], [good, [1.0, 1e6]], "too large for fp16"),
        ]:
            server.put_rows("m", ids, rows).assert_refused(400, words)
            with pytest.raises(embserve.RequestError, match=words):
                embserve.update_rows(version, "t", ids, rows)
        for content, words in [
            (b"", "at byte 0"),
            (b'{"ids": [0]}', "needs 'ids' and 'rows'"),
            (b'{"ids": [0], "ids": [1], "rows": [[1, 1]]}', "twice"),
            ({"inputs": [tensor("ids", [0])]}, "must be 'ids' and 'rows'"),
            ({"inputs": [tensor("ids", [0]), tensor("rows", [1.0])]}, "shape [N, width]"),
        ]:
            server.post("m", content, ADMIN, ROWS).assert_refused(400, words)
        server.put_rows("m", [0], [good], table="tt").assert_refused(404, "did you mean 't'")
        assert value_of(server, "m") == 1
    assert UpdateLog(version).numbers() == []


def test_a_read_only_repository_refuses_changes(version, monkeypatch):
    opening = os.open

    def read_only(path, flags, *more):  # Permissions would mean nothing to root.
        if flags & os.O_CREAT:
            raise OSError(errno.EROFS, "Read-only file system")
        return opening(path, flags, *more)

    with InProcess(version.parents[1]) as server:
        monkeypatch.setattr(os, "open", read_only)
        server.put_rows("m", [0], [[5, 5]]).assert_refused(409, "read-only")
        with pytest.raises(embserve.ModelError, match="read-only"):
            embserve.update_rows(version, "t", [0], [[5, 5]])
        assert server.control("m", "load").status == 200
        assert value_of(server, "m") == 1


def test_a_bad_file_is_passed_over_but_a_missing_or_partial_one_is_waited_for(version):
    place(version, 1, row_file(4, 5))
    place(version, 2, row_file(1, 6))
    with InProcess(version.parents[1]) as server:
        place(version, 4, row_file(2, 8))
        assert server.metric("embserve_updates_rejected_total") == 1
        wait_until(lambda: server.metric("embserve_updates_stalled") == 1)
        assert server.get("/v2/health/ready").status == 200  # The file may be on its way.
        assert "update 3 is missing" in server.index("m")["1"][1]
        whole = safetensors.torch.save(row_file(2, 7))
        place(version, 3, whole[:-1])
        server.put_rows("m", [0], [[9, 9]]).assert_refused(409, "update 3 can't be read")
        assert value_of(server, "m", 2) == 1
        with pytest.raises(embserve.ModelError, match="--skip-broken"):
            command("compact", version)
        place(version, 3, whole)
        assert server.put_rows("m", [0], [[9, 9]]).json()["update"] == 5
        assert [value_of(server, "m", id_) for id_ in range(4)] == [9, 6, 8, 1]

        place(version, 6, b"")
        place(version, 10**9, row_file(3, 2))
        printed = command("compact", version, "--skip-broken")
        assert "update 6 can't be read" in printed and "update 7 is missing" in printed
        assert server.put_rows("m", [], []).json()["update"] == 10**9 + 1
        assert [value_of(server, "m", id_) for id_ in range(4)] == column(version) == [9, 6, 8, 2]


def test_a_number_is_not_used_again_after_its_file_is_gone(version):
    assert [embserve.update_rows(version, "t", [0], [[n, n]]) for n in (5, 6, 7)] == [1, 2, 3]
    assert "Merged 3 files" in command("compact", version.parent)
    assert UpdateLog(version).numbers() == [3]
    (version / "updates" / ".last").unlink()
    assert embserve.update_rows(version, "t", [1], [[8, 8]]) == 4
    assert column(version) == [7, 8, 1, 1]
    UpdateLog(version).path(4).unlink()
    command("compact", version, "--skip-broken")
    assert embserve.update_rows(version, "t", [1], [[8, 8]]) == 5


def test_writers_compactors_and_servers_at_once(tmp_path):
    version = publish(tmp_path / "m", 1, 0, shape=(64, 2))

    def write(turn, server):
        ids, rows = [turn % 64, turn * 7 % 64], [[turn, turn]] * 2
        if turn % 10 == 9:
            compact(version)
        if turn % 2:
            return embserve.update_rows(version, "t", ids, rows), ids, turn
        return server.put_rows("m", ids, rows).json()["update"], ids, turn

    with InProcess(tmp_path) as first, InProcess(tmp_path) as second, ThreadPoolExecutor(6) as pool:
        written = sorted(pool.map(write, range(150), [first, first, second] * 50))
        assert [number for number, _, _ in written] == list(range(1, 151))
        expected = np.zeros((64, 2))
        for _, ids, turn in written:
            expected[ids] = turn
        for server in first, second:
            wait_until(lambda server=server: server.metric("embserve_last_update") == 150)
            assert (server.infer("m", {"f": list(range(64))}).outputs["f"] == expected).all()
    assert (embserve.load(version).infer({"f": range(64)})["f"].numpy() == expected).all()
