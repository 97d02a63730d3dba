"""Puts a load test's results into the sentences that the console, the page and the JSON share."""

from embserve.loadgen.results import Drawn, Host, Load, Results, Sent, Step, figure
from embserve.loadgen.scenario import ROUTE_NAMES

_SHOWN = ("p50", "p90", "p99", "p99.9", "max")
_WIDE_GAP = 1.25
_SOURCES = {
    "vocabulary": "of {:,} vocabulary entries",
    "catalog": "of {:,} catalog keys",
    "ids": "of {:,} ids",
    "examples": "of {:,} examples",
    "buckets": "for {:,} buckets",
    "hash": "hashed into {:,} rows",
    "modulus": "for {:,} rows",
    "hidden": "made up, and none of the {:,} vocabulary entries",
    "constant": "constant",
}
PART_NAMES = {"http": "HTTP loop", "workers": "workers", "decode": "decoding", "cores": "cores"}


def headline(results: Results) -> str:
    if not (held := results.sustained):
        return "No step was sustained."
    candidates = held.candidates_per_second
    scored = "" if candidates is None else f" ({figure(candidates)} candidates/s)"
    closed = "" if held.load.rate else f" at {held.load}"
    errors = results.featured.error_rate
    failed = f" In that step, {figure(errors * 100)}% of the requests failed." if errors else ""
    p50, p99 = (figure(held.latency_ms[name]) for name in ("p50", "p99"))
    return (
        f"Highest sustained rate: {Load(rate=held.rate)}{scored}{closed}, with a p50 of {p50} ms "
        f"and a p99 of {p99} ms.{failed}"
    )


def warnings(results: Results) -> list[str]:
    """Returns the warnings that follow from how the steps ended."""
    found = []
    if results.interrupted:
        found.append("The test was interrupted: this is what it had measured.")
    elif late := [s for s in results.steps if not s.throughput and (s.answered or not s.errors)]:
        found.append(
            f"At {late[0].load}, no answer arrived before the step ended: try a longer --duration."
        )
    if (lightest := results.featured).saturated:
        lower = "--rate" if lightest.load.rate else "--concurrency"
        found.append(f"Even the lightest step was saturated: try a lower {lower}.")
    if results.scenario["target_rate"] and not results.replicas:
        found.append("Replicas can't be counted without a sustained rate.")
    return found


def conclusions(results: Results) -> list[tuple[str, str]]:
    """Returns what follows the headline, each with its kind: result or warning."""
    found = [("warning", warning) for warning in results.warnings]
    limit = results.bottleneck
    is_any_saturated = any(step.saturated for step in results.steps)
    if limit:
        named = f"At {limit.load} the bottleneck was {limit.title}: {limit.evidence}."
        found.append(("result", f"{named} {limit.advice}"))
    rate = results.sustained and results.sustained.load.rate
    if rate and limit and limit.load.size > _WIDE_GAP * rate and not results.sla:
        between = f"The limit lies between {figure(rate)} and {limit.load}"
        found.append(("result", f"{between}: try rates in between, or --sla-p99."))
    if results.sustained and not is_any_saturated:
        more = "" if limit else ", so the server may sustain more: try a higher load, or --sla-p99"
        found.append(("result", f"No step was saturated{more}."))
    if fleet := results.replicas:
        is_at_limit = limit and limit.part not in ("tester", "connections")
        bound = "" if is_at_limit else " Fewer may do, because no step found the server's limit."
        text = (
            f"{Load(rate=fleet.target_rate)} need {fleet.count:,} replicas: "
            f"{fleet.count - fleet.spares:,} to carry that at up to {fleet.utilization:.0%} of the "
            f"sustained rate, and {fleet.spares} to spare.{bound}"
        )
        found.append(("result", text))
    return found


def facts(results: Results) -> dict[str, str]:
    """Describes what was tested."""
    sent, version = results.workload, results.model_version
    drawn = (f"{name}: {_drawn(own)}" for name, own in sent.values.items())
    found = {
        "Model": f"{results.model}, version {version or 'unknown'}, at {results.url}",
        "Server": _host(results.server),
        "Requests": _requests(sent),
        "Distinct values": "; ".join(drawn),
    }
    return {name: text for name, text in found.items() if text}


def table(steps: list[Step]) -> list[list[str]]:
    header = ["Load", "Requests", "Errors", "Answers/s", "Candidates/s"]
    return [[*header, f"{_SHOWN[0]}, ms", *_SHOWN[1:], ""]] + [
        [
            str(step.load),
            f"{step.requests:,}",
            f"{step.requests - step.answered:,}",
            figure(step.throughput),
            "-" if step.candidates_per_second is None else figure(step.candidates_per_second),
            *(figure(step.latency_ms[name]) if step.latency_ms else "-" for name in _SHOWN),
            "saturated" * step.saturated,
        ]
        for step in steps
    ]


def busy_parts(step: Step) -> str:
    return ", ".join(f"{PART_NAMES[part]} {share:.0%}" for part, share in step.server_busy.items())


def findings(results: Results) -> list[tuple[str, str]]:
    """Returns the notes on the steps, each with a kind such as error or warning."""
    found = []
    if (sla := results.sla) and sla.rate:
        held = f"The highest rate that held a p99 of {sla.p99_ms:g} ms: {Load(rate=sla.rate)}."
        found.append(("result", held))
    for step in results.steps:
        at = f"At {step.load}: " if len(results.steps) > 1 else ""
        if step.saturated:
            found.append(("saturated", f"At {step.load}, {step.saturation}."))
        for kind, count in step.errors.items():
            found.append(("error", f"{at}{count:,} x {kind}: {step.error_messages[kind]}"))
        found += [("warning", at + warning) for warning in step.warnings]
    return found + [("failed", failure) for failure in results.failures]


def _host(host: Host | None) -> str:
    if not host:
        return "It doesn't report its hardware."
    gpu = f", {host.gpu}" if host.gpu else ""
    return (
        f"{_several(host.cores, 'core')} of {host.cpu} ({host.isa}), "
        f"{figure(host.memory_bytes / 2**30)} GiB{gpu}; embserve {host.embserve} with "
        f"{_several(host.threads, 'thread')} and {_several(host.http_workers, 'HTTP worker')}"
    )


def _requests(sent: Sent) -> str:
    is_mixed = len(sent.routes) > 1
    routes = [f"{f'{n:,} ' * is_mixed}for {ROUTE_NAMES[own]}" for own, n in sent.routes.items()]
    text = f"{sent.bodies:,} {f'replayed from {sent.file}' if sent.file else 'generated'}"
    text += f"{':' if is_mixed else ','} {', '.join(routes)}"
    if rows := sent.rows:
        varied = f"{rows.min:,} to {rows.max:,} rows each (mean {figure(rows.mean)})"
        text += f"; {varied if rows.min < rows.max else _several(rows.min, 'row') + ' each'}"
        text += ", apart from :recommend" * ("recommend" in sent.routes)
    if sent.sent <= sent.bodies:
        return f"{text}; the first {sent.sent:,} were sent"
    return f"{text}; they were sent in a cycle, {sent.sent:,} times in all"


def _drawn(drawn: Drawn) -> str:
    return f"{drawn.distinct:,} {_SOURCES[drawn.source].format(drawn.of)}"


def _several(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
