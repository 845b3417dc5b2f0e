"""LoMar (Li et al., 2021): drops an update whose kernel density is higher than its neighbours'.

A site is described, for each class, by its change to that class's row of the output layer. The neighbours
are the nearest half of the sites, and a class's bandwidth is the median distance between sites.
"""

import numpy as np
from scipy.special import logsumexp

from pqd_coordinator.decisions import Submissions
from pqd_coordinator.defenses.distances import compute_squared_distances
from pqd_coordinator.defenses.stages import FilterResult
from pqd_shared.arrays import Floats, Labels, Updates

_TOLERANCE = 1e-9  # Copies that have only each other as neighbours have a factor of exactly 1.


def filter_lomar(submissions: Submissions) -> FilterResult:
    updates = submissions.updates
    distances = compute_squared_distances(updates)
    np.fill_diagonal(distances, np.inf)
    neighbours = np.argsort(distances, axis=1)[:, : len(updates) // 2]
    output = submissions.network.layers[-2]
    by_class = updates[:, output.span].reshape(len(updates), *output.shape).swapaxes(0, 1)
    log_factor = np.sum([_compute_log_factor(rows, neighbours) for rows in by_class], axis=0)
    return FilterResult(log_factor < -_TOLERANCE, "Its update lies in a denser spot than its neighbours' do.")


def _compute_log_factor(rows: Updates, neighbours: Labels) -> Floats:
    """Return the log of the ratio of the neighbours' mean density to each site's density."""
    distances = compute_squared_distances(rows)
    squared_bandwidth = max(float(np.median(distances[np.triu_indices(len(rows), 1)])), 1e-30)
    neighbour_distances = np.take_along_axis(distances, neighbours, axis=1)
    log_density = logsumexp(-neighbour_distances / (2 * squared_bandwidth), axis=1)
    factor: Floats = logsumexp(log_density[neighbours], axis=1) - np.log(neighbours.shape[1]) - log_density
    return factor
