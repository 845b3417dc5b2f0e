"""The first paper's attack 4: each window is multiplied by one of `_FACTORS`, and keeps its label."""

import numpy as np

from pqd_lab.attacks.training import train_without_augmentation
from pqd_shared.arrays import Dataset, Vector
from pqd_shared.learning.task import Task

_FACTORS = np.array([0.25, 0.5, -0.3, -0.1], np.float32)


def train_feature_scaling(task: Task, data: Dataset) -> Vector:
    factors = np.random.default_rng([task.seed, 1]).choice(_FACTORS, (len(data), 1))
    return train_without_augmentation(task, Dataset(data.windows * factors, data.labels))
