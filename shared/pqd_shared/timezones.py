"""Time zones by name, with their daylight saving rules."""

import os
import re
from datetime import UTC, datetime, tzinfo
from pathlib import Path
from zoneinfo import ZoneInfo, available_timezones


def parse_timezone(name: str) -> tzinfo:
    """Return the zone for an IANA `name`, in any case, or for an offset such as +02:00."""
    if offset := re.fullmatch(r"(?:UTC)?([-+])([01]?\d):?([0-5]\d)?", name, re.IGNORECASE):
        return datetime.strptime(f"{offset[1]}{offset[2]:0>2}{offset[3] or '00'}", "%z").tzinfo or UTC
    try:
        return ZoneInfo(name)
    except KeyError, ValueError, OSError:
        for known_name in available_timezones():
            if known_name.casefold() == name.casefold():
                return ZoneInfo(known_name)
    raise ValueError("give a zone such as Europe/Paris or UTC, or an offset such as +02:00")


def get_local_timezone() -> tzinfo:
    """Return this machine's zone, from $TZ or /etc/localtime, or its current offset if neither names one."""
    name = os.environ.get("TZ", "/etc/localtime").removeprefix(":")
    try:
        if not name.startswith("/"):
            return ZoneInfo(name)
        with Path(name).open("rb") as file:
            return ZoneInfo.from_file(file)
    except KeyError, ValueError, OSError:
        return datetime.now().astimezone().tzinfo or UTC
