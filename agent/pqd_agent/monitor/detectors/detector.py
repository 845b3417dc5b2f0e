"""The interface of a detector, and the context that the detectors of one circuit share."""

from typing import Protocol

from pqd_agent.monitor.detectors.storms import StormFilter
from pqd_agent.monitor.dsp.cycles import Cycle
from pqd_agent.monitor.event_tracker import PendingEvent
from pqd_agent.monitor.history import CycleHistory
from pqd_agent.monitor.thresholds import Thresholds
from pqd_shared.events import EventKind


class DetectorContext:
    def __init__(
        self, nominal_hz: float, thresholds: Thresholds, history: CycleHistory, storm_filter: StormFilter
    ) -> None:
        self.nominal_hz, self.thresholds = nominal_hz, thresholds
        self.history, self.storm_filter = history, storm_filter
        self.labels: list[int] = []  # The classifier's, for the current cycle, by phase.
        self.open_events: list[PendingEvent] = []  # Of every detector, including those merged into a storm.
        self.masked_cycle_count = 0  # While above 0, distortion is the effect of a known cause, not an event.

    def mask_cycles(self) -> None:
        """Mask the current cycle and the next, in which the voltage recovers from a sag or swell."""
        self.masked_cycle_count = 2

    def open_event(self, event: PendingEvent) -> None:
        """Report `event` as open. Call again if its kind changes."""
        if event not in self.open_events:
            self.open_events.append(event)
        self.storm_filter.open_event(event)

    def close_event(self, event: PendingEvent) -> None:
        """Report that `event` has ended. One that was never opened is ignored."""
        if event in self.open_events:
            self.open_events.remove(event)
            self.storm_filter.close_event(event)

    def get_open_events(self, *kinds: EventKind) -> set[PendingEvent]:
        return {event for event in self.open_events if event.kind in kinds}

    def get_open_magnitude(self, kind: EventKind) -> float:
        """Return `magnitude_pu` of the open event of `kind`, or 0 if there is none."""
        return max([event.magnitude_pu or 0.0 for event in self.get_open_events(kind)], default=0.0)


class Detector(Protocol):
    """Constructed from a `DetectorContext`, through which it opens and closes events."""

    def process_cycle(self, cycle: Cycle) -> None:
        """Update the events with `cycle`, which is the last in the context's history."""

    def on_discontinuity(self, last_cycle: Cycle) -> None:
        """Handle a loss of samples after `last_cycle` that is short enough for open events to continue."""
        return

    def flush_events(self, last_cycle: Cycle) -> None:
        """Handle the end of the input. Events that remain open are reported with `end_unknown`."""
        return
