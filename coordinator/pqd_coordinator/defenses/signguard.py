"""SignGuard (Xu et al., 2022): a filter on norms and one on the balance of signs, then clipping."""

import numpy as np
from sklearn.cluster import MeanShift, estimate_bandwidth

from pqd_coordinator.decisions import Submissions
from pqd_coordinator.defenses.stages import FilterResult
from pqd_shared.arrays import Mask, Updates

_MIN_NORM, _MAX_NORM = 0.1, 3.0  # Relative to the median norm.
_SAMPLED_FRACTION = 0.1  # Of the coordinates.


def filter_signguard(submissions: Submissions) -> FilterResult:
    updates = submissions.updates
    norms = np.linalg.norm(updates, axis=1)
    median_norm = np.median(norms)
    has_valid_norm = (norms >= _MIN_NORM * median_norm) & (norms <= _MAX_NORM * median_norm)
    permutation = np.random.default_rng(submissions.seed).permutation(updates.shape[1])
    sampled = permutation[: int(_SAMPLED_FRACTION * len(permutation)) + 1]
    return FilterResult(
        dropped=~(has_valid_norm & _find_largest_cluster(updates[:, sampled])),
        reason="Its update's size, or its balance of signs, is unlike the majority's.",
        transformed_updates=updates * np.minimum(median_norm / np.maximum(norms, 1e-30), 1)[:, None],
    )


def _find_largest_cluster(updates: Updates) -> Mask:
    fractions = np.stack([(np.sign(updates) == sign).mean(axis=1) for sign in (1, 0, -1)], axis=1)
    fractions /= fractions.max(axis=0) + 1e-8
    # The bandwidth covers half of the sites, and at least one neighbour.
    bandwidth = max(estimate_bandwidth(fractions, quantile=max(0.5, 2.5 / len(fractions))), 1e-6)
    seeds = np.unique(np.round(fractions / bandwidth), axis=0) * bandwidth  # One for each occupied cell.
    clusters = MeanShift(bandwidth=bandwidth, seeds=seeds).fit_predict(fractions)
    sizes = np.bincount(clusters)
    largest: Mask = sizes[clusters] == sizes.max()
    return largest
