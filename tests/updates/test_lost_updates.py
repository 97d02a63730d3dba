"""An acknowledged update is served, or its loss is reported. A refused update is never served."""

import errno
import os
import shutil

import numpy as np
import pytest
import torch

import embserve
from embserve.storage import atomic_files, checksums
from embserve.updates.log import UpdateLog
from embserve.updates.rows import Patch
from tests.helpers.models import Attender
from tests.helpers.operating import InProcess, command, flip_last_byte, publish, value_of
from tests.helpers.server import wait_until


@pytest.fixture
def version(tmp_path):
    """Returns version 2, whose rows hold 2. Update 1 sets row 0 to 5, and update 2 row 1 to 6."""
    publish(tmp_path / "m", 1)
    version = publish(tmp_path / "m", 2)
    for id_ in 0, 1:
        write(version, id_, 5 + id_)
    return version


def write(model, id_, value):
    return embserve.update_rows(model, "t", [id_], [[value, value]])


def column(server):
    return [value_of(server, "m", id_) for id_ in range(4)]


def serve(version, **settings):
    return InProcess(version.parents[1], **settings)


@pytest.mark.parametrize(
    ("lose", "words"),
    [
        (lambda log: log.path(1).unlink(), "update 1 is missing"),
        (lambda log: log.path(2).unlink(), "update 2 is missing"),
        (lambda log: shutil.rmtree(log.folder), "update 1 is missing"),
        (lambda log: os.truncate(log.path(2), 20), "update 2 can't be read"),
        (lambda log: flip_last_byte(log.path(1)), "update 1 can't be read (its checksum"),
    ],
)
def test_a_server_that_lacks_an_update_is_not_ready_until_it_is_back(version, lose, words):
    log = UpdateLog(version)
    backup = shutil.copytree(log.folder, version.parents[1] / ".backup")
    lose(log)
    with serve(version) as server:
        ready = server.get("/v2/health/ready")
        assert ready.status == 503
        assert words in ready.json()["error"] and "--skip-broken" in ready.json()["error"]
        assert value_of(server, "m") == 503  # It serves neither old rows nor version 1.
        for attempt in embserve.load, lambda model: command("pin", model, 2):
            with pytest.raises(embserve.ModelError, match="--skip-broken"):
                attempt(version.parent)
        shutil.copytree(backup, log.folder, dirs_exist_ok=True)
        wait_until(lambda: server.get("/v2/health/ready").status == 200)
        assert column(server) == [5, 6, 2, 2]


@pytest.mark.parametrize(("lost", "rows"), [([2], [5, 2, 2, 2]), ([1, 2], [2] * 4)])
def test_an_operator_can_give_up_the_newest_updates(version, lost, rows):
    with serve(version) as running:
        for number in lost:
            UpdateLog(version).path(number).unlink()
        with pytest.raises(embserve.ModelError, match=f"update {lost[0]} is missing"):
            write(version, 3, 9)
        running.put_rows("m", [3], [[9, 9]]).assert_refused(409, "update 2")
        with serve(version) as restarted:
            assert f"update {lost[0]} is missing" in command("compact", version, "--skip-broken")
            for server in running, restarted:
                wait_until(lambda server=server: column(server) == rows)
            assert write(version, 3, 9) == 3
            wait_until(lambda: value_of(running, "m", 3) == value_of(restarted, "m", 3) == 9)


def test_replicas_agree_once_an_older_update_is_given_up(version):
    with serve(version) as server:
        UpdateLog(version).path(1).unlink()
        command("compact", version, "--skip-broken")
        wait_until(lambda: column(server) == [2, 6, 2, 2])


def test_a_writer_carries_on_after_a_restore_of_the_whole_version(version):
    record = (version / ".last-update").read_bytes()
    with serve(version) as server:
        assert write(version, 2, 7) == 3
        wait_until(lambda: value_of(server, "m", 2) == 7)
        for path in version / ".last-update", version / "updates" / ".last":
            path.write_bytes(record)
        UpdateLog(version).path(3).unlink()
        wait_until(lambda: "update 3" in server.index("m")["2"][1])
        server.put_rows("m", [3], [[8, 8]]).assert_refused(409, "restart the server")
        assert write(version, 3, 8) == 3
        wait_until(lambda: column(server) == [5, 6, 2, 8])


