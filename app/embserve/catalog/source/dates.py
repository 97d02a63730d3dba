"""Parses a column of text as timestamps. A time without a zone is taken as UTC."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embserve.catalog.source.table import Array, CellError, all_match

TIMESTAMP = pa.timestamp("us")

_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MONTH_NAMES = pa.array([*_MONTHS, *(name[:3] for name in _MONTHS)], pa.large_string())
_TIME = (
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d)(?:[.,](?P<fraction>\d{1,6})\d*)?)?"
    r"[ \x{202f}]?(?P<half>[AP]M)? ?(?:Z|UTC|GMT)?"
    r"(?:(?P<sign>[+-])(?P<zone_hour>[01]\d):?(?P<zone_minute>[0-5]\d)?)?)?"
)
_YEAR_FIRST = r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)"
_SPELLINGS = (
    _YEAR_FIRST,
    r"(?P<day>\d\d?)\.?[- ](?P<name>[a-z]{3,9})\.?,?[- ](?P<year>\d{4}|\d\d)",
    r"(?P<name>[a-z]{3,9})\.? (?P<day>\d\d?),? (?P<year>\d{4})",
    r"(?P<one>\d\d?)[-/.](?P<other>\d\d?)[-/.](?P<year>\d{4})",
    r"(?P<one>\d\d?)/(?P<other>\d\d?)/(?P<year>\d\d)",
)
_ADVICE = "write dates as YYYY-MM-DD"

Numbers = NDArray[np.int64]


def parse_dates(cells: Array) -> Array | None:
    """Returns None unless every cell is a date in one spelling."""
    for date in _SPELLINGS:
        if not all_match(cells, pattern := f"(?i:{date}{_TIME})"):
            continue
        # A cast reads ISO 8601 much faster, if all cells have a zone or none has.
        for kind in (TIMESTAMP, pa.timestamp("us", "UTC")) if date == _YEAR_FIRST else ():
            with suppress(pa.ArrowInvalid):
                cells[:100].cast(kind)
                return cells.cast(kind).cast(TIMESTAMP)
        distinct = cells.dictionary_encode()
        try:
            times = _parse(distinct.dictionary, pattern)
        except CellError as error:
            cell = distinct.dictionary[error.row]
            raise CellError(pc.index(cells, cell).as_py(), f"{cell.as_py()!r} {error}") from error
        return None if times is None else pa.array(times, TIMESTAMP).take(distinct.indices)
    return None


def _parse(cells: Array, pattern: str) -> Numbers | None:
    found = pc.extract_regex(cells, f"^{pattern}$")
    parts = {field.name: pc.ascii_lower(found.field(field.name)) for field in found.type}

    def number(name: str) -> Numbers:
        return np.asarray(pc.ascii_lpad(parts[name], 1, "0").cast(pa.int64()))

    year, hour, half = number("year"), number("hour"), parts["half"]
    if "one" in parts:
        readings = [(number("one"), number("other")), (number("other"), number("one"))]
    elif "name" in parts:
        index = np.asarray(pc.index_in(parts["name"], _MONTH_NAMES).fill_null(-1), np.int64)
        readings = [(np.where(index < 0, 0, index % 12 + 1), number("day"))]
    else:
        readings = [(number("month"), number("day"))]
    days = _choose([_days(year, month, day) for month, day in readings])
    if days is None or (hour > 23).any():
        return None
    if len(parts["year"][0].as_py()) == 2:
        raise CellError(0, f"has a year without its century: {_ADVICE}")
    hour = np.where(pc.equal(half, ""), hour, hour % 12 + np.where(pc.equal(half, "pm"), 12, 0))
    zone = number("zone_hour") * 60 + number("zone_minute")
    minutes = (days * 24 + hour) * 60 + number("minute")
    minutes += np.where(pc.equal(parts["sign"], "-"), zone, -zone)
    parts["fraction"] = pc.ascii_rpad(parts["fraction"], 6, "0")
    return (minutes * 60 + number("second")) * 1_000_000 + number("fraction")


def _days(year: Numbers, month: Numbers, day: Numbers) -> NDArray[np.datetime64]:
    """Returns the dates, with NaT for a date that doesn't exist."""
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    dates = months.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
    exists = (month >= 1) & (month <= 12) & (dates.astype("datetime64[M]") == months)
    return np.where(exists, dates, np.datetime64("NaT", "D"))


def _choose(readings: list[NDArray[np.datetime64]]) -> Numbers | None:
    """Returns the days since 1970 of the only reading in which every date exists."""
    missing = np.isnat(readings)
    if missing.all(axis=0).any():
        return None
    valid = [dates for dates, gaps in zip(readings, missing, strict=True) if not gaps.any()]
    if not valid:
        row = int(missing.argmax(axis=1).max())
        raise CellError(row, f"has its day and month in another order than a date above: {_ADVICE}")
    if (differs := valid[0] != valid[-1]).any():
        raise CellError(int(differs.argmax()), f"may have the day or the month first: {_ADVICE}")
    return valid[0].astype(np.int64)
