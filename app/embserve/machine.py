"""What this process may use of the machine."""

import os
import re
from collections.abc import Iterator
from pathlib import Path


def usable_cpus(root: Path = Path("/")) -> int:
    """The affinity mask, cut to the tightest CPU quota of any cgroup that holds this process."""
    cpus = len(os.sched_getaffinity(0))
    return max(1, min([cpus, *(int(quota) for quota in _cpu_quotas(root))]))


def huge_pages() -> str:
    """The kernel's policy for transparent huge pages: always, madvise or never."""
    policy = re.search(r"\[(\w+)\]", _read(Path("/sys/kernel/mm/transparent_hugepage/enabled")))
    return policy[1] if policy else "never"


def _cpu_quotas(root: Path) -> Iterator[float]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        own = Path(group.lstrip("/"))
        for folder in (mount / level for level in (own, *own.parents)):
            version_1 = (
                f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
            )
            match (_read(folder / "cpu.max") or version_1).split():
                case [quota, period] if quota.isdigit():
                    yield int(quota) / int(period)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
