"""Lost samples. The pipeline drives this detector from block timestamps, so it is not in `DETECTORS`."""

from collections import deque

from pqd_agent.monitor.event_tracker import EventTracker, PendingEvent
from pqd_shared.events import EventKind

# Ten losses in ten seconds merge into one event, so that a faulty link cannot fill the disk.
_MERGE_GAP_COUNT, _MERGE_WINDOW_S = 10, 10.0


class GapDetector:
    def __init__(self, phase_count: int, tracker: EventTracker) -> None:
        self._phase_count, self._tracker = phase_count, tracker
        self._starts_s: deque[float] = deque(maxlen=_MERGE_GAP_COUNT)
        self._is_merging = False
        self._confirmed_end_s: float | None = None  # During a stall: where the gap ends if no sample is lost.
        self.event: PendingEvent | None = None

    @property
    def is_provisional(self) -> bool:
        return self._confirmed_end_s is not None

    def extend_provisional(self, start_s: float, silent_s: float) -> None:
        """Record that no sample has followed `start_s` for `silent_s`. They may be delayed and not lost."""
        event = self._get_or_open_event(start_s)
        if self._confirmed_end_s is None:
            self._confirmed_end_s = event.end_s
        event.end_s = start_s + silent_s

    def withdraw_provisional(self) -> None:
        """Record that the delayed samples have arrived, and withdraw a gap that only the stall opened."""
        self._reset_provisional()
        if not self._is_merging:
            self.close_gap(withdrawn=True)

    def open_gap(self, start_s: float) -> None:
        if not self._starts_s or start_s != self._starts_s[-1]:
            self._starts_s.append(start_s)
        self._get_or_open_event(start_s)

    def resume_signal(self, time_s: float) -> None:
        """End the gap at `time_s`. While losses are being merged, `record_coverage` closes it later."""
        self._reset_provisional()
        if self.event:
            self.event.end_s = max(time_s, self.event.end_s)
            if len(self._starts_s) == _MERGE_GAP_COUNT and time_s - self._starts_s[0] < _MERGE_WINDOW_S:
                self._is_merging = True
            if not self._is_merging:
                self.close_gap()

    def record_coverage(self, until_s: float) -> None:
        if self.event and not self.is_provisional and until_s - self.event.end_s >= _MERGE_WINDOW_S:
            self.close_gap()

    def close_gap(self, withdrawn: bool = False) -> None:
        if self.event:
            self._tracker.close_event(self.event, withdrawn)
        self.event, self._is_merging, self._confirmed_end_s = None, False, None

    def _get_or_open_event(self, start_s: float) -> PendingEvent:
        if self.event is None:
            self.event = PendingEvent(EventKind.GAP, start_s, start_s, phases=set(range(self._phase_count)))
            self._tracker.open_event(self.event)
        return self.event

    def _reset_provisional(self) -> None:
        if self.event and self._confirmed_end_s is not None:
            self.event.end_s = self._confirmed_end_s
        self._confirmed_end_s = None
