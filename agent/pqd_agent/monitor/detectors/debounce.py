"""Debouncing for long-duration events, so that an intermittent classification does not split them."""

from collections import deque
from collections.abc import Iterable
from statistics import median_low

from pqd_agent.monitor.detectors.detector import DetectorContext
from pqd_agent.monitor.dsp.cycles import Cycle
from pqd_agent.monitor.event_tracker import PendingEvent
from pqd_shared.events import EventKind

CONFIRMATION_CYCLES = 5  # A shorter disturbance is a transient.
RELEASE_RATIO = 0.875  # An open event continues down to this fraction of its threshold.
_UNCONFIRMED_RELEASE_CYCLES = 2.5


class DebouncedEvent:
    """A candidate from its first hit, open after `open_event`, closed after `delay_s` without a hit."""

    def __init__(self, kind: EventKind, label: str, context: DetectorContext, delay_s: float = 0.2) -> None:
        self._kind, self._label, self._context, self._release_delay_s = kind, label, context, delay_s
        self._magnitudes: deque[float] = deque(maxlen=CONFIRMATION_CYCLES)
        self.event: PendingEvent | None = None
        self.is_open = False
        self.vote_count = 0

    def record_hit(
        self, start_s: float, end_s: float, phases: Iterable[int], magnitude_pu: float | None
    ) -> PendingEvent:
        """Extend the event. Its magnitude is the peak of a moving median, which rejects onset cycles."""
        if self.event is None:
            self.event, self.vote_count = PendingEvent(self._kind, start_s, end_s, self._label), 0
            self._magnitudes.clear()
        self.event.end_s = max(self.event.end_s, end_s)
        self.event.phases.update(phases)
        if magnitude_pu is not None:
            self._magnitudes.append(magnitude_pu)
            previous_pu = (self.event.magnitude_pu or 0.0) if self.is_open else 0.0
            self.event.magnitude_pu = max(previous_pu, median_low(self._magnitudes))
        return self.event

    def record_miss(self, cycle: Cycle) -> None:
        """Close the event if `cycle` ends more than the release delay after its last hit."""
        delay_s = self._release_delay_s if self.is_open else _UNCONFIRMED_RELEASE_CYCLES * cycle.period_s
        if self.event and cycle.end_s - self.event.end_s > delay_s:
            self.close_event()

    def open_event(self) -> None:
        if self.event and not self.is_open:
            self.is_open = True
            self._context.open_event(self.event)

    def close_event(self) -> None:
        if self.event:
            self._context.close_event(self.event)
        self.event, self.is_open = None, False

    def flush_event(self, end_s: float) -> None:
        """Close the event if the input ends at `end_s`, over half the release delay after its last hit."""
        if self.event and end_s - self.event.end_s > self._release_delay_s / 2:
            self.close_event()
