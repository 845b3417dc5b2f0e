"""Coordinate-wise median (Yin et al., 2018)."""

from pqd_coordinator.decisions import Submissions
from pqd_coordinator.defenses.order_statistics import reduce_sorted
from pqd_shared.arrays import Vector


def compute_median(submissions: Submissions) -> Vector:
    return reduce_sorted(submissions, lambda rows: (rows[(len(rows) - 1) // 2] + rows[len(rows) // 2]) / 2)
