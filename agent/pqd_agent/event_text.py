"""Text for an event and its source, shared by the terminal, the pages, the reports and COMTRADE headers."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import TYPE_CHECKING

from pqd_agent.monitor.events import Event
from pqd_shared.events import describe_magnitude, format_event_duration
from pqd_shared.formatting import add_seconds, format_timestamp

if TYPE_CHECKING:  # It loads NumPy, which `events` must not wait for.
    from pqd_agent.monitor.captures import Capture


def attach_circuit(event: Event, *captures: Capture) -> Event:
    """Return stored `event` with the nominal values and channel names of its `captures`, if it has any."""
    if not captures:
        return event
    capture = captures[0]
    names = dict(zip(capture.phases, capture.channels, strict=True))
    channels = tuple(names.get(phase, phase) for phase in event.phases)
    return replace(event, nominal_v=capture.nominal_v, nominal_hz=capture.frequency_hz, channels=channels)


def format_start_time(event: Event, offset_s: float = 0, precision: str = "milliseconds") -> str:
    if event.time is None:
        return f"{event.start_s + offset_s:.3f} s"
    return format_timestamp(add_seconds(event.time, offset_s), precision)


def format_duration(event: Event) -> str:
    return format_event_duration(event.duration_s, event.open, event.end_unknown)


def get_magnitude(event: Event) -> tuple[str, str] | None:
    """Return the name and the formatted value of the quantity that `event.magnitude_pu` measures."""
    if event.magnitude_pu is None:
        return None
    return describe_magnitude(event.kind, event.magnitude_pu, event.nominal_v, event.nominal_hz)


def format_magnitude(event: Event) -> str:
    return " ".join(get_magnitude(event) or ())


def is_named_channel(phase: str, channel: str) -> bool:
    """Whether `channel` is a name from the source, not a phase letter or a column number."""
    return channel != phase and not channel.isdecimal()


def format_channel(phase: str, channel: str) -> str:
    """Return the channel's name, with the letter by which filters and cycle names refer to it."""
    return f"{channel} ({phase})" if is_named_channel(phase, channel) else f"Phase {phase}"


def format_phases(event: Event) -> str:
    """Return the names of the affected channels, or else their phase letters."""
    is_named = any(map(is_named_channel, event.phases, event.channels, strict=False))
    return ", ".join(event.channels) if is_named else "".join(event.phases)


def format_location(event: Event) -> str:
    circuit = f" of {get_circuit_name(event)}" if event.circuit or event.circuit_name else ""
    return format_phases(event) + circuit


def get_circuit_name(event: Event) -> str:
    return event.circuit_name or f"circuit {event.circuit}"


def format_circuit(circuit: int, names: Mapping[int, str]) -> str:
    """Return the name of `circuit` with its number, which options and filters take."""
    return f"{names[circuit]} (circuit {circuit})" if names.get(circuit) else f"circuit {circuit}"


def format_source(event: Event) -> str:
    """Return the source of `event` without its directories, for a table."""
    return PurePath(event.source).name if event.source else ""


def format_source_state(state: str) -> str:
    """Return the display text of `state`, a `MonitorState`."""
    return {"listening": "recording", "silent": "no data"}.get(state, state)


def list_warnings(events: Iterable[Event]) -> list[str]:
    """Return each distinct warning of `events` once, after the ids of the events that have it."""
    event_ids: dict[str, list[str]] = {}
    for event in events:
        for warning in event.warnings:
            event_ids.setdefault(warning, []).append(f"#{event.id}")
    return [f"Warning for {', '.join(ids)}: {warning}" for warning, ids in event_ids.items()]


def format_summary(event: Event) -> str:
    details = " for ".join(filter(None, (format_magnitude(event), format_duration(event))))
    return f"{event.kind} on {format_location(event)}, {details}"
