"""Finds the CPUs, memory and open files that this process may use, including in a container."""

import ctypes
import os
import platform
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MOST_OPEN_FILES = 65_536


def usable_cpus(root: Path = Path("/")) -> int:
    """Counts the CPUs in the affinity mask, capped by the lowest cgroup CPU quota."""
    cpus = len(os.sched_getaffinity(0))
    return max(1, min([cpus, *(int(quota) for quota in _cpu_quotas(root))]))


def cpu_name() -> str:
    """Returns the CPU's model, or its architecture if the kernel names no model, as on Arm."""
    named = re.search(r"model name\s*: (.*)", _read(Path("/proc/cpuinfo")))
    return named[1] if named else platform.machine()


def available_memory(root: Path = Path("/")) -> int:
    """Returns the bytes that can be allocated without swapping or exceeding a cgroup limit."""
    headrooms = (limit - used for limit, used in _memory_limits(root))
    return max(0, min([_host_memory(root, "MemAvailable"), *headrooms]))


def total_memory(root: Path = Path("/")) -> int:
    """Returns the host's memory in bytes, capped by the lowest cgroup limit."""
    return min([_host_memory(root, "MemTotal"), *(limit for limit, _ in _memory_limits(root))])


def return_free_memory() -> None:
    """Asks glibc to return freed memory to the system. It otherwise keeps gaps in its heaps."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def raise_open_files_limit() -> int:
    """Returns the new limit. The usual limit of 1,024 protects `select`, which we don't use."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    raised = max(soft, min(hard, _MOST_OPEN_FILES))
    resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
    return raised


def wake_without_interrupting() -> None:
    """On a busy core, this thread then lets the one that wakes it first hand over all its work.

    The thread still gets the same share of the core, and an idle core at once.
    """
    with suppress(OSError):  # Some sandboxes refuse the call.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def huge_pages() -> str:
    """Returns the kernel's policy for transparent huge pages: always, madvise or never."""
    policy = re.search(r"\[(\w+)\]", _read(Path("/sys/kernel/mm/transparent_hugepage/enabled")))
    return policy[1] if policy else "never"


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and its ancestors, for cgroups v1 or v2."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(group.lstrip("/"))
            yield from (mount / level for level in (own, *own.parents))


def _cpu_quotas(root: Path) -> Iterator[float]:
    for folder in _cgroups(root, "cpu"):
        version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
        match (_read(folder / "cpu.max") or version_1).split():
            case [quota, period] if quota.isdigit():
                yield int(quota) / int(period)


def _host_memory(root: Path, field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", _read(root / "proc/meminfo"))
    return int(found[1]) << 10 if found else 1 << 62


def _memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Yields each cgroup's memory limit and usage, in bytes."""
    for folder in _cgroups(root, "memory"):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            limit, usage = _read(folder / limit_file).strip(), _read(folder / usage_file).strip()
            if limit.isdigit() and usage.isdigit():
                # The usage includes the page cache, which the kernel can drop to make room.
                pattern = rf"^{prefix}(?:in)?active_file (\d+)"
                cached = re.findall(pattern, _read(folder / "memory.stat"), re.M)
                yield int(limit), int(usage) - sum(map(int, cached))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
