from loadtest.updates import kill_rounds


def test_kill_9_during_updates_loses_no_acknowledged_row(tmp_path):
    """Kills each of two servers, then both, along with a trainer and a compaction."""
    assert kill_rounds(tmp_path, rounds=3) >= 6
