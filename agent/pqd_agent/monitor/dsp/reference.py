"""The amplitude that is scaled to 1.0 for the classifier, so that an off-nominal feeder is healthy."""

from pqd_agent.monitor.thresholds import Thresholds

_SMOOTHING = 0.02  # A time constant of 50 cycles: too slow to follow flicker.
_STEADY_PU = 0.015  # Three cycles within this are a new level, as after a tap change, adopted at once.


class SlidingReference:
    """One phase's reference. It is frozen during a sag or swell, until that lasts `sustained_s`."""

    def __init__(self, thresholds: Thresholds) -> None:
        self._sag_pu, self._swell_pu = thresholds.sag_pu, thresholds.swell_pu
        self._interruption_pu, self._sustained_s = thresholds.interruption_pu, thresholds.sustained_s
        self._level = self._last = self._before_last = self._outside_s = 0.0

    def update_reference(self, amplitude: float, period_s: float) -> float:
        last, before_last = self._last, self._before_last
        self._last, self._before_last = amplitude, last
        is_in_range = self._sag_pu <= amplitude <= self._swell_pu
        self._outside_s = 0.0 if is_in_range else self._outside_s + period_s
        if self._outside_s and (self._outside_s < self._sustained_s or amplitude < self._interruption_pu):
            return self._level or 1.0
        if not self._level or (
            abs(amplitude - self._level) > _STEADY_PU / 2
            and abs(amplitude - last) < _STEADY_PU
            and abs(amplitude - before_last) < _STEADY_PU
        ):
            self._level = amplitude
        self._level += (amplitude - self._level) * _SMOOTHING
        return self._level
