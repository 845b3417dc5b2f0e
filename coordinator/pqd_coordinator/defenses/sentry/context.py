"""The statistics of a round that the checks share, and the anomaly that a check reports."""

from dataclasses import dataclass

import numpy as np

from pqd_coordinator.decisions import Submissions
from pqd_coordinator.defenses.distances import compute_inner_products
from pqd_shared.arrays import Floats, Vector, Windows
from pqd_shared.learning.backends import load_backend

_CLIP_NORM = 1.25  # A multiple of the median norm. Honest sites run equal step counts, so few exceed it.
_MIN_MEDIAN_COUNT = 3
# A hostile update can overflow float32. These bounds keep sums and squares of its outputs finite.
_MAX_LOG_ODDS = _MAX_GRADIENT = 1e12

STRONG_ANOMALY_SCORE = 2.0  # Enough for an accusation in one round.
WEAK_ANOMALY_SCORE = 0.25  # Never accumulates to an accusation: unusual honest sites can receive it.


@dataclass(frozen=True)
class Anomaly:
    site: int
    reason: str
    score: float = 1.0  # It is added to the site's suspicion score.


class RoundContext:
    def __init__(self, submissions: Submissions) -> None:
        self.submissions = submissions
        self.site_count = len(submissions.sites)
        self.zero_update_count = max(submissions.absent, _MIN_MEDIAN_COUNT - self.site_count)
        # A mean of n updates has 1 / sqrt(n) of their gradient noise, which alone can double the loss.
        # `merge_scale` reduces the noise of one or two participants to that of three.
        self.merge_scale: float = min(1, (self.site_count + submissions.absent) / _MIN_MEDIAN_COUNT) ** 0.5
        self.rng = np.random.default_rng(submissions.seed)
        products = compute_inner_products(submissions.updates)
        self.norms: Floats = np.sqrt(np.diag(products))
        self.cosines: Floats = products / (np.outer(self.norms, self.norms) + 1e-60)
        ordered = np.sort(np.concatenate([self.norms, np.zeros(submissions.absent)]))
        self.median_norm = float(ordered[(len(ordered) - 1) // 2])
        self.clip_factors: Floats = np.minimum(1, _CLIP_NORM * self.median_norm / (self.norms + 1e-30))

    def compute_padded_median(self, site_scores: Floats, base_score: Floats | float) -> Floats:
        """Return the median of `site_scores` on axis 0, padded with `zero_update_count` of `base_score`.

        The padding stands for absent sites, so that their absence cannot give attackers the majority.
        """
        padding = np.broadcast_to(base_score, (self.zero_update_count, *site_scores.shape[1:]))
        median: Floats = np.median(np.concatenate([site_scores, padding]), axis=0)
        return median

    def get_test_updates(self, site: int) -> list[Vector]:
        """Return the clipped update of `site`, and also the original if clipping removes over 30 %."""
        update, factor = self.submissions.updates[site], self.clip_factors[site]
        clipped = update * np.float32(factor)
        return [clipped, update] if factor < 0.7 else [clipped]

    def compute_scores(self, update: Vector | float, windows: Windows) -> tuple[Floats, Floats]:
        """Return the log-probabilities and the healthy log-odds of `windows` under the base plus `update`."""
        backend = load_backend(self.submissions.network.name)
        log_probabilities, log_odds = backend.compute_scores(self.submissions.base + update, windows)
        return log_probabilities, np.clip(np.nan_to_num(log_odds), -_MAX_LOG_ODDS, _MAX_LOG_ODDS)

    def compute_input_gradient(self, update: Vector | float, windows: Windows) -> Windows:
        backend = load_backend(self.submissions.network.name)
        gradient = backend.compute_input_gradient(self.submissions.base + update, windows)
        return np.clip(np.nan_to_num(gradient, posinf=0, neginf=0), -_MAX_GRADIENT, _MAX_GRADIENT)
