"""Time-limited suppression of alarms by event kind and circuit. The events are still stored and shown."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta, tzinfo

from pqd_agent.event_text import format_circuit
from pqd_agent.monitor.events import Event
from pqd_agent.storage.site_store import SiteStore
from pqd_shared.errors import InputError
from pqd_shared.formatting import format_iso_time, format_timestamp

MAX_DURATION = timedelta(days=31)  # Bounds how long a forgotten silence can hide faults.


@dataclass(frozen=True)
class Silence:
    kind: str
    circuit: int | None  # None matches every circuit.
    until: float  # Unix time.
    after_event: int  # Events up to this id are still published, so that raised alarms also clear.

    def matches_event(self, event: Event) -> bool:
        return event.kind == self.kind and self.circuit in (None, event.circuit)

    def to_json(self, zone: tzinfo) -> dict[str, object]:
        return {"kind": self.kind, "circuit": self.circuit, "until": format_iso_time(self.until, zone)}

    def describe(self, zone: tzinfo, circuit_names: Mapping[int, str]) -> str:
        scope = "" if self.circuit is None else f" on {format_circuit(self.circuit, circuit_names)}"
        return f"Alarms for {self.kind}{scope} are silenced until {format_timestamp(self.until, zone=zone)}."


def is_silenced(site_store: SiteStore, event: Event) -> bool:
    silences = list_silences(site_store)
    return any(silence.matches_event(event) and event.id > silence.after_event for silence in silences)


def list_silences(store: SiteStore) -> list[Silence]:
    """Return the silences that have not expired."""
    return [
        Silence(row["kind"], row["circuit"], row["until"], row["after_event"])
        for row in store.get("silences", [])
        if row["until"] > time.time()
    ]


def add_silence(
    store: SiteStore, kind: str, circuit: int | None, duration: timedelta, after_event: int
) -> Silence:
    if not timedelta(0) < duration <= MAX_DURATION:
        raise InputError(f"A silence lasts for up to {MAX_DURATION.days} days. Give one such as 2h or 7d.")
    silence = Silence(kind, circuit, time.time() + duration.total_seconds(), after_event)
    with store.transaction():
        others = [other for other in list_silences(store) if (other.kind, other.circuit) != (kind, circuit)]
        _save_silences(store, [*others, silence])
    return silence


def end_silence(store: SiteStore, kind: str, *circuits: int | None) -> list[Silence]:
    """End the silences of `kind` on `circuits`, or all of that kind, and return those of it that remain.

    The circuit None is the silence that covers every circuit.
    """
    with store.transaction():
        remaining = [
            other
            for other in list_silences(store)
            if other.kind != kind or (circuits and other.circuit not in circuits)
        ]
        _save_silences(store, remaining)
    return [other for other in remaining if other.kind == kind]


def _save_silences(store: SiteStore, silences: Iterable[Silence]) -> None:
    rows = [
        {"kind": item.kind, "circuit": item.circuit, "until": item.until, "after_event": item.after_event}
        for item in silences
    ]
    store.put(silences=rows)
