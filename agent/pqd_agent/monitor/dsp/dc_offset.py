"""Removes an ADC's constant offset, such as 2048 in a range of 0 to 4095, which would mask any sag."""

import numpy as np

from pqd_shared.arrays import Floats

OFFSET_CYCLES = 15  # Trapped charge can look constant for five cycles, and has decayed by then.
_MIN_OFFSET_PU = 0.03  # Of the peak. A smaller offset masks no interruption, and may be real.
_MID_SCALE_PU = 1.0  # Only an ADC with a unipolar range rests this far from zero.
_NOISE_PU, _MAX_DRIFT = 0.005, 0.02  # The median deviation of an offset's cycle means: absolute and relative.


class DcOffsetFilter:
    """The offset is measured once, on a source's first cycles, energized or not."""

    def __init__(self) -> None:
        self._is_measured = False
        self.levels_pu: Floats | None = None  # As [phases, 1]; None where no phase has any.

    def remove_offset(self, samples: Floats) -> Floats:
        return samples if self.levels_pu is None else samples - self.levels_pu

    def is_offset_suspected(self, samples: Floats, period: float) -> bool:
        """Whether `measure_offset` is needed: DC shifts the mean of every cycle, a fault of only some."""
        if self._is_measured:
            return False
        means = _compute_cycle_means(samples, period)
        has_dc = (means.min(axis=1) > _MIN_OFFSET_PU) | (means.max(axis=1) < -_MIN_OFFSET_PU)
        self._is_measured = not has_dc.any()
        return not self._is_measured

    def measure_offset(self, samples: Floats, period: float) -> None:
        """Set `levels_pu` to the DC in `samples` [phases, n] where it is constant. A fault's DC decays."""
        means = _compute_cycle_means(samples, period)
        levels = np.median(means, axis=1, keepdims=True)
        magnitudes = np.abs(levels)
        deviations = np.median(np.abs(means - levels), axis=1, keepdims=True)
        is_constant = deviations < _NOISE_PU + _MAX_DRIFT * magnitudes
        is_offset = (magnitudes > _MID_SCALE_PU) | ((magnitudes > _MIN_OFFSET_PU) & is_constant)
        if is_offset.any():
            self.levels_pu = levels * is_offset
        self._is_measured = True


def _compute_cycle_means(samples: Floats, period: float) -> Floats:
    """Return the mean of each window of `period` samples, by phase. `period` need not be whole."""
    sums = np.cumsum(np.pad(samples, ((0, 0), (1, 0))), axis=1)
    period = min(period, samples.shape[1])
    starts = np.arange(int(samples.shape[1] - period) + 1)
    ends = np.array([np.interp(starts + period, np.arange(len(row)), row) for row in sums])
    means: Floats = (ends - sums[:, starts]) / period
    return means
