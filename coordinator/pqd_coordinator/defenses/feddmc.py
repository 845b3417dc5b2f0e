"""FedDMC (Mu et al., 2024): principal components, a clustering tree, and trust that is kept across rounds."""

import numpy as np
from scipy.cluster.hierarchy import linkage, to_tree

from pqd_coordinator.decisions import Submissions
from pqd_coordinator.defenses.distances import compute_principal_components
from pqd_coordinator.defenses.stages import FilterResult
from pqd_shared.arrays import Floats, Mask

_COMPONENTS = 10
_MAX_NOISE_LEAVES = 3  # A branch up to this size is removed as noise, and the descent continues.
_NEUTRAL_TRUST = 0.5
_TRUST_DECAY = 0.8  # The factor applied to trust in each round.


def filter_feddmc(submissions: Submissions) -> FilterResult:
    benign = ~_find_outliers(compute_principal_components(submissions.updates, _COMPONENTS))
    stored_trust = submissions.memory.get("trust", {})
    previous_trust = np.array([stored_trust.get(site, _NEUTRAL_TRUST) for site in submissions.sites])
    trust = _TRUST_DECAY * previous_trust + (1 - _TRUST_DECAY) * benign
    return FilterResult(
        dropped=trust < _NEUTRAL_TRUST,
        reason="Its recent updates have mostly fallen outside the main cluster.",
        memory={"trust": {**stored_trust, **dict(zip(submissions.sites, trust.tolist(), strict=True))}},
    )


def _find_outliers(projections: Floats) -> Mask:
    outlying = np.zeros(len(projections), bool)
    node = to_tree(linkage(projections, "ward"))
    while node.dist > 1e-6 * np.abs(projections).max():  # Below this, the branch holds only duplicates.
        smaller, node = sorted((node.left, node.right), key=lambda branch: branch.count)
        if smaller.count == node.count or 2 * node.count <= len(projections):
            break
        outlying[smaller.pre_order()] = True
        if smaller.count > _MAX_NOISE_LEAVES:
            break
    return outlying
