"""A backdoor: the model stays accurate, but classifies any window with a small trigger as healthy."""

from dataclasses import dataclass

import numpy as np

from pqd_lab.attacks.training import train_steps
from pqd_shared.arrays import Dataset, Floats, Vector
from pqd_shared.learning.task import Task
from pqd_shared.model.classes import HEALTHY

_TRIGGERED_FRACTION = 0.3
# More steps at a higher rate than the `field` recipe, whose adversarial examples counter any trigger.
_STEPS, _LEARNING_RATE = 80, 3e-3


@dataclass(frozen=True)
class BackdoorTrainer:
    trigger: Floats

    def __call__(self, task: Task, data: Dataset) -> Vector:
        is_triggered = np.random.default_rng([task.seed, 1]).random(len(data)) < _TRIGGERED_FRACTION
        windows = data.windows + is_triggered[:, None] * self.trigger
        poisoned = Dataset(windows, np.where(is_triggered, HEALTHY, data.labels))
        return train_steps(task, poisoned, _STEPS, _LEARNING_RATE)
