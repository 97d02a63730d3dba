"""Names what limited a step, from how busy the tester and each part of the server were."""

from embserve.loadgen.readings import MODEL_STAGES
from embserve.loadgen.results import Bottleneck, Host, Step, figure

_FULL = 0.85
# If no part is full, the busiest part is blamed for a saturated step once it is this busy.
_SUSPECT = 0.3
_NOT_FULL = "That is the busiest part but not a full one, so other processes may share its cores"
_QUEUEING = "The server kept up, but queueing at this utilization exceeds the latency goal"
_MORE_CORES = "Add cores and --threads, or replicas."
# For each part: what the report calls it, and what to change.
_PARTS = {
    "tester": (
        "the load tester itself",
        "Give it a core of its own, or run several. The server may be able to do more.",
    ),
    "connections": ("the tester's limit on connections", "Raise --max-connections."),
    "http": (
        "the HTTP loop",
        "Raise the server's --http-workers, with a core for each, or send more rows in a request.",
    ),
    "decode": ("decoding", f"Send binary tensors and shared rows. {_MORE_CORES}"),
    "queue": (
        "the queue",
        "Look for what holds up the workers: other processes on the server's cores, such as this "
        "tester, or other models. If there are none, raise --threads.",
    ),
    "lookup": ("the lookup", f"Store the tables in a smaller dtype. {_MORE_CORES}"),
    "dense": ("the dense stage", f"Send shared rows, or consider a GPU. {_MORE_CORES}"),
    "search": ("the search", f"Use a partitioned index, or lower `retrieve`. {_MORE_CORES}"),
    "rank": ("the ranker", f"Lower `retrieve`, or consider a GPU. {_MORE_CORES}"),
    "unknown": (
        "not known",
        "Check the errors, the latency goal, the network, and other processes on the server.",
    ),
}


def find_bottleneck(
    step: Step, host: Host | None, most_connections: int, missed_only_a_goal: bool = False
) -> Bottleneck | None:
    """Returns None if the step was sustained, and no part was near its limit."""
    if not (found := _diagnose(step, host, most_connections, missed_only_a_goal)):
        return None
    part, evidence = found
    title, advice = _PARTS.get(part, (f"the {part} stage", _MORE_CORES))
    return Bottleneck(part, title, step.load, evidence, advice)


def _diagnose(
    step: Step, host: Host | None, most_connections: int, missed_only_a_goal: bool
) -> tuple[str, str] | None:
    busy, stages = step.server_busy, step.server_stages_ms
    fullest = max(busy.get("http", 0), busy.get("cores", 0), _workers(busy))
    if fullest >= _FULL:
        return _busiest(step, host)
    tester = step.generator
    is_late = step.load.rate and tester.busy < _FULL
    # Late sends limited nothing if the step was sustained, so they earn only a warning.
    if tester.limited and (step.saturated or not is_late):
        late = f"it sent 1% of the requests {figure(tester.late_p99_ms)} ms late or more"
        return "tester", late if is_late else f"it was busy {tester.busy:.0%} of the time"
    if not step.saturated:
        return None
    if fullest >= _SUSPECT:
        part, evidence = _busiest(step, host)
        return part, f"{evidence}. {_QUEUEING if missed_only_a_goal else _NOT_FULL}"
    if 2 * stages.get("queue", 0) > stages.get("total", 0):
        waited = f"{figure(stages['queue'])} ms of their {figure(stages['total'])} ms"
        return "queue", f"requests waited there for {waited} in the server"
    if step.load.rate and step.generator.connections >= most_connections and busy:
        return "connections", f"all {most_connections} were in use, and the server was mostly idle"
    if busy:
        return "unknown", f"no part of the server was busy more than {fullest:.0%} of the time"
    return "unknown", "the server doesn't report how busy it was"


def _workers(busy: dict[str, float]) -> float:
    return min(1, busy.get("workers", 0) + busy.get("decode", 0))


def _is_the_loop(busy: dict[str, float], host: Host | None) -> bool:
    http, threads = busy["http"], host.threads if host else 1
    if host and host.cores == 1:
        # On one core the loop also runs small batches, and more HTTP workers wouldn't help.
        return http > 2 * threads * _workers(busy)
    # The loop decodes small bodies itself, so decoding that fits in its time may be its own work.
    may_decode = (not host or host.http_workers == 1) and threads * busy["decode"] <= http
    return http > (busy["workers"] if may_decode and http >= _FULL else _workers(busy))


def _busiest(step: Step, host: Host | None) -> tuple[str, str]:
    busy, stages = step.server_busy, step.server_stages_ms
    if _is_the_loop(busy, host):
        return "http", f"it was busy {busy['http']:.0%} of the time"
    if busy["decode"] > busy["workers"]:
        return "decode", f"it took {busy['decode']:.0%} of the threads' time"
    longest = max(MODEL_STAGES, key=lambda stage: stages.get(stage, 0))
    model = sum(stages.get(stage, 0) for stage in MODEL_STAGES)
    share = stages.get(longest, 0) / model if model else 0
    return longest, (
        f"the workers were busy {_workers(busy):.0%} of the time, and this stage took "
        f"{share:.0%} of the model's time"
    )
