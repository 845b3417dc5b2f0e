"""Assigns ids to the detectors' events, and makes an immutable `Event` of each change of state."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from pqd_agent import standards
from pqd_agent.monitor.events import Event
from pqd_agent.signals import CircuitInfo
from pqd_shared.events import EventKind


@dataclass(eq=False)
class PendingEvent:
    """An event that its detector is still updating."""

    kind: EventKind
    start_s: float
    end_s: float  # The last time at which it is known to be present.
    label: str | None = None
    magnitude_pu: float | None = None
    phases: set[int] = field(default_factory=set)
    peak_pu: float | None = None  # This and `overshoot_s` are as in `Event`.
    overshoot_s: float = 0.0
    id: int | None = None  # Assigned when it is opened.
    origin_s: float | None = None  # Fixed when it is opened, so that no clock correction changes its time.


class EventTracker:
    def __init__(self, circuit: CircuitInfo, frequency_hz: float, ids: Iterator[int]) -> None:
        self._circuit, self._frequency_hz, self._ids = circuit, frequency_hz, ids
        self._open_events: list[PendingEvent] = []
        self.updates: list[Event] = []

    def open_event(self, event: PendingEvent) -> None:
        """Queue an update of `event` as open: for the first time, or because its kind has changed."""
        if event.id is None:
            event.id, event.origin_s = next(self._ids), self._circuit.origin_s
            self._open_events.append(event)
        self.updates.append(self._build_update(event, is_open=True))

    def close_event(self, event: PendingEvent, withdrawn: bool = False) -> None:
        """Queue the final update of `event`, unless it was never opened."""
        if event.id is not None:
            self._open_events.remove(event)
            self.updates.append(self._build_update(event, is_open=False, withdrawn=withdrawn))

    def truncate_open_events(self) -> None:
        """Queue a final update with `end_unknown` for each open event, at the end of the input."""
        self.updates += [replace(event, end_unknown=True) for event in self.get_open_events()]
        self._open_events.clear()

    def pop_updates(self) -> list[Event]:
        """Remove and return the queued updates, oldest first."""
        updates, self.updates = self.updates, []
        return updates

    def get_open_events(self) -> list[Event]:
        """Safe to call from another thread."""
        return [self._build_update(event, is_open=True) for event in tuple(self._open_events)]

    def _build_update(self, event: PendingEvent, is_open: bool, withdrawn: bool = False) -> Event:
        assert event.id is not None
        # Rounding also removes the last bits, which depend on the sizes of the sample blocks.
        start_s, duration_s = round(event.start_s, 6), round(event.end_s - event.start_s, 6)
        peak_pu, magnitude_pu = event.peak_pu, event.magnitude_pu
        point = (peak_pu, event.overshoot_s) if peak_pu else (magnitude_pu or 0.0, duration_s)
        indices = sorted(event.phases, key=self._circuit.phases.__getitem__)
        return Event(
            id=event.id,
            kind=event.kind,
            circuit=self._circuit.circuit,
            phases=tuple(self._circuit.phases[index] for index in indices),
            start_s=start_s,
            duration_s=duration_s,
            time=self._circuit.to_clock_time(start_s, event.origin_s),
            open=is_open,
            magnitude_pu=magnitude_pu and round(magnitude_pu, 4),
            label=event.label,
            category=standards.classify_ieee_1159(event.kind, event.label, duration_s, self._frequency_hz),
            itic=standards.evaluate_itic(event.kind, *point, is_open),
            semi_f47=standards.evaluate_semi_f47(event.kind, *point, is_open, len(event.phases)),
            peak_pu=peak_pu and round(peak_pu, 4),
            overshoot_s=peak_pu and round(event.overshoot_s, 9),
            circuit_name=self._circuit.name or None,
            withdrawn=withdrawn,
            nominal_v=self._circuit.nominal_v,
            nominal_hz=self._frequency_hz,
            channels=tuple(self._circuit.channels[index] for index in indices),
        )
