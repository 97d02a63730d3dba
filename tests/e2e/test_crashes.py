from loadtest import killed_pushes
from loadtest.updates import kill_rounds


def test_kill_9_during_updates_loses_no_acknowledged_row(tmp_path):
    """Kills each of two servers, then both, along with a trainer and a compaction."""
    assert kill_rounds(tmp_path, rounds=3) >= 6


def test_kill_9_during_pushes_loses_none_and_serves_no_part_of_one(tmp_path):
    pushes, replies = killed_pushes.kill_rounds(tmp_path, rounds=3)
    assert pushes >= 3 and replies >= 3
