"""Storms: irregular events in quick succession, as on a floating input, merged into one event.

An event is regular if it is distinct from the noise on a periodic supply (see `regularity`). Regular events
are never merged. Irregular ones are rate-limited, and the excess becomes one event of kind `storm`.
"""

from collections import deque
from collections.abc import Iterable
from math import inf

from pqd_agent.monitor.detectors.regularity import NoiseEstimator
from pqd_agent.monitor.dsp.cycles import Cycle
from pqd_agent.monitor.event_tracker import EventTracker, PendingEvent
from pqd_agent.monitor.events import Event
from pqd_agent.monitor.history import CycleHistory
from pqd_agent.standards import RMS_KINDS
from pqd_shared.events import EventKind

# A token bucket for irregular events. It passes 50 in the first ten minutes, and 20 in each later ten.
_BUCKET_EVENTS, _REFILL_S = 30, 30.0
# Four irregular RMS events in half a second are an oscillation: breakers and faults are slower.
_RAPID_EVENTS, _RAPID_S = 4, 0.5
_ASSESSMENT_S = 0.3  # An open event that is not regular after this duration is counted as irregular.
# The quiet time that ends a storm. It doubles when a storm returns, so that spaced bursts merge too.
_MIN_QUIET_S, _MAX_QUIET_S = 2.0, 64.0
_SEVERITY_RATIO = 1.25  # An overvoltage this much above all that were reported is not merged.