def test_a_restored_folder_of_updates_gives_no_number_twice(version):
    updates = version / "updates"
    backup = shutil.copytree(updates, version.parents[1] / ".backup")
    with serve(version) as server:
        assert server.put_rows("m", [2], [[7, 7]]).json()["update"] == 3
        shutil.rmtree(updates)
        shutil.copytree(backup, updates)
        with pytest.raises(embserve.ModelError, match="update 3 is missing"):
            write(version, 3, 8)
        server.put_rows("m", [3], [[8, 8]]).assert_refused(409, "update 3")
        assert column(server) == [5, 6, 7, 2]


@pytest.mark.parametrize(("lost", "written"), [(1, 1), (3, 1), (1, 3)])
def test_updates_after_a_restore_of_the_whole_version_are_served(version, lost, written):
    backup = shutil.copytree(version, version.parents[1] / ".backup" / "2")
    with serve(version) as server:
        for _ in range(lost):
            assert server.put_rows("m", [2], [[7, 7]]).status == 200
        for _ in range(written):
            write(backup, 3, 8)
        version.rename(version.with_name(".old"))
        backup.rename(version)
        wait_until(lambda: column(server) == [5, 6, 2, 8])
        assert server.put_rows("m", [0], [[9, 9]]).json()["update"] == 3 + written


def test_compaction_is_not_taken_for_a_rewritten_log(version):
    with serve(version) as server:
        served = server.service.repository.find("m")
        command("compact", version)
        assert server.put_rows("m", [2], [[7, 7]]).status == 200
        assert server.service.repository.find("m") is served


def test_the_updates_of_one_import_are_not_applied_to_another(version):
    other = publish(version.parent, 3)
    shutil.copytree(version / "updates", other / "updates")
    with pytest.raises(embserve.ModelError, match="written for another import"):
        embserve.load(other)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda version: flip_last_byte(version / "tables.safetensors"), "checksum"),
        (lambda version: (version / "cases.json").unlink(), "cases.json is missing"),
    ],
)
def test_update_rows_raises_for_a_version_that_servers_refuse(version, spoil, words):
    spoil(version)
    for target in version, version.parent:
        with pytest.raises(embserve.ModelError, match=words):
            write(target, 2, 7)
    assert UpdateLog(version).numbers() == [1, 2]


def test_update_rows_raises_for_a_version_that_waits_to_be_accepted(version):
    waiting = publish(version.parent, 3, feature="g")
    with pytest.raises(embserve.ModelError, match=r"servers refuse .*input 'f' is gone"):
        write(version.parent, 2, 7)
    assert write(waiting, 2, 7) == 1
    command("pin", version.parent, 3)
    assert write(version.parent, 2, 7) == 2


def test_update_rows_works_under_a_trainers_own_modes(tmp_path):
    version = embserve.save(Attender(), tmp_path / "m", tuple(Attender.inputs(5).values()))
    with torch.autocast("cpu"), torch.device("meta"):
        assert embserve.update_rows(version, "item", [0], np.ones((1, 8), np.float32)) == 1


def test_update_rows_verifies_a_version_once(tmp_path, monkeypatch):
    version, read, crc32_of = publish(tmp_path / "m", 1), [], checksums.crc32_of
    monkeypatch.setattr(checksums, "crc32_of", lambda path: read.append(path) or crc32_of(path))
    assert [write(version.parent, 0, 5) for _ in range(4)] == [1, 2, 3, 4]
    assert read.count(version / "tables.safetensors") == 1


@pytest.mark.parametrize("step", ["fsync", "link", "sync", "pwrite"])
def test_the_reply_and_the_outcome_agree_when_the_disk_fills(version, monkeypatch, step):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with serve(version) as server:
        with monkeypatch.context() as patch:
            patch.setattr(atomic_files if step == "sync" else os, step, full)
            reply = server.put_rows("m", [2], [[7, 7]])
        assert reply.status == (500 if step in ("fsync", "link") else 200)
        assert server.put_rows("m", [3], [[8, 8]]).status == 200
        expected = [5, 6, 7 if reply.status == 200 else 2, 8]
        assert column(server) == expected
    assert embserve.load(version).infer({"f": range(4)})["f"][:, 0].tolist() == expected


def test_an_update_that_is_stored_but_not_applied_yet_is_no_error(version, monkeypatch):
    def no_memory(*_):
        raise MemoryError

    with serve(version) as server:
        with monkeypatch.context() as patch:
            patch.setattr(Patch, "prefetch", no_memory)
            reply = server.put_rows("m", [2], [[7, 7]])
        assert (reply.status, reply.json()["update"]) == (202, 3)
        wait_until(lambda: value_of(server, "m", 2) == 7)
