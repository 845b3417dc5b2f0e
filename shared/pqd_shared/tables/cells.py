"""Parsing of one table cell, in the number and time formats of instruments and spreadsheets."""

import math
import re
import unicodedata
from collections.abc import Iterable

_MISSING = frozenset({"", "na", "n/a", "#n/a", "null", "none", "-"})
_OVER_RANGE = re.compile(r"([-+]?)(∞|over( ?(range|load|flow))?|ovld?|ol|\+{3,})", re.IGNORECASE)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,' ’])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d*)?")
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # A thousands separator, or three decimals.
_BASE_UNIT = re.compile(r"(?<=\d) ?(V|s|pu)$")  # Not mV or ms, which would change the value.
_CLOCK = re.compile(
    r"(?:\S.{4,20}?[ T_])??(\d{1,2}):(\d\d):(\d\d(?:[.,]\d+)?) ?([AP]M)? ?(?:Z|UTC|[-+]\d\d:?\d\d)?", re.I
)


def parse_number(cell: str, decimal_comma: bool = False) -> float | None:
    """Return the value of `cell`, or None for text. An over-range marker is infinite.

    `decimal_comma` only disambiguates cells such as 1,234 and 1.234.
    """
    cell = _normalize_cell(cell)
    if _AMBIGUOUS.fullmatch(cell):
        cell = cell.replace("." if decimal_comma else ",", "")
    elif grouped := _GROUPED.fullmatch(cell):
        cell = cell.replace(grouped[1], "")
    try:
        return None if "_" in cell else float(cell.replace(",", "."))
    except ValueError:
        return float(f"{marker[1]}inf") if (marker := _OVER_RANGE.fullmatch(cell)) else None


def parse_time_of_day(cell: str) -> float | None:
    """Return the seconds since midnight of `cell`, a time of day with an optional date."""
    if not (clock := _CLOCK.fullmatch(cell.strip())):
        return None
    hour = int(clock[1]) if not clock[4] else int(clock[1]) % 12 + 12 * (clock[4].upper() == "PM")
    return hour * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", "."))


def parse_cell(cell: str, decimal_comma: bool) -> float | None:
    """Return the number or time of day in `cell`: NaN for a missing value, None for other text."""
    if (number := parse_number(cell, decimal_comma)) is not None:
        return number
    return math.nan if cell.strip().lower() in _MISSING else parse_time_of_day(cell)


def detect_decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark of the first unambiguous number in `cells`, if any."""
    for cell in map(_normalize_cell, cells):
        if _AMBIGUOUS.fullmatch(cell) or parse_number(cell) is None:
            continue
        if (grouped := _GROUPED.fullmatch(cell)) and grouped[1] in ".,":
            return "," if grouped[1] == "." else "."
        if "," in cell or "." in cell:
            return "," if "," in cell else "."
    return None


def _normalize_cell(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").replace("–", "-")
    cell = cell.strip()
    cell = _BASE_UNIT.sub("", cell) if cell.endswith(("V", "s", "pu")) else cell
    if cell.startswith("(") and cell.endswith(")"):  # Accounting notation for a negative number.
        return "-" + cell[1:-1]
    return "-" + cell[:-1] if cell.endswith("-") and len(cell) > 1 else cell
