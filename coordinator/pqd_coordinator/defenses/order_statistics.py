"""Coordinate-wise sorting across sites, for the rank-based aggregation rules."""

from collections.abc import Callable

import numpy as np

from pqd_coordinator.decisions import Submissions
from pqd_shared.arrays import Floats, Vector

_BLOCK_VALUES = 1 << 17  # 512 kB of float32, which stays in the CPU cache.


def reduce_sorted(submissions: Submissions, reduce: Callable[[Floats], Vector]) -> Vector:
    """Apply `reduce` to blocks shaped [participant_count, width], sorted in ascending order on axis 0.

    An absent site counts as a zero update, so that absence cannot give attackers the middle ranks.
    """
    updates, participant_count = submissions.updates, len(submissions.updates) + submissions.absent
    width = max(_BLOCK_VALUES // participant_count, 1)
    merged = np.empty(updates.shape[1], updates.dtype)
    for start in range(0, len(merged), width):
        columns = updates[:, start : start + width]
        block = np.zeros((columns.shape[1], participant_count), updates.dtype)
        block[:, : len(updates)] = columns.T  # Transposed, because contiguous rows sort faster.
        block.sort(axis=1)
        merged[start : start + width] = reduce(block.T)
    return merged
