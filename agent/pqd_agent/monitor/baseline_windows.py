"""Selects healthy training windows by measurement alone, so that the classifier is not trained on itself."""

import numpy as np

from pqd_agent.monitor.history import CycleHistory
from pqd_agent.monitor.thresholds import Thresholds
from pqd_shared.arrays import Floats

STEADY_CYCLES = 25  # Half a period of the slowest flicker.


def select_baseline_windows(history: CycleHistory, thresholds: Thresholds) -> list[Floats]:
    """Return the windows of the middle one of the last STEADY_CYCLES, if it is well within `thresholds`."""
    cycles, middle = history.get_contiguous_cycles(STEADY_CYCLES), STEADY_CYCLES // 2
    if len(cycles) < STEADY_CYCLES:
        return []
    rms, cycle = np.array([cycle.rms for cycle in cycles]), cycles[middle]
    is_healthy = (
        thresholds.sag_pu < rms.min()
        and rms.max() < thresholds.swell_pu
        and np.ptp(rms, axis=0).max() < thresholds.flicker_pu / 2
        and max(cycle.thd) < thresholds.thd * 0.875
        and max(cycle.step_heights) < thresholds.notch_pu
        and max(cycle.max_second_difference) < thresholds.impulse_pu
        and np.abs(cycle.distortion - cycles[middle - 1].distortion).max() < thresholds.transient_pu
    )
    return list(history.predictions[middle - STEADY_CYCLES].windows.copy()) if is_healthy else []
