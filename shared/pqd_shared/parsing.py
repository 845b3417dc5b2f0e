"""Parsing of durations, times and choices from flags, query parameters and request bodies.

In each function, `option` is the name of the flag or parameter, for the error message.
"""

import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta, tzinfo

from pqd_shared.errors import InputError

_DURATION = re.compile(r"(\d{1,9}(?:\.\d+)?) ?(s|m|min|h|d|w)")
_SPACE_BEFORE_OFFSET = re.compile(r"(T[\d:.]+) (?=\d\d:?\d\d$)")  # URL decoding turns "+01:00" into " 01:00".
_YEARS = range(1900, 3000)  # Date arithmetic and zone conversion overflow near the years 1 and 9999.
_UNIT_S = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}


def parse_duration(text: str, option: str) -> timedelta:
    if not (match := _DURATION.fullmatch(text.strip().lower())) or float(match[1]) > 1e8:
        raise InputError(f"{option} {text!r} is not a length of time. Write it as 30m, 12h or 7d.")
    return timedelta(seconds=float(match[1]) * _UNIT_S[match[2]])


def parse_time(text: str, option: str, zone: tzinfo | None = None) -> datetime:
    """Parse an ISO 8601 time, or a duration before now. A naive time is in `zone` (default: local)."""
    try:
        if _DURATION.fullmatch(age := text.strip().lower().removesuffix(" ago")):
            timestamp = datetime.now(UTC) - parse_duration(age, option)
        else:
            timestamp = datetime.fromisoformat(_SPACE_BEFORE_OFFSET.sub(r"\1+", text.strip()))
    except ValueError, OverflowError:
        raise InputError(
            f"{option} {text!r} is not a time. Write it as 2027-01-31, 2027-01-31T22:00+01:00, 12h or 7d."
        ) from None
    if timestamp.year not in _YEARS:
        raise InputError(f"{option} {text!r} is in the year {timestamp.year}. Give a year from 1900 to 2999.")
    return (timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=zone)).astimezone(zone)


def parse_choice[T: str](choices: Iterable[T], text: str, option: str) -> T:
    """Return the member of `choices` (strings or a StrEnum) that equals `text`, ignoring case."""
    for choice in choices:
        if choice.lower() == text.strip().lower().replace(" ", "_"):
            return choice
    raise InputError(f"{option} {text!r} is not known. Use one of: {', '.join(choices)}.")
