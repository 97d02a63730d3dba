"""A front end's wait for its shards, and their memory, with the shards in this process."""

import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest
from pydantic import SecretStr

from embserve.cluster import part, shard, tables
from embserve.cluster.fleet import Fleet
from embserve.errors import ModelError
from embserve.storage.version_folder import read_manifest
from tests.helpers.operating import publish


class LocalActor:
    def __init__(self, ended, **changes):
        self._changes = changes
        self._shard = shard.Shard(
            lambda _, socket: ended.wait() and socket.close(), False, None, "127.0.0.1"
        )

    def sync(self, wanted, seconds):
        return replace(self._shard.sync(wanted), **self._changes)


@pytest.fixture
def ended():
    event = threading.Event()
    yield event
    event.set()


def distribute(version, actors):
    with closing(Fleet([[actor] for actor in actors], SecretStr("secret"), False, 0, 2)) as fleet:
        fleet.wait_until_up(120)
        return fleet.distribute(version, read_manifest(version), "")


def test_a_shard_may_load_slowly_but_may_not_hang(tmp_path, monkeypatch, ended):
    version, read_tables = publish(tmp_path / "m", 1), part.read_tables

    def slowly(*arguments):
        for _ in range(50):
            arguments[4]()
            time.sleep(0.05)
        return read_tables(*arguments)

    monkeypatch.setattr(tables, "_DISK_PATIENCE_SECONDS", 1)
    monkeypatch.setattr(part, "read_tables", slowly)
    assert distribute(version, [LocalActor(ended)]).names == {"t"}
    monkeypatch.setattr(part, "read_tables", lambda *_: ended.wait())
    with pytest.raises(ModelError, match="shard 0 has read nothing"):
        distribute(version, [LocalActor(ended)])


def test_shards_stay_below_the_memory_at_which_ray_kills_them(tmp_path, monkeypatch, ended):
    version = publish(tmp_path / "m", 1, shape=(500, 2))  # 4,000 bytes.
    monkeypatch.setattr(shard, "total_memory", lambda: 100_000)
    monkeypatch.setattr(shard, "available_memory", lambda: 9000)
    with pytest.raises(ModelError, match="too large"):
        distribute(version, [LocalActor(ended)])
    with pytest.raises(ModelError, match="too large"):  # Each half would fit, but not both.
        distribute(version, [LocalActor(ended), LocalActor(ended)])
    assert distribute(version, [LocalActor(ended), LocalActor(ended, host="127.0.0.2")])
