"""Parsing of an `EventFilter` from flags or query parameters."""

import math
from collections.abc import Callable, Mapping
from datetime import tzinfo
from functools import partial

from pqd_agent.standards import PHASES
from pqd_agent.storage.events import EventFilter
from pqd_shared.errors import InputError
from pqd_shared.events import CurveResult, EventKind
from pqd_shared.model.classes import CLASSES
from pqd_shared.parsing import parse_choice, parse_time


def parse_event_filter(values: Mapping[str, object], zone: tzinfo | None, prefix: str = "") -> EventFilter:
    """Parse `values`, ignoring None and "". Error messages put `prefix` before a parameter's name."""

    def parse_value[Value](name: str, parse: Callable[[str, str], Value]) -> Value | None:
        return None if values.get(name) in (None, "") else parse(str(values[name]), prefix + name)

    return EventFilter(
        kinds=parse_value("kind", _parse_kinds) or (),
        phase=parse_value("phase", partial(parse_choice, PHASES)),
        label=parse_value("label", partial(parse_choice, CLASSES)),
        circuit=parse_value("circuit", _parse_circuit),
        since=parse_value("since", partial(parse_time, zone=zone)),
        until=parse_value("until", partial(parse_time, zone=zone)),
        min_duration_s=parse_value("min-duration", _parse_number),
        itic=parse_value("itic", partial(parse_choice, CurveResult)),
        open_only=parse_value("open", partial(parse_choice, ("true", "false"))) == "true",
    )


def _parse_number(text: str, name: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < 1e12:
        raise InputError(f"{name} {text[:40]!r} is not a number from 0 up.")
    return number


def _parse_circuit(text: str, name: str) -> int:
    if not (number := _parse_number(text, name)).is_integer():
        raise InputError(f"{name} {text[:40]!r} is not a whole number.")
    return int(number)


def _parse_kinds(text: str, name: str) -> list[str]:
    return sorted({parse_choice(EventKind, kind, name) for kind in text.split(",")})
