"""The `paper` recipe: Adam on the local rows alone, with no noise and no generated windows."""

import numpy as np

from pqd_shared.arrays import Dataset, Vector
from pqd_shared.learning.backends import load_backend
from pqd_shared.learning.batches import Batch
from pqd_shared.learning.optimizers import Adam
from pqd_shared.learning.task import Task

# The paper gives neither. They were chosen on a part of the training split.
BATCH_SIZE = 32
_ROUND_RATE = 6e-3  # In the first round. It falls to a tenth by the last.


def train_paper_round(task: Task, data: Dataset) -> Vector:
    """Return the change to `task.base` from one shuffled epoch over `data`."""
    shuffled = data[np.random.default_rng(task.seed).permutation(len(data))]
    return train_in_order(task, shuffled, _ROUND_RATE * (1 - 0.9 * task.progress), BATCH_SIZE)


def train_in_order(task: Task, data: Dataset, rate: float, batch_size: int) -> Vector:
    """Return the change to `task.base` from one epoch of a new Adam optimizer over `data`, unshuffled."""
    weights = task.base.astype(np.float32)
    run_epoch(task.network, weights, Adam(weights), rate, data, batch_size)
    update: Vector = weights - task.base
    return update


def run_epoch(
    network: str, weights: Vector, optimizer: Adam, rate: float, data: Dataset, batch_size: int
) -> None:
    backend = load_backend(network)
    for start in range(0, len(data), batch_size):
        batch = Batch.from_dataset(data[start : start + batch_size])
        optimizer.apply_gradient(backend.compute_loss_gradient(weights, batch), rate)
