"""Label flipping, as in FLAegis: each window is labelled with the next class."""

from pqd_lab.attacks.training import train_without_augmentation
from pqd_shared.arrays import Dataset, Vector
from pqd_shared.learning.task import Task
from pqd_shared.model.classes import CLASSES


def train_label_flip(task: Task, data: Dataset) -> Vector:
    return train_without_augmentation(task, flip_labels(data))


def flip_labels(data: Dataset) -> Dataset:
    return Dataset(data.windows, (data.labels + 1) % len(CLASSES))
