"""One event of feedback. Unlike the rest of the log, this module needs no extra."""

from typing import NamedTuple


class Event(NamedTuple):
    """It names a row of a reply by its position, by its item's key, or by both."""

    position: int | None
    item: str | None
    label: float
    weight: float
