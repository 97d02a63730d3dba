"""Keeps each version's live quality for as long as feedback on its replies can still arrive."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass

from embserve import _native
from embserve.runtime.engine import Engine
from embserve.telemetry.quality import QualityMetrics

# How long a retired version's metrics stay readable after the last feedback could have arrived.
_SECONDS_ON_SHOW = 600


@dataclass
class Scored:
    """The quality of one load of one version. It doesn't keep the model in memory."""

    name: str
    version: str
    identity: tuple[str, float]
    quality: QualityMetrics
    expires: float = math.inf  # Set when the version is retired.
    has_feedback: bool = False


class Scoreboard:
    """Change it only on the event loop. Any thread may read: `_by_serial` is copied on write."""

    def __init__(self, feedback_seconds: float) -> None:
        self._seconds = feedback_seconds + _SECONDS_ON_SHOW
        self._by_serial: Mapping[int, Scored] = {}

    def enter(self, engine: Engine, quality: QualityMetrics) -> QualityMetrics:
        """Registers an engine before its first request, and returns the metrics to use for it.

        A version that has been served before keeps its earlier metrics, in place of `quality`.
        """
        identity = engine.manifest.id, engine.manifest.imported_at
        if (earlier := self.find(engine.name, engine.version)) and earlier.identity == identity:
            quality = earlier.quality
        own = Scored(engine.name, engine.version, identity, quality)
        self._by_serial = self._current() | {engine.stats.serial: own}
        return quality

    def retire(self, engine: Engine) -> None:
        """Call it once the engine has answered its last request."""
        seconds = self._seconds if engine.stats.totals().rows_answered else 0
        self._by_serial[engine.stats.serial].expires = time.monotonic() + seconds

    def find(self, name: str, version: str) -> Scored | None:
        """Returns the latest load of that model and version number, or None."""
        loads = reversed(self._current().values())
        return next((each for each in loads if (each.name, each.version) == (name, version)), None)

    def knows(self, name: str) -> bool:
        return any(each.name == name for each in self._by_serial.values())

    def with_feedback(self) -> list[Scored]:
        """Returns, for each version, the latest of its loads that have received feedback."""
        loads = [each for each in self._current().values() if each.has_feedback]
        return list({(each.name, each.version): each for each in loads}.values())

    def count(self, prediction: _native.Prediction, labels: _native.Labels) -> bool:
        """Counts a reply's labels for the version that answered, in place of any earlier ones.

        Returns False if too many labels wait to be counted.
        """
        scored, before = self._by_serial[prediction.serial], prediction.labels
        scores = prediction.scores or [0.0] * prediction.rows
        if before:
            old, new = (before.values, before.weights), (labels.values, labels.weights)
            is_queued = scored.quality.revise(scores, old, new, before.counted_at_ns / 1e9)
        else:
            is_queued = scored.quality.update(scores, labels.values, labels.weights)
        scored.has_feedback |= is_queued
        return is_queued

    def _current(self) -> dict[int, Scored]:
        now = time.monotonic()
        return {serial: each for serial, each in self._by_serial.items() if each.expires > now}
