"""The modules under every layer."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from embserve.errors import ErrorKind, RequestError
from embserve.machine import usable_cpus
from embserve.synchronized import Synchronized
from tests.helpers.tools import ROOT

V1 = "sys/fs/cgroup/cpu/cpu.cfs_"


@pytest.mark.parametrize(
    ("group", "files", "expected"),
    [
        ("0::/", {"sys/fs/cgroup/cpu.max": "200000 100000"}, 2),
        ("0::/", {"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ("0::/", {"sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        (
            "0::/a/b",
            {"sys/fs/cgroup/a/cpu.max": "350000 100000", "sys/fs/cgroup/a/b/cpu.max": "max 100000"},
            3,
        ),
        ("3:cpu,cpuacct:/docker/x", {V1 + "quota_us": "400000\n", V1 + "period_us": "100000\n"}, 4),
        ("3:cpu,cpuacct:/", {V1 + "quota_us": "-1", V1 + "period_us": "100000"}, 64),
        ("", {}, 64),
    ],
)
def test_threads_follow_the_quota(tmp_path, monkeypatch, group, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name, text in (files | {"proc/self/cgroup": group}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path) == expected


def test_a_synchronized_value_is_used_by_one_thread_at_a_time():
    def increment(box):
        seen = box[0]
        time.sleep(0.0001)
        box[0] = seen + 1

    counter = Synchronized([0])
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(counter.with_lock, [increment] * 200))
    assert counter.with_lock(list) == [200]
    with pytest.raises(TypeError, match="return a copy"):
        counter.with_lock(lambda box: box)


def test_every_kind_of_error_has_a_status_and_the_native_kinds_are_among_them():
    assert all(400 <= RequestError("", kind).status < 600 for kind in ErrorKind)
    listed = re.search(
        r"kErrorKindNames\[\] = \{(.*?)\}", (ROOT / "csrc/base/error.h").read_text(), re.S
    )
    native = set(re.findall(r'"(\w+)"', listed[1]))
    assert ErrorKind.BAD_INPUT in native and native <= set(ErrorKind)
