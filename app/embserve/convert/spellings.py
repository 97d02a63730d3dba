"""Undoes what files and spreadsheets do to the look of a vocabulary's entries."""

import re
import unicodedata
from decimal import Decimal

# An entry that stands for padding or for unknown values, and not for an item.
SPECIAL = re.compile(
    r"\W.*\W|_.*_|pad(ding)?|unk(nown)?|oov|other|none|null|nan|mask|default|", re.I
)
# A whole number with dots between its thousands, or one that a spreadsheet has rounded.
DOUBTFUL = re.compile(r"-?[1-9]\d{0,2}(\.\d{3})+|-?\d(\.\d{1,9})?[eE]\+(1[1-9]|[2-9]\d)")

_GROUPED = r"[1-9]\d{0,2}(?:[, '\u00a0\u202f\u2019]\d{3}){1,6}"
_WHOLE = re.compile(rf"(0|-?(?:[1-9]\d{{0,19}}|{_GROUPED}))(?:\.0*|,00?)?", re.ASCII)
_EXPONENT = re.compile(r"-?\d(\.\d+)?[eE]\+\d\d?", re.ASCII)


def whole_number(text: str) -> int | None:
    """Reads `1001`, `1001.0`, `1,001` and `1.001e+03`. `0123` is a code, and no number."""
    if found := _WHOLE.fullmatch(text := text.strip()):
        return int(re.sub(r"[^-\d]", "", found[1]))
    return int(Decimal(text)) if _EXPONENT.fullmatch(text) and _is_whole(Decimal(text)) else None


def with_spellings(ids: dict[str, int]) -> dict[str, int]:
    """Accents may be composed or not, spaces around an entry can't be seen, and 17.0 is 17."""
    for value, row in [
        item for item in ids.items() if not (item[0].isascii() and item[0].isalnum())
    ]:
        for form in "NFC", "NFD":
            ids.setdefault(unicodedata.normalize(form, value.strip()), row)
        if (number := whole_number(value)) is not None:
            ids.setdefault(str(number), row)
    return ids


def _is_whole(number: Decimal) -> bool:
    return number == int(number)
