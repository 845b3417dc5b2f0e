"""Samples at uneven times, as a variable-step solver writes them: detection and resampling.

Timestamps alone cannot tell these from evenly spaced samples with late timestamps. The waveform
can: it fits a sine better on whichever time axis is the true one.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from pqd_agent.signals import SampleBlock
from pqd_shared.arrays import Floats
from pqd_shared.limits import MIN_RATE_HZ

_MAX_STEP_S = 1 / MIN_RATE_HZ  # A longer step is a gap.
_WINDOW_S = 0.02
_MAX_WINDOWS = 16  # Fitted in one batch.
_MIN_WINDOW_SAMPLES = 12
_MAX_UPSAMPLING = 4  # Relative to the mean rate, so that a few tiny steps do not set the rate.


def has_variable_step(times_s: Floats, values: Floats) -> bool:
    """Whether `values`, shaped [samples, columns], were sampled at the uneven, non-decreasing `times_s`."""
    steps_s = np.diff(times_s)
    if np.ptp(steps_s) < 0.02 * steps_s.min() or np.count_nonzero(steps_s) < 0.7 * len(steps_s):
        return False
    edges = np.flatnonzero(np.diff(np.floor(times_s / _WINDOW_S), prepend=-np.inf, append=np.inf))
    windows = [slice(*pair) for pair in pairwise(edges.tolist()) if _is_uneven(times_s[slice(*pair)])]
    windows = windows[:: 1 + len(windows) // _MAX_WINDOWS]
    votes = [_matches_timestamps(times_s[window], values[window]) for window in windows]
    return 2 * sum(votes) > len(votes)


def resample_evenly(times_s: Floats, values: Floats, start_s: float) -> Iterator[SampleBlock]:
    """Yield evenly spaced blocks, from `start_s` if that lies within a step of `times_s[0]`."""
    is_distinct = np.diff(times_s, append=np.inf) > 0  # A solver writes both sides of a discontinuity.
    times_s, values = times_s[is_distinct], values[is_distinct]
    edges = [0, *(np.flatnonzero(np.diff(times_s) > _MAX_STEP_S) + 1).tolist(), len(times_s)]
    for first, end in pairwise(edges):
        knots_s = times_s[first:end]
        if len(knots_s) < 3:
            continue
        steps_s = np.diff(knots_s)
        step_s = max(float(np.percentile(steps_s, 25)), float(steps_s.mean()) / _MAX_UPSAMPLING)
        rate_hz = float(f"{1 / step_s:.2g}")
        start_s = start_s if abs(start_s - knots_s[0]) <= _MAX_STEP_S else float(knots_s[0])
        if len(grid_s := start_s + np.arange(np.ceil((knots_s[-1] - start_s) * rate_hz)) / rate_hz):
            block = SampleBlock(_interpolate_cubic(grid_s, knots_s, values[first:end]), rate_hz, start_s)
            yield block
            start_s = block.end_s if end == len(times_s) else -np.inf


def _is_uneven(times_s: Floats) -> bool:
    """Lost samples and a single change of rate do not count."""
    steps_s = np.diff(times_s)
    if len(times_s) < _MIN_WINDOW_SAMPLES or not 0 < steps_s.max() <= _MAX_STEP_S:
        return False
    if np.abs(times_s - np.linspace(times_s[0], times_s[-1], len(times_s))).max() < 0.1 * steps_s.mean():
        return False
    is_short, is_long = steps_s < 1.15 * steps_s.min(), steps_s > steps_s.max() / 1.15
    is_rate_change = (is_short ^ is_long).all() and np.count_nonzero(np.diff(is_short)) == 1
    has_losses = is_short.mean() > 0.7 and (steps_s[~is_short] > 1.7 * steps_s.min()).all()
    return bool(is_short.all() or not (is_rate_change or has_losses))


def _matches_timestamps(times_s: Floats, values: Floats) -> bool:
    """Compare the residuals of a sine fit on both time axes, in the column that is most like a sine."""
    columns = values[:, (np.abs(values) < 1e15).all(axis=0)]
    slopes = np.diff(columns, axis=0)
    columns = columns[:, (slopes.min(axis=0) < 0) & (slopes.max(axis=0) > 0)]
    if not columns.size:
        return False
    even_s = np.linspace(times_s[0], times_s[-1], len(times_s))
    timestamp_residuals, even_residuals = (
        np.minimum(*(_compute_residuals(axis_s - times_s[0], columns, mains_hz) for mains_hz in (50, 60)))
        for axis_s in (times_s, even_s)
    )
    best_column = np.argmin(np.minimum(timestamp_residuals, even_residuals))
    return bool(timestamp_residuals[best_column] < 0.8 * even_residuals[best_column])


def _compute_residuals(times_s: Floats, columns: Floats, frequency_hz: float) -> Floats:
    """Return each column's fraction of variance that a sine of slowly varying amplitude and phase misses."""
    angles = 2 * np.pi * frequency_hz * times_s
    sines, cosines = np.sin(angles), np.cos(angles)
    basis = np.column_stack([np.ones(len(angles)), sines, cosines, angles * sines, angles * cosines])
    residuals = columns - basis @ np.linalg.lstsq(basis, columns)[0]
    fractions: Floats = residuals.var(axis=0) / np.maximum(columns.var(axis=0), 1e-300)
    return fractions


def _interpolate_cubic(grid_s: Floats, knots_s: Floats, values: Floats) -> Floats:
    """Hermite interpolation. Slopes are limited, so that a discontinuity does not overshoot."""
    steps_s = np.diff(knots_s)[:, None]
    index = np.clip(np.searchsorted(knots_s, grid_s, side="right") - 1, 0, len(steps_s) - 1)
    fraction = np.clip((grid_s - knots_s[index])[:, None] / steps_s[index], 0, 1)
    with np.errstate(all="ignore"):
        slopes, rise = np.gradient(values, knots_s, axis=0), values[index + 1] - values[index]
        limit = 3 * np.abs(rise)
        left, right = (np.clip(slopes[k] * steps_s[index], -limit, limit) - rise for k in (index, index + 1))
        curvature = fraction * (1 - fraction) * ((1 - fraction) * left - fraction * right)
        interpolated: Floats = values[index] + fraction * rise + curvature
    return interpolated
