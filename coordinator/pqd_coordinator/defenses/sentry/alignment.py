"""Checks on the cosines between updates. Honest updates are mostly local noise, so nearly orthogonal."""

from collections.abc import Collection, Iterator

import numpy as np

from pqd_coordinator.defenses.sentry.context import Anomaly, RoundContext
from pqd_shared.arrays import Floats, Labels

_OPPOSITION_MARGIN = 0.15  # Honest sites with novel data reach up to half of this negative cosine.
_DERIVED_MARGIN = 0.07
_DERIVED_REASON = "Its update looks made from the other sites' updates, not from data of its own."
# Derived updates rank highest, so with four of ten the median would be the top honest site's value.
_BASELINE_QUANTILE = 0.35
_MIN_DERIVED_CHECK_SITES = 5
_DUPLICATE_COSINE, _OVERSIZED_NORM = 0.95, 1.3  # A cosine, and a multiple of the median norm.
_ITERATIONS = 8  # Each iteration removes more sites in a large federation, to keep the cost quadratic.


def check_cosine_opposition(context: RoundContext) -> Iterator[Anomaly]:
    """Flag the updates that oppose the majority, worst first, since those lower the honest medians too."""
    remaining = np.arange(context.site_count)
    majority = (context.site_count + context.submissions.absent) // 2 + 1
    while (max_count := len(remaining) - majority) > 0:
        agreement = _compute_cosine_quantile(context, remaining, 0.5)
        limit = min(0, float(np.median(agreement))) - _OPPOSITION_MARGIN
        worst = np.argsort(agreement, kind="stable")[
            : min(max_count, 1 + context.site_count // (2 * _ITERATIONS))
        ]
        worst = worst[agreement[worst] < limit]
        if not len(worst):
            return
        for site in remaining[worst]:
            yield Anomaly(int(site), "Its update undoes what most other sites learned.")
        remaining = np.delete(remaining, worst)


def check_derived_update(context: RoundContext, flagged: Collection[int]) -> Iterator[Anomaly]:
    """Flag an update that is more similar to the others than they are to each other, as their mean is."""
    remaining = np.setdiff1d(np.arange(context.site_count), list(flagged))
    missing_count = context.submissions.absent + len(flagged)
    if len(remaining) < _MIN_DERIVED_CHECK_SITES or missing_count > context.site_count // 5:
        return  # With too few honest sites, the baseline may be a colluder's value or noise.
    similarity = _compute_cosine_quantile(context, remaining, 0.25)
    baseline = max(0, float(np.quantile(similarity, _BASELINE_QUANTILE)))
    for site in remaining[similarity > 1.3 * baseline + _DERIVED_MARGIN]:
        yield Anomaly(int(site), _DERIVED_REASON)


def check_duplicates(context: RoundContext) -> Iterator[Anomaly]:
    """Flag oversized duplicates. Others only share a vote, because the original may be an honest update."""
    has_duplicate = (context.cosines > _DUPLICATE_COSINE).sum(axis=1) > 1
    for site in np.flatnonzero(has_duplicate & (context.norms > _OVERSIZED_NORM * context.median_norm)):
        yield Anomaly(int(site), "It sent the same oversized update as another site.")


def _compute_cosine_quantile(context: RoundContext, sites: Labels, quantile: float) -> Floats:
    """Return `quantile` of each site's cosines with the other `sites`. An absent site adds a cosine of 0."""
    others = context.cosines[np.ix_(sites, sites)][~np.eye(len(sites), dtype=bool)].reshape(len(sites), -1)
    padded = np.pad(others, ((0, 0), (0, context.submissions.absent)))
    values: Floats = np.quantile(padded, quantile, axis=1)
    return values
