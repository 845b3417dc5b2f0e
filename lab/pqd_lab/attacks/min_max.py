"""Min-max and min-sum (Shejwalkar and Houmansadr, 2021): the largest shift within the honest distances."""

import numpy as np

from pqd_coordinator.defenses.distances import compute_squared_distances
from pqd_lab.attacks.scene import Scene
from pqd_shared.arrays import Updates, Vector


def run_min_max(scene: Scene) -> dict[str, Vector]:
    """No distance to an honest update exceeds the largest distance between two honest updates."""
    mean, direction = scene.seen.mean(axis=0), _compute_perturbation(scene.seen)
    offsets = scene.seen - mean
    projections = offsets @ direction
    slack = compute_squared_distances(scene.seen).max() - np.sum(offsets**2, axis=1)
    # Each squared distance is a quadratic in gamma, so its root is the limit that a bisection would find.
    gamma = np.min(projections + np.sqrt(np.maximum(projections**2 + slack, 0)))
    return scene.all_send(mean + float(gamma) * direction)


def run_min_sum(scene: Scene) -> dict[str, Vector]:
    """The sum of squared distances to the honest updates equals the largest such sum of an honest one."""
    sums = compute_squared_distances(scene.seen).sum(axis=1)
    # At the mean the sum is half the sites' average, and it grows by gamma squared for each site.
    gamma = np.sqrt((sums.max() - sums.mean() / 2) / len(sums))
    return scene.all_send(scene.seen.mean(axis=0) + float(gamma) * _compute_perturbation(scene.seen))


def _compute_perturbation(honest: Updates) -> Vector:
    """Return the unit vector opposite to the per-weight standard deviation of `honest`."""
    std = honest.std(axis=0)
    direction: Vector = -std / max(float(np.linalg.norm(std)), 1e-30)
    return direction
