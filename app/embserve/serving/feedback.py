"""Takes what users did with a reply, for the prediction log and for live quality.

A row's label is the highest that it has been given. So a second click adds to the first, and
feedback can be sent any number of times, in any order, to any replica.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from embserve import _native
from embserve.errors import ErrorKind, RequestError
from embserve.experiments.log.event import Event
from embserve.serving.scoreboard import Scoreboard

if TYPE_CHECKING:
    from embserve.experiments.log.journal import Journal

_SECONDS_FOR_THE_DISK = 2


@dataclass(frozen=True)
class Feedback:
    request_id: str
    events: Sequence[Event]
    rows: int | None = None  # Set if the caller claims to have labelled each row of the reply.
    # These are set if the route has named them.
    model: str | None = None
    version: str | None = None


class FeedbackDesk:
    """Use it only on the event loop."""

    def __init__(
        self, stores: _native.Stores, scoreboard: Scoreboard, journal: "Journal | None"
    ) -> None:
        self.refused = 0  # The feedback that was valid, but couldn't be kept.
        self._stores, self._scoreboard, self._journal = stores, scoreboard, journal

    async def take(self, feedback: Feedback) -> bool:
        """Returns once the feedback is kept, or raises. Returns False for a known repeat."""
        prediction = self._find(feedback)
        if prediction:
            events = _placed(feedback, prediction)
            if _merged(prediction, events) is None:
                return False
            await self._store(feedback.request_id, events)
            # Other feedback may have been counted meanwhile, or the prediction may have expired.
            if prediction := self._find(feedback):
                self._count(feedback.request_id, prediction, events)
        else:
            await self._store(feedback.request_id, feedback.events)
        return True

    def _find(self, feedback: Feedback) -> _native.Prediction | None:
        """Returns None if only the log can take the feedback."""
        try:
            return self._stores.prediction(feedback.request_id)
        except RequestError:
            if self._journal and self._stores.may_have_been_shown(feedback.request_id):
                return None
            raise

    async def _store(self, request_id: str, events: Sequence[Event]) -> None:
        if not (self._journal and events):
            return
        try:
            async with asyncio.timeout(_SECONDS_FOR_THE_DISK):
                await asyncio.wrap_future(self._journal.keep(request_id.lower(), events))
        except TimeoutError:
            raise self._refusal("the prediction log's disk is too slow") from None
        except Exception:
            raise self._refusal("the prediction log can't be written") from None

    def _count(
        self, request_id: str, prediction: _native.Prediction, events: Sequence[Event]
    ) -> None:
        if not (labels := _merged(prediction, events)):
            return
        if not self._scoreboard.count(prediction, labels):
            raise self._refusal("too many labels wait to be counted")
        self._stores.set_labels(request_id, labels)

    def _refusal(self, why: str) -> RequestError:
        self.refused += 1
        return RequestError(f"{why}: send this feedback again shortly", ErrorKind.OVERLOADED)


def _placed(feedback: Feedback, prediction: _native.Prediction) -> list[Event]:
    """Checks the feedback against its reply, and returns its events with their positions."""
    name, version, rows = feedback.model, feedback.version, prediction.rows
    if name not in (None, prediction.model) or version not in (None, prediction.version):
        answered = f"model {prediction.model!r}, version {prediction.version}"
        message = f"that request was answered by {answered}, not by {name!r}"
        raise RequestError(message + f", version {version}" * bool(version), ErrorKind.NOT_FOUND)
    if feedback.rows not in (None, rows):
        raise RequestError(
            f"that reply had {rows} rows, but the feedback has {feedback.rows} labels"
        )
    positions: dict[int, list[int]] = {}
    if any(event.item is not None for event in feedback.events):
        for position, digest in enumerate(prediction.items):
            positions.setdefault(digest, []).append(position)
    placed = []
    # Only a row's highest event matters. Keeping the rest could multiply them by an item's rows.
    rising = sorted(feedback.events, key=lambda event: (event.label, event.weight))
    for event in {(event.position, event.item): event for event in rising}.values():
        if event.item is None:
            if (event.position or 0) >= rows:
                raise RequestError(
                    f"that reply had positions 0 to {rows - 1}, not {event.position}"
                )
            placed.append(event)
        elif found := positions.get(_native.Prediction.digest(event.item)):
            item = (
                event.item if len(found) == 1 else None
            )  # A long key is not repeated for each row.
            placed += (event._replace(position=position, item=item) for position in found)
        elif positions.keys() - {0}:
            raise RequestError(f"that reply had no item {event.item[:100]!r}")
        else:
            raise RequestError("that reply's rows are no items of a catalog: send their positions")
    return sorted(placed, key=lambda event: event.position or 0)


def _merged(prediction: _native.Prediction, events: Sequence[Event]) -> _native.Labels | None:
    """Returns the reply's labels with these events added, or None if that changes nothing."""
    before, named = prediction.labels, dict[int, tuple[float, float]]()
    # The stored labels are fp32, so a repeat has to be compared as fp32 too.
    given = np.array([(event.label, event.weight) for event in events], np.float32).tolist()
    for event, pair in zip(events, map(tuple, given), strict=True):
        assert event.position is not None
        named[event.position] = max(pair, named.get(event.position, pair))
    if before:
        old = list(zip(before.values, before.weights, strict=True))
        new = [max(pair, named.get(position, pair)) for position, pair in enumerate(old)]
        if new == old:
            return None
    else:
        new = [named.get(position, (0.0, 1.0)) for position in range(prediction.rows)]
    values, weights = zip(*new, strict=True)
    return _native.Labels(values, weights, before.counted_at_ns if before else time.monotonic_ns())
