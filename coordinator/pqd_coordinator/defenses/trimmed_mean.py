"""Coordinate-wise trimmed mean (Yin et al., 2018), for an assumed number of attackers."""

from pqd_coordinator.decisions import Submissions
from pqd_coordinator.defenses.order_statistics import reduce_sorted
from pqd_shared.arrays import Vector

_ASSUMED_PERCENT = 40  # The most that the threat model allows.


def get_assumed_attacker_count(submissions: Submissions, attackers: int | None) -> int:
    """Return `attackers` or its default, limited to fewer than half of the participants."""
    participant_count = len(submissions.sites) + submissions.absent
    default = participant_count * _ASSUMED_PERCENT // 100
    return min(default if attackers is None else attackers, (participant_count - 1) // 2)


def compute_trimmed_mean(attackers: int | None, submissions: Submissions) -> Vector:
    trim_count = get_assumed_attacker_count(submissions, attackers)
    return reduce_sorted(
        submissions, lambda ordered: ordered[trim_count : len(ordered) - trim_count].mean(axis=0)
    )
