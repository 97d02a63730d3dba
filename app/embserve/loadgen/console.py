"""Formats a load test's progress and results as text."""

from time import monotonic
from typing import TextIO

from embserve.loadgen.recorder import Recorder
from embserve.loadgen.results import Load, Results, Step, figure
from embserve.loadgen.scenario import ROUTE_NAMES

_SHOWN = ("p50", "p90", "p99", "p99.9", "max")


class Progress:
    """Shows progress as one line. A richer display would delay the thread that sends requests."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._in_place = stream, stream.isatty()
        self._shown_at = 0.0

    def __call__(self, load: Load, recorder: Recorder) -> None:
        now, duration = monotonic(), recorder.end - recorder.start
        if now - self._shown_at < (0.25 if self._in_place else max(1, duration / 20)):
            return
        self._shown_at, elapsed = now, min(now, recorder.end) - recorder.start
        state = "warming up"
        if elapsed >= 0:
            clock = f"{elapsed:.1f} of {figure(duration)} s" if now < recorder.end else "finishing"
            state = f"{clock}, {recorder.answered:,} answered, {recorder.errors.total():,} errors"
        self._write(f"\r\x1b[K{load}: {state}" if self._in_place else f"{load}: {state}\n")

    def clear(self) -> None:
        self._write("\r\x1b[K" if self._in_place else "")

    def _write(self, text: str) -> None:
        print(text, end="", file=self._stream, flush=True)


def table(steps: list[Step]) -> list[list[str]]:
    header = ["Load", "Requests", "Errors", "Answers/s", f"{_SHOWN[0]}, ms", *_SHOWN[1:]]
    return [header] + [
        [
            str(step.load),
            f"{step.requests:,}",
            f"{step.requests - step.answered:,}",
            figure(step.throughput),
            *(figure(step.latency_ms[name]) if step.latency_ms else "-" for name in _SHOWN),
        ]
        for step in steps
    ]


def findings(results: Results) -> list[tuple[str, str]]:
    """Returns the notes under the table, each with its kind: result, error, warning or failed."""
    found = []
    if results.interrupted:
        found.append(("warning", "The test was interrupted: this is what it had measured."))
    if (sla := results.sla) and sla.rate:
        held = f"The highest rate that held a p99 of {sla.p99_ms:g} ms: {Load(rate=sla.rate)}."
        found.append(("result", held))
    for step in results.steps:
        at = f"At {step.load}: " if len(results.steps) > 1 else ""
        for kind, count in step.errors.items():
            found.append(("error", f"{at}{count:,} x {kind}: {step.error_messages[kind]}"))
        found += [("warning", at + warning) for warning in step.warnings]
    found += [("warning", warning) for warning in results.warnings]
    return found + [("failed", failure) for failure in results.failures]


def summary(results: Results) -> str:
    rows = table(results.steps)
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [f"{results.model} at {results.url}, on {ROUTE_NAMES[results.route]}", ""]
    lines += ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
    lines.append("")
    if stages := results.headline.server_stages_ms:
        spent = ", ".join(f"{stage} {figure(mean)}" for stage, mean in stages.items())
        lines.append(f"In the server at {results.headline.load}, mean ms: {spent}")
    lines += [text if kind == "result" else f"{kind}: {text}" for kind, text in findings(results)]
    return "\n".join(lines).rstrip()
