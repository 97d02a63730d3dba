"""Names what limited a step, from how busy the tester and each part of the server were."""

from embserve.loadgen.readings import MODEL_STAGES
from embserve.loadgen.results import Bottleneck, Host, Step, figure

_FULL = 0.85
# A server that is only this busy can miss a latency goal, or be full if its cores are shared.
_SUSPECT = 0.3
_NOT_FULL = "That is the busiest part but not a full one, so other processes may share its cores"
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


def find_bottleneck(step: Step, host: Host | None, most_connections: int) -> Bottleneck | None:
    """Returns None if the step was sustained, and no part was near its limit."""
    if not (found := _diagnose(step, host, most_connections)):
        return None
    part, evidence = found
    title, advice = _PARTS.get(part, (f"the {part} stage", _MORE_CORES))
    return Bottleneck(part, title, step.load, evidence, advice)


def _diagnose(step: Step, host: Host | None, most_connections: int) -> tuple[str, str] | None:
    busy, stages = step.server_busy, step.server_stages_ms
    fullest = max(busy.get("http", 0), busy.get("cores", 0), _workers(busy))
    if fullest >= _FULL:
        return _busiest(step, host)
    if (tester := step.generator).limited:
        is_late = step.load.rate and tester.busy < _FULL
        late = f"it sent 1% of the requests {figure(tester.late_p99_ms)} ms late or more"
        return "tester", late if is_late else f"it was busy {tester.busy:.0%} of the time"
    if not step.saturated:
        return None
    if fullest >= _SUSPECT:
        part, evidence = _busiest(step, host)
        return part, f"{evidence}. {_NOT_FULL}"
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


def _busiest(step: Step, host: Host | None) -> tuple[str, str]:
    busy, stages = step.server_busy, step.server_stages_ms
    threads = host.threads if host else 1
    # A lone HTTP loop also decodes small bodies, and on one core it runs small batches too.
    decodes = not host or host.http_workers == 1
    runs = bool(host and host.cores == 1)
    protocol = busy["http"] - threads * (busy["decode"] * decodes + busy["workers"] * runs)
    if busy["http"] > _workers(busy) and protocol > busy["http"] / 2:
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
