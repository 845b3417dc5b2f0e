"""Missing-value markers of BINARY COMTRADE that are also valid values. The waveform around them decides."""

import numpy as np
from numpy.typing import NDArray

from pqd_agent.samples import find_runs
from pqd_shared.arrays import Floats

MINIMUM = -32768  # The marker since 1999, and the limit of a 16-bit ADC.
_MARKER_1991 = -1  # 0xFFFF.
_NOISE_COUNTS = 64  # A dead channel stays within this of zero.
_CONTEXT_SAMPLES = 4  # Enough to leave a zero crossing.


def mask_minimum(counts: Floats) -> None:
    """Set each run of -32768 in one channel's `counts` to NaN, unless the waveform runs into that limit."""
    starts, ends = find_runs(counts == MINIMUM).T
    is_missing = np.zeros(len(starts), bool)
    for nearest, direction in (starts - 1, -1), (ends, 1):
        extrapolated = 2 * _get_counts(counts, nearest) - _get_counts(counts, nearest + direction)
        is_missing |= (extrapolated > 0.9 * MINIMUM) & (_get_counts(counts, nearest + direction) != MINIMUM)
    is_missing |= ends - starts == len(counts)
    _mask_runs(counts, starts[is_missing], ends[is_missing])


def mask_1991_marker(counts: Floats) -> None:
    """Set each run of -1 in one channel's `counts` to NaN, unless it is noise or a zero crossing."""
    starts, ends = find_runs(counts == _MARKER_1991).T
    offsets = np.arange(_CONTEXT_SAMPLES)[:, None]
    before, after = _get_counts(counts, starts - 1 - offsets), _get_counts(counts, ends + offsets)
    is_quiet = [np.fmax.reduce(np.abs(side), axis=0) <= _NOISE_COUNTS for side in (before, after)]
    is_outlier = (before[0] * after[0] > 0) & (np.abs([before[0], after[0]]).min(axis=0) > _NOISE_COUNTS)
    is_missing = ~(is_quiet[0] | is_quiet[1]) & ((ends - starts > 1) | is_outlier)
    _mask_runs(counts, starts[is_missing], ends[is_missing])


def _get_counts(counts: Floats, indices: NDArray[np.intp]) -> Floats:
    """Return NaN for an index outside `counts`."""
    return np.where((indices >= 0) & (indices < len(counts)), counts.take(indices, mode="clip"), np.nan)


def _mask_runs(counts: Floats, starts: NDArray[np.intp], ends: NDArray[np.intp]) -> None:
    for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
        counts[start:end] = np.nan
