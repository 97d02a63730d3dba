"""Uses Ray to place, start and restart the shards' processes. Lookups don't go through Ray."""

import logging
import signal
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray.exceptions import ActorDiedError, GetTimeoutError, RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from embserve.cluster.messages import Report, Wanted
from embserve.cluster.replica import DownError
from embserve.cluster.shard import Shard
from embserve.errors import EmbserveError, first_line
from embserve.telemetry import log

_log = logging.getLogger("embserve.cluster")
_CONNECT_SECONDS = 5


class EmbserveShard:
    """The actor that holds a shard. Ray's dashboard shows this class's name."""

    def __init__(self, make_shard: Callable[[str], Shard], log_level: str) -> None:
        log.start(log_level, "json")
        self._shard = make_shard(ray.util.get_node_ip_address())

    def sync(self, wanted: Mapping[str, Wanted]) -> Report:
        return self._shard.sync(wanted)


class RayActor:
    """The front end's handle to one shard actor. Only one thread may use it."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._unanswered: Any = None

    def sync(self, wanted: Mapping[str, Wanted], seconds: float) -> Report:
        try:
            # Waits for the previous call first, so that calls don't pile up on a stalled actor.
            if self._unanswered:
                ray.get(self._unanswered, timeout=seconds)
            self._unanswered = self._handle.sync.remote(wanted)
            report: Report = ray.get(self._unanswered, timeout=seconds)
        except GetTimeoutError:
            raise DownError(f"it has been silent for over {seconds:g} s") from None
        except RayError as error:
            self._unanswered = None
            if isinstance(error, ActorDiedError):
                last_line = str(error).strip().rpartition("\n")[2]
                raise DownError(f"it has died: {last_line}", for_good=True) from None
            raise DownError("Ray is restarting it") from None
        self._unanswered = None
        return report


@contextmanager
def started(
    address: str,
    make_shard: Callable[[str], Shard],
    *,
    shards: int,
    replicas: int,
    cpus: float,
    start_seconds: float,
    log_level: str,
) -> Iterator[list[list[RayActor]]]:
    """Yields the actors by shard and replica. Each calls `make_shard` with its node's IP address.

    The actors belong to this process, so Ray ends them even if this process is killed.
    """
    with ExitStack() as stack:
        stack.enter_context(joined(address))
        bundles = [{"CPU": cpus}] * (shards * replicas)
        group = ray.util.placement_group(bundles, strategy="SPREAD")
        stack.callback(ray.util.remove_placement_group, group)
        if not group.wait(start_seconds):
            raise EmbserveError(
                f"the Ray cluster has no room for {len(bundles)} shards and replicas of "
                f"{cpus:g} CPUs each: add nodes, or lower --shard-cpus"
            )
        kind: Any = ray.remote(max_restarts=-1, num_cpus=cpus)(EmbserveShard)

        def start(bundle: int) -> RayActor:
            place = PlacementGroupSchedulingStrategy(group, bundle)
            return RayActor(kind.options(scheduling_strategy=place).remote(make_shard, log_level))

        yield [[start(bundle) for bundle in own] for own in _deal(group, shards)]


@contextmanager
def joined(address: str) -> Iterator[None]:
    """Makes this process a driver of the cluster until the block ends."""
    logger = logging.getLogger("ray")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.WARNING)
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        if address != "auto":  # Fails fast on a bad address, which Ray would retry for minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, configure_logging=False, log_to_driver=False)
    except Exception as error:
        raise EmbserveError(
            f"can't join the Ray cluster at {address}: {first_line(error)}; --ray takes its head's "
            "address, and embserve must run on one of its nodes, with its token"
        ) from error
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
    try:
        yield
    finally:
        ray.shutdown()


def _deal(group: PlacementGroup, shards: int) -> list[list[int]]:
    """Assigns bundles to shards round-robin, to put a shard's replicas on different nodes."""
    nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
    bundles = sorted(nodes, key=nodes.get)
    dealt = [bundles[shard::shards] for shard in range(shards)]
    for shard, own in enumerate(dealt):
        if len({nodes[bundle] for bundle in own}) < len(own):
            _log.warning("replicas of a shard share a node", extra={"shard": shard})
    return dealt
