"""The first paper's attack 2: every row gets a random class."""

import numpy as np

from pqd_lab.attacks.training import train_without_augmentation
from pqd_shared.arrays import Dataset, Vector
from pqd_shared.learning.task import Task
from pqd_shared.model.classes import CLASSES


def train_random_labels(task: Task, data: Dataset) -> Vector:
    labels = np.random.default_rng([task.seed, 1]).integers(len(CLASSES), size=len(data))
    return train_without_augmentation(task, Dataset(data.windows, labels))
