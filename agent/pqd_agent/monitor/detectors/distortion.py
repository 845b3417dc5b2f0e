"""Harmonics and notching. Opening an event takes both the classifier's votes and a measurement."""

from pqd_agent.monitor.detectors.debounce import CONFIRMATION_CYCLES, RELEASE_RATIO, DebouncedEvent
from pqd_agent.monitor.detectors.detector import Detector, DetectorContext
from pqd_agent.monitor.dsp.cycles import ENERGIZED_PU, Cycle
from pqd_agent.monitor.history import FLICKER, IMPULSE, NOTCH
from pqd_shared.events import EventKind
from pqd_shared.model.classes import HEALTHY


class DistortionDetector(Detector):
    """Deep notches raise the THD too, so each cycle votes for only one of the two kinds."""

    def __init__(self, context: DetectorContext) -> None:
        self._context = context
        self._harmonics = DebouncedEvent(EventKind.HARMONICS, "Harmonics", context)
        self._notch = DebouncedEvent(EventKind.NOTCH, "Notch", context)

    def process_cycle(self, cycle: Cycle) -> None:
        context, labels, thresholds = self._context, self._context.labels, self._context.thresholds
        if not (self._harmonics.event or self._notch.event) and labels.count(HEALTHY) == len(labels):
            return
        is_masked = bool(context.masked_cycle_count or context.get_open_events(EventKind.TRANSIENT))
        energized = [p for p, rms in enumerate(cycle.rms) if rms > ENERGIZED_PU and cycle.has_fundamental(p)]
        voting = [] if is_masked else [p for p in energized if labels[p] not in (HEALTHY, FLICKER)]
        # One window cannot distinguish a notch from an impulse: only a notch repeats.
        impulsive = [p for p in voting if labels[p] in (NOTCH, IMPULSE)]
        notched = [p for p in impulsive if cycle.resolves_transients and cycle.step_heights[p]]
        distorted = [p for p in voting if p not in notched]
        if self._notch.is_open or len(notched) >= len(distorted):
            distorted = [p for p in distorted if not cycle.step_heights[p]]
        else:
            notched = []
        if distorted or self._harmonics.event:
            _update_event(self._harmonics, cycle, cycle.thd, thresholds.thd, energized, distorted, is_masked)
        if notched or self._notch.event:
            # Noise on a healthy phase has steps as high as a shallow notch's.
            phases = [p for p in energized if labels[p] != HEALTHY]
            heights = cycle.step_heights
            _update_event(self._notch, cycle, heights, thresholds.notch_pu, phases, notched, is_masked)

    def flush_events(self, last_cycle: Cycle) -> None:
        self._harmonics.flush_event(last_cycle.end_s)
        self._notch.flush_event(last_cycle.end_s)


def _update_event(
    debounced: DebouncedEvent,
    cycle: Cycle,
    magnitudes: list[float],
    threshold: float,
    measured_phases: list[int],
    voting_phases: list[int],
    is_masked: bool,
) -> None:
    confirmed_phases = [phase for phase in voting_phases if magnitudes[phase] > threshold]
    magnitude = max([magnitudes[phase] for phase in measured_phases], default=0.0)
    if confirmed_phases or (debounced.event and magnitude > threshold * RELEASE_RATIO):
        debounced.record_hit(cycle.start_s, cycle.end_s, confirmed_phases, None if is_masked else magnitude)
        debounced.vote_count += bool(confirmed_phases)
        if debounced.vote_count >= CONFIRMATION_CYCLES:
            debounced.open_event()
    elif not (is_masked and debounced.is_open):
        debounced.record_miss(cycle)
