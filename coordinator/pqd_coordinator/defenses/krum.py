"""Krum (Blanchard et al., 2017): the one update that lies closest to its neighbours."""

import numpy as np

from pqd_coordinator.decisions import Decision, Submissions, Verdict
from pqd_coordinator.defenses.distances import compute_squared_distances
from pqd_coordinator.defenses.trimmed_mean import get_assumed_attacker_count

_NOT_SELECTED = Verdict("left_out", "Another site's update lay closer to its neighbours.")


def select_krum(attackers: int | None, submissions: Submissions) -> Decision:
    updates = submissions.updates
    # An absent site is a neighbour at zero, but no candidate: zero would always have the lowest score.
    distances = compute_squared_distances(np.pad(updates, ((0, submissions.absent), (0, 0))))[: len(updates)]
    neighbour_count = max(distances.shape[1] - get_assumed_attacker_count(submissions, attackers) - 2, 1)
    scores = np.sort(distances, axis=1)[:, 1 : neighbour_count + 1].sum(axis=1)
    # Ties are averaged. Duplicates tie, as do the closest two when only one neighbour counts.
    best = np.isclose(scores, scores.min(), rtol=1e-9, atol=0)
    verdicts = [Verdict("used") if is_best else _NOT_SELECTED for is_best in best]
    return Decision(updates[best].mean(axis=0), dict(zip(submissions.sites, verdicts, strict=True)))
