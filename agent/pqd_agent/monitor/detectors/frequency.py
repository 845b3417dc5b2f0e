"""Deviations of the power frequency, by measurement alone."""

from math import inf

from pqd_agent.monitor.detectors.debounce import RELEASE_RATIO, DebouncedEvent
from pqd_agent.monitor.detectors.detector import Detector, DetectorContext
from pqd_agent.monitor.dsp.cycles import ENERGIZED_PU, Cycle
from pqd_shared.events import EventKind
from pqd_shared.model.classes import CLASSES, HEALTHY

_TRACKER_LAG_CYCLES = 2.5  # The delay of FrequencyTracker's median filter.


class FrequencyDeviationDetector(Detector):
    def __init__(self, context: DetectorContext) -> None:
        self._nominal_hz, self._thresholds = context.nominal_hz, context.thresholds
        self._deviation = DebouncedEvent(EventKind.FREQUENCY, CLASSES[HEALTHY], context)
        self._extreme_pu, self._first_cycle_s = 1.0, inf

    def process_cycle(self, cycle: Cycle) -> None:
        deviation = self._deviation
        if cycle.start_s < self._first_cycle_s:
            self._first_cycle_s = cycle.start_s
        frequency_pu = (cycle.frequency_hz or self._nominal_hz) / self._nominal_hz
        threshold_pu = self._thresholds.frequency_pu * (RELEASE_RATIO if deviation.is_open else 1)
        if abs(frequency_pu - 1) <= threshold_pu or max(cycle.rms) < ENERGIZED_PU:
            # A cycle without a valid measurement, as in a deep sag, does not end an open event.
            if deviation.event and (not deviation.is_open or _has_valid_frequency(cycle)):
                deviation.record_miss(cycle)
            return
        if not deviation.event or abs(frequency_pu - 1) > abs(self._extreme_pu - 1):
            self._extreme_pu = frequency_pu
        lag_s = min(_TRACKER_LAG_CYCLES * cycle.period_s, cycle.start_s - self._first_cycle_s)
        event = deviation.record_hit(cycle.start_s - lag_s, cycle.end_s - lag_s, range(len(cycle.rms)), None)
        event.magnitude_pu = self._extreme_pu
        deviation.vote_count += 1
        if deviation.vote_count >= self._thresholds.frequency_cycles:
            deviation.open_event()

    def flush_events(self, last_cycle: Cycle) -> None:
        self._deviation.flush_event(last_cycle.end_s)


def _has_valid_frequency(cycle: Cycle) -> bool:
    return cycle.frequency_hz is not None and max(cycle.rms) >= ENERGIZED_PU
