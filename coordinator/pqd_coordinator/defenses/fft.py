"""The FFT rule of "FLAegis: A Two-Layer Defense Framework for Federated Learning Against Poisoning Attacks".

The paper describes the peak of each coordinate's density. Its authors' code amounts to the upper median.
"""

import numpy as np

from pqd_coordinator.decisions import Submissions
from pqd_coordinator.defenses.order_statistics import reduce_sorted
from pqd_shared.arrays import Floats, Vector

_BINS = 64  # Per coordinate. The FFT is zero-padded to twice this, to avoid circular wrap-around.


def compute_fft(submissions: Submissions) -> Vector:
    return reduce_sorted(submissions, lambda ordered: ordered[len(ordered) // 2])


def compute_fft_mode(submissions: Submissions) -> Vector:
    """Return each coordinate's mode, as the paper describes. Identical colluding updates become the mode."""
    return reduce_sorted(submissions, _estimate_mode)


def _estimate_mode(ordered: Floats) -> Vector:
    site_count, width = ordered.shape
    coordinate = np.arange(width)
    position = (ordered - ordered[0]) / np.maximum(ordered[-1] - ordered[0], 1e-30) * (_BINS - 1)
    bins = position.round().astype(int)
    histogram = np.bincount((bins + 2 * _BINS * coordinate).ravel(), minlength=2 * _BINS * width)
    bandwidth = 1.06 * position.std(axis=0)[:, None] * site_count**-0.2  # Silverman's rule.
    gaussian = np.exp(-2 * (np.pi * bandwidth * np.fft.rfftfreq(2 * _BINS)) ** 2)
    density = np.fft.irfft(np.fft.rfft(histogram.reshape(width, -1)) * gaussian)[coordinate, bins]
    # Peaks of equal height, as two sites always make, are averaged.
    is_peak = density >= density.max(axis=0) * (1 - 1e-9)
    peak: Vector = np.mean(ordered, axis=0, where=is_peak)
    return peak
