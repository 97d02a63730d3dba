"""What a comparison is asked to look at."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from embserve.errors import EmbserveError

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


@dataclass(frozen=True)
class Question:
    log: Path
    model: str
    since: datetime | None = None
    by: str | None = None  # The input that names the user, in place of the column `unit`.
    score: str | None = None  # The output to take as the score, in place of `probability`.


def parse_since(text: str, now: datetime) -> datetime:
    """Reads a date, an ISO time or an age. A time without a zone is in UTC, as the log is."""
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", text):
            return now - timedelta(**{_UNITS[age[2]]: float(age[1])})
        time = datetime.fromisoformat(text)
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise EmbserveError(
            f"--since {text!r} is not a time: give a date such as 2026-03-01, a time such as "
            "2026-03-01T14:30+01:00, or an age such as 90m, 12h or 7d"
        ) from None
