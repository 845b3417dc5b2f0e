"""Composition of a defense from an optional update filter and an aggregation rule."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from pqd_coordinator.decisions import Decision, Memory, Submissions, Verdict
from pqd_coordinator.defenses.median import compute_median
from pqd_shared.arrays import Mask, Updates, Vector

_MIN_SITES = 3  # An outlier is undefined among fewer.


@dataclass(frozen=True)
class FilterResult:
    dropped: Mask
    reason: str
    memory: Memory = field(default_factory=dict)
    transformed_updates: Updates | None = None  # From a filter that also alters the updates.


Filter = Callable[[Submissions], FilterResult]
Rule = Callable[[Submissions], Vector]


@dataclass(frozen=True)
class FilteredAggregator:
    aggregate: Rule
    update_filter: Filter | None = None

    def __call__(self, submissions: Submissions) -> Decision:
        all_used = dict.fromkeys(submissions.sites, Verdict("used"))
        if self.update_filter is None or not _can_filter(submissions):
            return Decision(self.aggregate(submissions), all_used, submissions.memory)
        result = self.update_filter(submissions)
        is_kept = ~result.dropped
        has_majority = 2 * is_kept.sum() > len(is_kept) + submissions.absent
        if not is_kept.any() or (submissions.absent and not has_majority):
            # The kept updates are no majority of the participants, so they may be the attackers'.
            return Decision(compute_median(submissions), all_used, submissions.memory)
        dropped_sites = compress(submissions.sites, result.dropped)
        accused = dict.fromkeys(dropped_sites, Verdict("accused", result.reason))
        updates = submissions.updates if result.transformed_updates is None else result.transformed_updates
        sites = tuple(compress(submissions.sites, is_kept))
        filtered = replace(
            submissions, sites=sites, updates=updates[is_kept], samples=submissions.samples[is_kept]
        )
        return Decision(self.aggregate(filtered), all_used | accused, result.memory)


def _can_filter(submissions: Submissions) -> bool:
    first, *others = submissions.updates
    return len(submissions.sites) >= _MIN_SITES and not all(np.array_equal(first, other) for other in others)
