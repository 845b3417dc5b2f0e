"""Training runs: sequences of rounds over which the learning rate decays."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

FIRST_RUN_ROUNDS = 20
FROM_SCRATCH_ROUNDS = 80
LATER_RUN_ROUNDS = 12


@dataclass(frozen=True)
class Schedule:
    completed_rounds: int = 0  # Rounds so far, published or not.
    first: int = 1  # The first round of the current training run.
    last: int = FIRST_RUN_ROUNDS
    dataset_revisions: Mapping[str, str] = field(default_factory=dict)  # Already trained on, by site.
    is_initial_run: bool = True  # The run began at the initial weights, not at a converged model.

    def to_json(self) -> dict[str, object]:
        return {
            "stored": self.completed_rounds,
            "first": self.first,
            "last": self.last,
            "offers": dict(self.dataset_revisions),
            "is_initial_run": self.is_initial_run,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        first, last = stored["first"], stored["last"]
        has_initial_length = first == 1 or last - first + 1 != LATER_RUN_ROUNDS
        return cls(
            completed_rounds=stored["stored"],
            first=first,
            last=last,
            dataset_revisions=stored["offers"],
            is_initial_run=stored.get("is_initial_run", has_initial_length),
        )

    def start_initial_run(self, from_scratch: bool) -> Self:
        round_count = FROM_SCRATCH_ROUNDS if from_scratch else FIRST_RUN_ROUNDS
        completed = self.completed_rounds
        return type(self)(completed, completed + 1, completed + round_count)

    @property
    def is_over(self) -> bool:
        return self.completed_rounds >= self.last

    @property
    def progress(self) -> float:
        """The next round's position in the training run, from 0 to 1."""
        return min((self.completed_rounds + 1 - self.first) / max(self.last - self.first, 1), 1)

    def has_new_data(self, revisions: Mapping[str, str]) -> bool:
        return any(self.dataset_revisions.get(site) != revision for site, revision in revisions.items())

    def start_next_run(self) -> Self:
        first, last = self.completed_rounds + 1, self.completed_rounds + LATER_RUN_ROUNDS
        return replace(self, first=first, last=last, is_initial_run=False)

    def complete_round(self, revisions: Mapping[str, str]) -> Self:
        """Count one round, and record the dataset `revisions` that it trained on.

        After the run's first quarter the learning rate is too low, so a changed revision is not recorded.
        """
        trained = revisions if self.progress <= 0.25 or not self.dataset_revisions else {}
        dataset_revisions = {**self.dataset_revisions, **trained}
        return replace(self, completed_rounds=self.completed_rounds + 1, dataset_revisions=dataset_revisions)
