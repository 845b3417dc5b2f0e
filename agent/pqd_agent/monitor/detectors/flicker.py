"""Flicker, as a periodic fluctuation of the RMS. This is not the flickermeter's Pst."""

from dataclasses import dataclass
from math import inf

from pqd_agent.monitor.detectors.debounce import DebouncedEvent
from pqd_agent.monitor.detectors.detector import Detector, DetectorContext
from pqd_agent.monitor.dsp.cycles import Cycle
from pqd_agent.monitor.history import FLICKER
from pqd_shared.events import EventKind

_MIN_PEAKS = 6  # Three full periods distinguish flicker from a few load steps.
_MIN_VOTES = 2
_MAX_PEAK_INTERVAL_S = 0.6  # The lowest modulation frequency is about 1 Hz.


@dataclass
class _RmsPeakCounter:
    """Counts the alternating maxima and minima of one phase's RMS that differ by over `threshold_pu`."""

    threshold_pu: float
    peak_count: int = 0
    last_peak_s: float | None = None
    _max_pu: float = 0.0
    _min_pu: float = inf
    _direction: int = 0

    def reset_extremes(self) -> None:
        self._max_pu, self._min_pu, self._direction = 0.0, inf, 0

    def process_reading(self, rms: float) -> float:
        """Return the peak-to-peak amplitude if `rms` confirms a peak, else 0."""
        self._max_pu, self._min_pu = max(self._max_pu, rms), min(self._min_pu, rms)
        range_pu = self._max_pu - self._min_pu
        if self._direction <= 0 and rms - self._min_pu > self.threshold_pu:
            self._direction, self._max_pu = 1, rms
        elif self._direction >= 0 and self._max_pu - rms > self.threshold_pu:
            self._direction, self._min_pu = -1, rms
        else:
            return 0.0
        self.peak_count += 1
        return range_pu


class FlickerDetector(Detector):
    """The classifier's first vote starts the counters, which stop when no peak comes before a deadline."""

    def __init__(self, context: DetectorContext) -> None:
        self._context = context
        self._flicker = DebouncedEvent(EventKind.FLICKER, "Flicker", context, _MAX_PEAK_INTERVAL_S)
        self._counters: list[_RmsPeakCounter] = []
        self._vote_count, self._deadline_s = 0, 0.0

    def process_cycle(self, cycle: Cycle) -> None:
        context = self._context
        if not self._counters:
            if context.masked_cycle_count or FLICKER not in context.labels:
                return
            self._counters = [_RmsPeakCounter(context.thresholds.flicker_pu) for _ in cycle.rms]
            self._vote_count, self._deadline_s = 0, cycle.end_s + _MAX_PEAK_INTERVAL_S
        if context.masked_cycle_count:
            for counter in self._counters:
                counter.reset_extremes()
            if self._flicker.is_open:
                self._deadline_s = cycle.end_s + _MAX_PEAK_INTERVAL_S
        else:
            self._vote_count += FLICKER in context.labels
            self._count_peaks(cycle)
        if cycle.end_s > self._deadline_s:
            self._flicker.close_event()
            self._counters = []

    def flush_events(self, last_cycle: Cycle) -> None:
        self._flicker.flush_event(last_cycle.end_s)

    def _count_peaks(self, cycle: Cycle) -> None:
        for time_s, rms in cycle.get_half_cycle_rms():
            for phase, counter in enumerate(self._counters):
                if range_pu := counter.process_reading(rms[phase]):
                    # A peak extends the event only when another follows: a single one is a load step.
                    if (peak_s := counter.last_peak_s) is not None:
                        phases = [phase] if counter.peak_count >= _MIN_PEAKS else []
                        self._flicker.record_hit(peak_s - 2 * cycle.period_s, peak_s, phases, range_pu / 2)
                    counter.last_peak_s, self._deadline_s = time_s, time_s + _MAX_PEAK_INTERVAL_S
        if self._flicker.event and self._flicker.event.phases and self._vote_count >= _MIN_VOTES:
            self._flicker.open_event()
