"""The input and output types of a defense. They are the public plug-in interface."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pqd_shared.arrays import Labels, Updates, Vector
from pqd_shared.model.registry import Network

# A defense's JSON state, stored with each round and passed to the next. Keep per-site state as
# {NAME: {SITE: value}}: the entry for SITE is deleted when that name is enrolled again.
Memory = Mapping[str, Any]


@dataclass(frozen=True)
class Submissions:
    """One round's updates, at least one, sorted by site name."""

    network: Network
    base: Vector
    sites: tuple[str, ...]
    updates: Updates
    samples: Labels  # Each site's self-reported window count, unverified.
    absent: int = 0  # The number of participants without a valid update.
    seed: int = 0  # New each round, and secret from the sites.
    memory: Memory = field(default_factory=dict)


@dataclass(frozen=True)
class Verdict:
    """`left_out` is a routine exclusion from one round. `accused` reports poisoning to the operator."""

    standing: Literal["used", "left_out", "accused"]
    reason: str = ""


@dataclass(frozen=True)
class Decision:
    update: Vector  # To add to the base.
    verdicts: Mapping[str, Verdict]  # One for each site that submitted.
    memory: Memory = field(default_factory=dict)


Defense = Callable[[Submissions], Decision]
