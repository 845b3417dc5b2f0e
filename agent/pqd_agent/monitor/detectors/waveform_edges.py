"""The start and end of a short dropout, from its samples. One-cycle RMS is up to a cycle out in each."""

from collections.abc import Sequence
from math import inf

import numpy as np

from pqd_agent.monitor.dsp.cycles import GRID, Cycle
from pqd_agent.monitor.event_tracker import PendingEvent
from pqd_agent.standards import ITIC_LOWER

_DROPOUT_S, _DROPOUT_PU = ITIC_LOWER[0][0], ITIC_LOWER[1][1]  # ITIC allows 20 ms below 0.7 pu.
_MAX_RMS_EXCESS_CYCLES = 1.6  # One cycle of window and half a cycle of refresh, with a tolerance.
_SAG_GAIN = 0.9
_TIE_BREAK = 1e-9  # A sample at a zero crossing scores 0, and rounding must not decide it.
_MIN_REFERENCE_PU = 0.8  # A lower cycle is part of an earlier sag.


def fit_sag_edges(sag: PendingEvent, cycles: Sequence[Cycle], is_open: bool) -> None:
    """Shorten `sag` to the waveform's duration, where the excess of RMS could change ITIC's verdict."""
    duration_s, residual_pu, period_s = sag.end_s - sag.start_s, sag.magnitude_pu or 0.0, cycles[-1].period_s
    min_duration_s = duration_s - _MAX_RMS_EXCESS_CYCLES * period_s
    if min_duration_s > _DROPOUT_S or residual_pu >= _DROPOUT_PU:
        return
    # A sine's power peaks at twice its mean, so nothing shorter can lower the RMS this far.
    min_duration_s = max(min_duration_s, (1 - residual_pu**2) * period_s / 2)
    intervals = [_find_low_interval(cycles, sag.start_s, phase, _SAG_GAIN) for phase in sag.phases]
    start_s, end_s = min(start for start, _ in intervals), max(end for _, end in intervals)
    if min_duration_s < end_s - start_s < duration_s:
        sag.start_s = sag.start_s if is_open else start_s
        sag.end_s = sag.start_s + end_s - start_s


def fit_interruption_edges(event: PendingEvent, cycles: Sequence[Cycle], threshold_pu: float) -> None:
    """Lengthen a closed interruption that is within ITIC: RMS detects it only once it fills a window."""
    duration_s = event.end_s - event.start_s
    if duration_s > _DROPOUT_S + 1e-6:
        return
    intervals = [_find_low_interval(cycles, event.start_s, phase, threshold_pu) for phase in event.phases]
    start_s, end_s = max(start for start, _ in intervals), min(end for _, end in intervals)
    if end_s - start_s > duration_s:
        event.start_s, event.end_s = start_s, end_s


def _find_low_interval(
    cycles: Sequence[Cycle], detected_s: float, phase: int, max_gain: float
) -> tuple[float, float]:
    """Return the start and end of the interval where `phase` is below `max_gain` times its earlier waveform.

    `detected_s` is when the RMS crossed its threshold. The interval is the maximum subarray of a
    least-squares score, so noise and zero crossings do not split it. Without one, it is (inf, -inf).
    """
    earliest_s = detected_s - 1.49 * cycles[-1].period_s
    earlier = [c for c in cycles if c.end_s <= earliest_s and c.rms[phase] > _MIN_REFERENCE_PU]
    if not earlier:
        return inf, -inf
    reference, searched = earlier[-1], [cycle for cycle in cycles if cycle.end_s > earliest_s]
    samples = np.concatenate([cycle.samples[phase] for cycle in searched])
    times_s = np.concatenate([cycle.get_sample_times() for cycle in searched])
    positions = (times_s - reference.start_s) / reference.period_s
    expected = np.interp(positions, GRID, reference.resampled[phase], period=1)
    scores = expected * (max_gain * expected - samples) - _TIE_BREAK
    totals = np.append(0, np.cumsum(np.where(times_s >= earliest_s, scores, -1.0)))
    end_index = int((totals - np.minimum.accumulate(totals)).argmax())
    if not end_index:
        return inf, -inf
    start_index = int(totals[:end_index].argmin())
    return float(times_s[start_index]), float(times_s[end_index - 1]) + 1 / searched[-1].rate_hz
