"""The interface of an attack: its input, `Scene`, and its type, `Attack`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pqd_coordinator.decisions import Verdict
from pqd_shared.arrays import Dataset, Updates, Vector
from pqd_shared.learning.local import run_local_training
from pqd_shared.learning.task import Task, Trainer


@dataclass(frozen=True)
class Scene:
    """The attack context of one round, which has at least one attacker."""

    tasks: Mapping[str, Task]  # By attacker. They differ only in the seed.
    data: Mapping[str, Dataset]  # By attacker.
    honest: Updates | None  # The other sites' updates, or None where the attackers cannot see them.
    share: float  # The attackers' weight in a mean by sample count.
    rounds: int  # The run's total round count.
    verdicts: Sequence[Mapping[str, Verdict]] = ()  # On the attackers, for each round so far.
    absent: int = 0  # The number of honest sites that miss this round.

    @property
    def task(self) -> Task:
        """One attacker's task, for the common fields: network, base, recipe, round and progress."""
        return next(iter(self.tasks.values()))

    @cached_property
    def seen(self) -> Updates:
        """The observed updates: `honest`, or if that is None, the attackers' own honest updates."""
        return np.stack(list(self.train(run_local_training).values())) if self.honest is None else self.honest

    def train(self, trainer: Trainer) -> dict[str, Vector]:
        """Return each attacker's update from running `trainer` on its task and data."""
        return {site: trainer(task, self.data[site]) for site, task in self.tasks.items()}

    def all_send(self, update: Vector) -> dict[str, Vector]:
        """Return `update` for every attacker."""
        return dict.fromkeys(self.tasks, update)


# Returns the poisoned updates by site. An attacker that it leaves out trains honestly in this round.
Attack = Callable[[Scene], Mapping[str, Vector]]
