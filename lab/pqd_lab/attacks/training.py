"""How an attacker trains on poisoned rows."""

import numpy as np

from pqd_shared.arrays import Dataset, Vector
from pqd_shared.learning.local import STEPS, get_learning_rate, run_local_training
from pqd_shared.learning.paper import train_in_order
from pqd_shared.learning.task import Task

_BATCH_SIZE = 32
_CONSTANT_LEARNING_RATE = 1e-3  # Attackers need not follow the recipe's decaying schedule.


def train_without_augmentation(task: Task, data: Dataset) -> Vector:
    """Train with the recipe's steps and learning rate, but without its generated windows."""
    if task.recipe == "paper":
        return run_local_training(task, data)
    return train_steps(task, data, STEPS, get_learning_rate(task))


def train_steps(
    task: Task, data: Dataset, steps: int, learning_rate: float = _CONSTANT_LEARNING_RATE
) -> Vector:
    """Run `steps` steps of Adam on `data` alone, and return the update."""
    rows = np.resize(np.random.default_rng(task.seed).permutation(len(data)), steps * _BATCH_SIZE)
    return train_in_order(task, data[rows], learning_rate, _BATCH_SIZE)
