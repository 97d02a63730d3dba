"""Formats a load test's progress and results as text."""

from time import monotonic
from typing import TextIO

from embserve.loadgen import wording
from embserve.loadgen.recorder import Recorder
from embserve.loadgen.results import Load, Results, figure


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


def summary(results: Results) -> str:
    lines = [wording.headline(results), *_notes(wording.conclusions(results)), ""]
    lines += [*(f"{name}: {text}" for name, text in wording.facts(results).items()), ""]
    rows = wording.table(results.steps)
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines += ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
    lines += ["", results.sustained_rule]
    step = results.featured
    if step.server_stages_ms:
        spent = ", ".join(f"{name} {figure(ms)}" for name, ms in step.server_stages_ms.items())
        lines.append(f"In the server at {step.load}, mean ms: {spent}")
    if step.server_busy:
        lines.append(f"Busy at {step.load}: {wording.busy_parts(step)}")
    lines += _notes(wording.findings(results))
    return "\n".join(line.rstrip() for line in lines)


def _notes(notes: list[tuple[str, str]]) -> list[str]:
    return [text if kind == "result" else f"{kind}: {text}" for kind, text in notes]