class StormFilter:
    """Forwards the detectors' events to `tracker`, except those that it merges into a storm."""

    def __init__(self, tracker: EventTracker, history: CycleHistory) -> None:
        self._tracker, self._cycles, self._noise = tracker, history.cycles, NoiseEstimator(history)
        self._unassessed: list[PendingEvent] = []  # Open and not known to be regular. Merged if `id` is None.
        self._regular: list[PendingEvent] = []  # Open.
        self._expects_interruption = False  # A regular sag is open, and has had no interruption yet.
        self._tokens, self._refilled_s = float(_BUCKET_EVENTS), -inf
        self._rms_event_times_s: deque[float] = deque(maxlen=_RAPID_EVENTS)
        self._storm: PendingEvent | None = None
        self._last_storm_end_s, self._quiet_s = -inf, _MIN_QUIET_S
        self._highest_pu: dict[str, float] = {}  # By kind, of the irregular events that were reported.
        self._floating_phases: set[int] = set()
        # Floating while another phase is not: they would join that phase's sags into one event.
        self.ignored_phases: set[int] = set()

    def process_cycle(self, cycle: Cycle) -> None:
        """Call before the detectors see `cycle`."""
        if self._storm:
            self._update_storm(self._storm, cycle)
        for event in tuple(self._unassessed):
            self._assess_event(event)
            is_overdue = event.id is not None and cycle.end_s - event.start_s > _ASSESSMENT_S
            if is_overdue and event in self._unassessed:
                self._count_irregular_event(event)

    def open_event(self, event: PendingEvent) -> None:
        if event.id is not None or event in self._unassessed:  # Its kind has changed.
            self._tracker.open_event(event)
            return
        self._unassessed.append(event)
        self._assess_event(event)
        if event.id is not None:
            return
        if self._storm:
            self._extend_storm(self._storm, event.phases)
        else:
            self._tracker.open_event(event)

    def close_event(self, event: PendingEvent) -> None:
        if event in self._unassessed:
            self._assess_event(event)
        if event in self._unassessed:
            self._count_irregular_event(event)
        if event in self._regular:
            self._regular.remove(event)
            self._expects_interruption &= event.kind != EventKind.SAG
        self._tracker.close_event(event)

    def truncate_open_events(self) -> None:
        """At the end of the input, close a storm that has subsided and truncate the other events."""
        if self._storm and self._cycles[-1].end_s - self._storm.end_s > _MIN_QUIET_S / 4:
            self._close_storm(self._storm)
        self._tracker.truncate_open_events()

    def _assess_event(self, event: PendingEvent) -> None:
        if event.kind == EventKind.INTERRUPTION:
            is_regular, self._expects_interruption = self._expects_interruption, False
        else:
            is_regular = self._noise.is_regular_event(event)
            self._expects_interruption |= is_regular and event.kind == EventKind.SAG
        if is_regular:
            self._unassessed.remove(event)
            self._regular.append(event)
            if event.id is None:
                self._tracker.open_event(event)

    def _count_irregular_event(self, event: PendingEvent) -> None:
        self._unassessed.remove(event)
        if event.kind in (EventKind.SWELL, EventKind.TRANSIENT):
            magnitude_pu, highest_pu = event.magnitude_pu or 0.0, self._highest_pu.get(event.kind, 0.0)
            if event.id is None and magnitude_pu > _SEVERITY_RATIO * highest_pu:
                self._tracker.open_event(event)
            if event.id is not None:
                self._highest_pu[event.kind] = max(highest_pu, magnitude_pu)
        now_s = self._cycles[-1].end_s
        refill = max(0.0, now_s - self._refilled_s) / _REFILL_S
        self._tokens, self._refilled_s = max(0.0, min(_BUCKET_EVENTS, self._tokens + refill) - 1), now_s
        times_s = self._rms_event_times_s
        if event.kind in RMS_KINDS:
            times_s.append(now_s)
        is_rapid = len(times_s) == _RAPID_EVENTS and now_s - times_s[0] < _RAPID_S
        if self._storm:
            self._extend_storm(self._storm, event.phases)
        elif is_rapid or not self._tokens:
            self._open_storm(event.phases)

    def _open_storm(self, phases: set[int]) -> None:
        cycle = self._cycles[-1]
        has_returned = cycle.start_s - self._last_storm_end_s < 2 * _MAX_QUIET_S
        self._quiet_s = min(2 * self._quiet_s, _MAX_QUIET_S) if has_returned else _MIN_QUIET_S
        highest_pu = max(cycle.rms[phase] for phase in phases)
        self._storm = PendingEvent(EventKind.STORM, cycle.start_s, cycle.end_s, None, highest_pu, set(phases))
        self._tracker.open_event(self._storm)

    def _extend_storm(self, storm: PendingEvent, phases: Iterable[int]) -> None:
        storm.end_s = self._cycles[-1].end_s
        storm.phases.update(phases)

    def _update_storm(self, storm: PendingEvent, cycle: Cycle) -> None:
        sag_phases = {p for event in self._regular if event.kind == EventKind.SAG for p in event.phases}
        for phase in storm.phases:
            if self._noise.is_noise(phase):
                storm.end_s = cycle.end_s
                self._floating_phases.add(phase)
            elif phase in self._floating_phases and self._noise.is_supply(phase):
                self._floating_phases.remove(phase)
            storm.magnitude_pu = max(storm.magnitude_pu or 0.0, cycle.rms[phase])
        has_supply = len(self._floating_phases) < len(cycle.rms)
        self.ignored_phases = self._floating_phases - sag_phases if has_supply else set()
        if cycle.end_s - storm.end_s > self._quiet_s:
            self._close_storm(storm)

    def _close_storm(self, storm: PendingEvent) -> None:
        self._tracker.close_event(storm)
        self._storm, self._last_storm_end_s = None, storm.end_s
        self._floating_phases, self.ignored_phases = set(), set()
        for event in self._unassessed:
            if event.id is None:  # It outlasted the storm.
                self._tracker.open_event(event)


def describe_storms(events: Iterable[Event]) -> list[str]:
    """Return a warning for each update in `events` that opens or closes a storm."""
    return [_describe_storm(e) for e in events if e.kind == EventKind.STORM and not e.end_unknown]


def _describe_storm(storm: Event) -> str:
    subject = f"The storm on phase {', '.join(storm.phases)} (event {storm.id})"
    if not storm.open:
        return f"{subject} ended after {storm.duration_s:.1f} s: the input has recovered."
    return (
        f"{subject} merges irregular events that come in quick succession. Check for a floating or loose "
        "input, interference or ferroresonance."
    )
