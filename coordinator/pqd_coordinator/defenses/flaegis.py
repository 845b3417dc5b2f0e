"""The filter of "FLAegis: A Two-Layer Defense Framework for Federated Learning Against Poisoning Attacks".

SAX symbols, cosine similarity, a spectral test for multiple clusters, then K-means, which drops the smaller.
The authors' code symbolizes the weights, in which all sites are similar, and splits in every round.
This symbolizes the updates and centres the symbols, so that the test distinguishes one cluster from two.
"""

import numpy as np
from sklearn.cluster import KMeans

from pqd_coordinator.decisions import Submissions
from pqd_coordinator.defenses.distances import (
    compute_cosines,
    compute_principal_components,
    compute_squared_distances,
)
from pqd_coordinator.defenses.stages import FilterResult
from pqd_shared.arrays import Floats, Mask, Updates

_BANDS = 45
_MIN_SEPARATION = 0.2  # The paper gives no test. Honest sites with skewed labels measured 0.05 to 0.16.
_REASON = "Its update fell in the smaller of two clusters."


def filter_flaegis(submissions: Submissions) -> FilterResult:
    tensors = [_compute_symbols(submissions.updates[:, layer.span]) for layer in submissions.network.layers]
    return FilterResult(_find_smaller_cluster(compute_cosines(np.hstack(tensors))), _REASON)


def filter_without_sax(submissions: Submissions) -> FilterResult:
    return FilterResult(_find_smaller_cluster(compute_cosines(submissions.updates)), _REASON)


def _compute_symbols(tensor: Updates) -> Updates:
    """Quantize each site's `tensor` into `_BANDS` over its own range, which removes the update's scale."""
    low = tensor.min(axis=1, keepdims=True)
    spread = np.maximum(tensor.max(axis=1, keepdims=True) - low, 1e-30)
    bands = np.minimum(np.floor((tensor - low) / spread * _BANDS), _BANDS - 1)
    centred: Updates = bands - bands.mean(axis=1, keepdims=True)
    return centred


def _find_smaller_cluster(similarity: Floats) -> Mask:
    if _measure_separation(similarity) < _MIN_SEPARATION:
        return np.zeros(len(similarity), bool)
    # Initialize from the first principal component: random centroids would depend on the sites' order.
    side = compute_principal_components(similarity, 1)[:, 0] > 0
    centroids = np.stack([similarity[side].mean(axis=0), similarity[~side].mean(axis=0)])
    clusters = KMeans(2, init=centroids).fit_predict(similarity)
    smaller: Mask = 2 * np.bincount(clusters)[clusters] < len(clusters)
    return smaller


def _measure_separation(similarity: Floats) -> float:
    """Score the graph Laplacian's second eigenvalue: 0 for equidistant sites, near 1 for distinct groups."""
    count, distances = len(similarity), compute_squared_distances(similarity)
    scale = max(float(np.median(np.sort(distances, axis=1)[:, count // 2])), 1e-6)
    affinity = np.exp(-distances / scale)
    root_degree = np.sqrt(affinity.sum(axis=1))
    eigenvalue = np.linalg.eigvalsh(affinity / root_degree / root_degree[:, None])[-2]
    return float(eigenvalue - (np.e - 1) / (np.e + count - 1))
