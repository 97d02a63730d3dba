"""Compacts logs that are larger than one segment, and reads them whole or in part."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch

import embserve
from embserve.storage.version_folder import read_manifest
from embserve.updates import entry, file_format, segments, sorting
from embserve.updates.compaction import compact
from embserve.updates.log import UpdateLog
from embserve.updates.reader import UpdateReader
from embserve.updates.rows import Rows
from embserve.updates.segments import SegmentWriter
from tests.helpers.operating import InProcess, flip_last_byte, publish, value_of
from tests.helpers.server import wait_until
from tests.helpers.tools import ROOT

ROWS, ROWS_IN_A_SEGMENT = 1000, 100


@pytest.fixture
def version(tmp_path, monkeypatch):
    for module in file_format, segments, sorting:
        monkeypatch.setattr(module, "PIECE_BYTES", ROWS_IN_A_SEGMENT * 16)
    monkeypatch.setattr(entry, "_MOST_BYTES_KEPT", 0)
    monkeypatch.setattr(SegmentWriter.finish, "__defaults__", (ROWS_IN_A_SEGMENT * 16,))
    return publish(tmp_path / "m", 1, value=0, shape=(ROWS, 2))


def write_randomly(version, expected, seed, updates=12):
    random = np.random.default_rng(seed)
    for _ in range(updates):
        ids = random.integers(ROWS, size=random.integers(400))
        values = random.random(len(ids), np.float32)
        embserve.update_rows(version, "t", ids, values[:, None].repeat(2, 1))
        for id_, value in zip(ids, values, strict=True):
            expected[id_] = value
    return expected


def column(version):
    return embserve.load(version).infer({"f": torch.arange(ROWS)})["f"][:, 0].tolist()


def segment_files(version):
    return sorted(version.glob("updates/segments-*/*.safetensors"), key=lambda path: int(path.stem))


def test_compaction_writes_sorted_bounded_segments_again_and_again(version):
    expected = np.zeros(ROWS, np.float32)
    for seed in range(3):
        write_randomly(version, expected, seed)
        compacted = compact(version)
        assert column(version) == expected.tolist()
        parts = [safetensors.numpy.load_file(path)["t.ids"] for path in segment_files(version)]
        assert len(parts) == compacted.segments and max(map(len, parts)) <= ROWS_IN_A_SEGMENT
        assert np.concatenate(parts).tolist() == expected.nonzero()[0].tolist()
        assert len(list(version.glob("updates/[!.]*"))) == 2
        assert not list(version.glob("updates/*/sorting-*"))


def test_a_reader_of_some_rows_opens_only_their_segments(version):
    embserve.update_rows(version, "t", np.arange(ROWS), np.ones((ROWS, 2)))
    compact(version)
    files = segment_files(version)
    for path in files[:3] + files[5:]:
        path.unlink()
    manifest, found = read_manifest(version), []
    reader = UpdateReader(UpdateLog(version, manifest.id), manifest)
    reader.advance(lambda own: found.extend(rows.ids for rows in own.rows({"t": range(350, 500)})))
    assert np.concatenate(found).tolist() == list(range(300, 500))


@pytest.mark.parametrize("spoil", [flip_last_byte, lambda path: path.unlink()])
def test_no_part_of_an_update_is_served_while_one_of_its_segments_is_lost(version, spoil):
    manifest = read_manifest(version)
    log, ids = UpdateLog(version, manifest.id), np.arange(ROWS)
    with InProcess(version.parents[1]) as server, SegmentWriter(log) as writer:
        for part in np.split(ids, 10):
            writer.add(Rows(manifest.tables[0], part, np.ones((len(part), 2), np.float32)))
        update, last = writer.finish(), segment_files(version)[-1]
        content = last.read_bytes()
        spoil(last)
        log.append(update)
        wait_until(lambda: server.metric("embserve_updates_stalled"))
        assert value_of(server, "m", 0) == 0
        with pytest.raises(embserve.ModelError, match=f"put {last} back"):
            embserve.load(version)
        last.write_bytes(content)
        wait_until(lambda: value_of(server, "m", 0) == 1)
    spoil(last)
    assert "update 1" in compact(version, skip_broken=True).left_out[0]
    assert column(version) == [0] * ROWS


def test_compaction_removes_a_dead_writers_segments_but_not_a_live_ones(version):
    manifest = read_manifest(version)
    log = UpdateLog(version, manifest.id)
    rows = Rows(manifest.tables[0], np.arange(5), np.ones((5, 2), np.float32))
    embserve.update_rows(version, "t", [9], [[2, 2]])
    with SegmentWriter(log) as dead, SegmentWriter(log) as live:
        for writer in dead, live:
            writer.add(rows)
        dead.finish(0)
        dead.__exit__()
        update = live.finish(0)
        compact(version)
        assert [path.parent for path in segment_files(version)] == [live.folder]
        log.append(update)
    assert column(version)[:10] == [1] * 5 + [0] * 4 + [2]


def test_stored_views_maps_pushes_and_segments_open_whole(tmp_path):
    model = shutil.copytree(ROOT / "tests/fixtures/format_2_pushed", tmp_path / "m")
    request = {"user": [[2**62], [5], [6]], "history": [[1, 2, 3], [], [3]]}
    for _ in "as stored", "compacted":
        assert embserve.load(model).infer(request)["output_0"].flatten().tolist() == [15, 10, 42]
        compact(model / "1")
