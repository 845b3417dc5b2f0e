"""Interpolation and resampling. Samples are [phases, n]; positions and periods are in samples."""

import numpy as np

from pqd_shared.arrays import Floats
from pqd_shared.model.classes import WINDOW_SAMPLES

_MIN_LINEAR_PERIOD = 60  # From this many samples per cycle, linear interpolation loses under 0.1 % RMS.
_MIN_SUMMED_PERIOD = 24  # With fewer, a cycle that ends between two samples has over 0.1 % error.
_MIN_AVERAGED_PERIOD = 2 * WINDOW_SAMPLES  # From here, decimation without averaging would alias.

# An eight-point Lagrange polynomial holds a sine to 0.02 % at eight samples a cycle.
_TAPS = np.arange(-3, 5)
_LAGRANGE = np.linalg.inv(np.vander(_TAPS, increasing=True))


def get_margin_samples(period: float) -> int:
    """Return the number of samples that are read on each side of a cycle, allowing `period` to grow."""
    return 5 + int(period / 50)


def interpolate_samples(samples: Floats, positions: Floats, period: float) -> Floats:
    if period >= _MIN_LINEAR_PERIOD:
        return _interpolate_linear(samples, positions)
    indices = positions.astype(np.intp)
    weights = np.vander(positions - indices, len(_TAPS), increasing=True) @ _LAGRANGE
    curve: Floats = np.einsum("pnt,nt->pn", samples.take(indices[:, None] + _TAPS, axis=1), weights)
    return curve


def resample_cycles(samples: Floats, positions: Floats, period: float) -> Floats:
    """Return the waveform at `positions`, which are `period` / 100 apart."""
    if period < _MIN_AVERAGED_PERIOD:
        return interpolate_samples(samples, positions, period)
    step = period / WINDOW_SAMPLES
    edges = np.append(positions, positions[-1] + step) - (step + 1) / 2
    first = int(edges[0])
    area = samples[:, first : int(edges[-1]) + 2].cumsum(axis=1)
    return np.diff(_interpolate_linear(area, edges - first)) / step


def compute_mean_squares(samples: Floats, windows: Floats, first: float, period: float) -> Floats:
    """Return the mean square of each half of `windows` [phases, cycles, 100], which begin at `first`.

    It is summed from `samples` where there are enough, because resampling attenuates fast ringing.
    """
    if period < _MIN_SUMMED_PERIOD:
        halves = windows.reshape(len(windows), -1, WINDOW_SAMPLES // 2)
        resampled: Floats = np.vecdot(halves, halves) / halves.shape[2]
        return resampled
    offset = int(first)
    edges = np.arange(2.0 * windows.shape[1] + 1) * (period / 2) + (first - offset)
    indices = edges.astype(np.intp)
    squares = np.square(samples[:, offset : offset + indices.item(-1) + 1])
    fractions = squares.take(indices, axis=1) * (edges - indices)
    sums: Floats = (np.add.reduceat(squares, indices, axis=1) - fractions)[:, :-1] + fractions[:, 1:]
    return sums * (2 / period)


def compute_harmonic_gain(orders: Floats, period: float) -> Floats:
    """Return the gain of `resample_cycles` at each of the harmonic `orders`."""
    if period < _MIN_LINEAR_PERIOD:
        return np.ones(len(orders))
    smoothing_period = period if period < _MIN_AVERAGED_PERIOD else WINDOW_SAMPLES
    gain: Floats = np.sinc(orders / period) * np.sinc(orders / smoothing_period)
    return gain


def extend_periodically(samples: Floats, period: float, count: int) -> Floats:
    """Append `count` samples that repeat the last cycle. `samples` must hold `period` and a margin."""
    target_count = samples.shape[1] + count
    while (sample_count := samples.shape[1]) < target_count:
        end = min(target_count, sample_count + max(1, int(period) - _TAPS[-1]))
        positions = np.arange(sample_count, end) - period
        samples = np.concatenate([samples, interpolate_samples(samples, positions, period)], axis=1)
    return samples


def _interpolate_linear(samples: Floats, positions: Floats) -> Floats:
    indices = positions.astype(np.intp)
    left = samples.take(indices, axis=1)
    line = samples.take(indices + 1, axis=1)
    line -= left
    line *= positions - indices
    line += left
    return line
