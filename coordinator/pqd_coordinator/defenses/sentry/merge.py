"""The mean of the clipped updates, in which near-duplicates share one vote. Sample counts are ignored."""

import numpy as np

from pqd_coordinator.defenses.sentry.context import RoundContext
from pqd_shared.arrays import Mask, Vector

# On a scale from the median cosine (0) to 1. Sites with the same novel waveform reach about 0.5.
_DISTINCT, _DUPLICATE = 0.5, 0.85


def merge_updates(context: RoundContext, is_used: Mask) -> Vector:
    median_cosine = max(0, min(float(np.median(context.cosines)), 0.9))
    similarity = (context.cosines[:, is_used] - median_cosine) / (1 - median_cosine)
    duplicate_counts = np.clip((similarity - _DISTINCT) / (_DUPLICATE - _DISTINCT), 0, 1).sum(axis=1)
    votes = is_used / np.maximum(duplicate_counts, 1)
    weights = votes / votes.sum() if is_used.any() else votes
    # Absent sites count as zero updates, so that absence does not raise the others' weights.
    used_count = int(is_used.sum())
    present_fraction = used_count / max(used_count + context.submissions.absent, 1)
    scale = context.merge_scale * present_fraction
    coefficients = (scale * weights * context.clip_factors).astype(np.float32)
    update: Vector = coefficients @ context.submissions.updates
    return update
