"""Starts a Ray cluster of several nodes, which can reach nothing but loopback.

By default, Ray listens on the machine's address, sends usage statistics, and queries cloud metadata
addresses. The cluster runs in a separate process, so that its settings don't affect the caller.
"""

import ctypes
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_CLONE_NEWNET = 0x40000000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


@contextmanager
def only_loopback() -> Iterator[bool]:
    """Moves this thread and its children to a new network namespace. Yields whether it could."""
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as outside:
        # Entering the current namespace first proves that the thread will be allowed to return.
        if libc.setns(outside.fileno(), _CLONE_NEWNET) or libc.unshare(_CLONE_NEWNET):
            yield False
            return
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
            yield True
        finally:
            libc.setns(outside.fileno(), _CLONE_NEWNET)


class Nodes:
    """Controls a head node, which runs no shard, and its workers. They end with this process."""

    def __init__(self, process: subprocess.Popen[str], home: Path, variables: dict[str, str]):
        self._process = process
        self.home = home
        self.variables = variables  # The environment variables for a process that joins.
        self.address: str = self._ask("address")

    def add(self) -> None:
        self._ask("add")

    def kill_node_of(self, pid: int) -> None:
        """Kills the node of the actor whose process is `pid`."""
        self._ask("kill_node_of", pid)

    def actors(self) -> list[dict[str, Any]]:
        """Returns the actors that aren't dead."""
        return self._ask("actors")

    def placement_groups(self) -> int:
        return self._ask("placement_groups")

    def _ask(self, *question: object) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(question), file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            return json.loads(answer)
        raise RuntimeError(f"the Ray cluster has ended:\n{(self.home / 'log').read_text()}")


@contextmanager
def ray_nodes(workers: int) -> Iterator[Nodes]:
    with only_loopback(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        home = Path(scratch)
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        variables = {
            "HOME": scratch,
            "RAY_TMPDIR": scratch,
            "RAY_AUTH_MODE": "token",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
        }
        with (
            (home / "log").open("w") as log,
            subprocess.Popen(
                [sys.executable, "-P", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | variables,
                text=True,
            ) as process,
        ):
            nodes = Nodes(process, home, variables)
            for _ in range(workers):
                nodes.add()
            yield nodes


class _Host:
    """Runs in the cluster's process, and carries out the calls that `Nodes` sends."""

    def __init__(self) -> None:
        from ray.cluster_utils import Cluster

        # With these health checks, Ray notices a dead node within a few seconds.
        checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        head = {"num_cpus": 0, "include_dashboard": False, "_system_config": checks}
        self.cluster = Cluster(initialize_head=True, head_node_args=head)

    def address(self) -> str:
        return self.cluster.address

    def add(self) -> None:
        self.cluster.add_node(num_cpus=1)

    def kill_node_of(self, pid: int) -> None:
        (node_id,) = [actor["node"] for actor in self.actors() if actor["pid"] == pid]
        (node,) = [node for node in self.cluster.worker_nodes if node.node_id == node_id]
        self.kill(node)

    def kill(self, node: Any) -> None:
        """Kills a node and every process that its raylet started, since agents may outlive it."""
        import psutil  # Ray bundles psutil.

        (raylet,) = node.all_processes["raylet"]
        started = psutil.Process(raylet.process.pid).children(recursive=True)
        self.cluster.remove_node(node, allow_graceful=False)
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def actors(self) -> list[dict[str, Any]]:
        return [
            {"pid": actor["Pid"], "node": actor["Address"]["NodeID"], "name": actor["Name"]}
            for actor in self.cluster.global_state.actor_table(None).values()
            if actor["State"] != "DEAD"
        ]

    def placement_groups(self) -> int:
        groups = self.cluster.global_state.placement_group_table().values()
        return sum(group["state"] != "REMOVED" for group in groups)


def _host() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Keep Ray's own output out of the answers.
    host = _Host()
    try:
        for line in sys.stdin:
            method, *arguments = json.loads(line)
            print(json.dumps(getattr(host, method)(*arguments)), file=answers, flush=True)
    finally:
        for node in [*host.cluster.worker_nodes, host.cluster.head_node]:
            host.kill(node)


if __name__ == "__main__":
    _host()
