"""The parameters of one round of local training."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pqd_shared.arrays import Dataset, Vector

# `field` adds noise and generated windows to the local rows. `paper` trains on the site's rows alone.
Recipe = Literal["field", "paper"]


@dataclass(frozen=True)
class Task:
    network: str
    base: Vector
    recipe: Recipe
    from_scratch: bool
    round: int
    progress: float  # From 0 in the first round of a run to 1 in its last.
    seed: int


Trainer = Callable[[Task, Dataset], Vector]  # Returns the change to the base.
