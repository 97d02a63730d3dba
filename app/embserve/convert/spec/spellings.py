"""Recognizes vocabulary entries that a spreadsheet or an editor has reformatted."""

import re
import unicodedata
from decimal import Decimal

# Matches an entry that stands for padding or for unknown values, and not for an item.
SPECIAL = re.compile(
    r"\W.*\W|_.*_|pad(ding)?|unk(nown)?|oov|other|none|null|nan|mask|default|", re.I
)
_MARK = "[,.' \u00a0\u202f\u2019]"  # Thousands separators.
_WHOLE = re.compile(
    rf"(-?\d{{1,20}}|-?\d{{1,3}}(?:{_MARK}\d\d\d?){{0,6}}{_MARK}\d\d\d)(?:\.0*|,00?)?"
)
_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE]\+\d\d?")


def whole_number(text: str) -> int | None:
    """Parses `1001`, `01001`, `1001.0`, `1,001`, `1.001` or `1.001e+03`. Otherwise returns None."""
    if text.isdecimal() and len(text) <= 20:
        return int(text)
    if found := _WHOLE.fullmatch(text := text.strip()):
        return int(re.sub(r"[^-\d]", "", found[1]))
    number = Decimal(text) if _EXPONENT.fullmatch(text) else None
    return int(number) if number is not None and number == int(number) else None


def is_doubtful(text: str) -> bool:
    """Whether a number may have lost digits (`1.2E+11`), or may be either 1 or 1000 (`1.000`)."""
    if not _EXPONENT.fullmatch(text := text.strip()):
        return bool(re.fullmatch(r"[1-9]\d{0,2}\.000", text))
    number = abs(Decimal(text))
    is_cut = int(number.as_tuple().exponent) > 0 and ("." in text or number >= 10**11)
    return is_cut or number >= 2**53


def with_spellings(ids: dict[str, int]) -> dict[str, int]:
    """Adds aliases to `ids`: composed and decomposed accents, no outer spaces, 1001 for 1,001."""
    for value in [value for value in ids if not (value.isascii() and value.isalnum())]:
        for form in "NFC", "NFD":
            ids.setdefault(unicodedata.normalize(form, value.strip()), ids[value])
        if (number := whole_number(value)) is not None and not re.match(r"\s*0\d", value):
            ids.setdefault(str(number), ids[value])
    return ids
