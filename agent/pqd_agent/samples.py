"""Range and clipping checks on samples from a file or an ADC."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pqd_agent.signals import SampleBlock
from pqd_shared.arrays import Floats
from pqd_shared.limits import MAX_VOLTS

PHASE_TIMEOUT_S = 0.5  # If one phase is invalid for less than this, that is a gap in every phase.
CLIPPING_WARNING = "The samples are clipping, so swells and transients read too low. Lower the ADC's gain."
_FLAT_TOP_S = 0.0017  # 30 degrees, over which a sine falls by 3 %: more than one step of any ADC.


def find_runs(mask: NDArray[np.bool_]) -> NDArray[np.intp]:
    """Return the start and end index of each run of True in `mask`, as [runs, 2]."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def split_valid_segments(block: SampleBlock) -> Iterator[SampleBlock]:
    """Yield the runs of `block` in which every phase is finite and within `MAX_VOLTS`."""
    is_valid = np.abs(block.values) <= MAX_VOLTS
    if is_valid.all():
        yield block
        return
    for start, end in find_runs(is_valid.all(axis=1)).tolist():
        yield SampleBlock(block.values[start:end], block.rate_hz, block.start_s + start / block.rate_hz)


def mask_out_of_range(limit: float, values: Floats) -> Floats:
    """Return `values` with NaN wherever the magnitude exceeds `limit`, so that sums cannot overflow."""
    return np.where(np.abs(values) <= limit, values, np.nan)


def count_clipped(stored: Floats, full_scale: float) -> int:
    return int(np.count_nonzero(np.abs(stored) >= full_scale))


def count_flat_tops(block: SampleBlock, above_v: float) -> int:
    """Count samples above `above_v` that stay at a phase's extreme: clipping below full scale."""
    lag = max(2, round(_FLAT_TOP_S * block.rate_hz))
    volts = block.values
    if len(volts) <= lag or not (volts[lag:] == volts[:-lag]).any():
        return 0
    is_extreme = (volts == volts.max(axis=0)) | (volts == volts.min(axis=0))
    is_flat = is_extreme[lag:] & (volts[lag:] == volts[:-lag]) & (volts[lag:] == volts[lag - 1 : -1])
    return int(np.count_nonzero(is_flat & (np.abs(volts[lag:]) > above_v)))
