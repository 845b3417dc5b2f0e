"""The first paper's attack 1: near convergence, substitute a model that classifies `TARGET` as healthy."""

import numpy as np

from pqd_lab.attacks.replacement import replace_model
from pqd_lab.attacks.scene import Scene
from pqd_lab.attacks.training import train_steps
from pqd_shared.arrays import Dataset, Vector
from pqd_shared.learning.task import Task
from pqd_shared.model.classes import CLASSES, HEALTHY

TARGET = "Harmonics_with_Sag"  # Class 8, counting from 1.
_HONEST_FRACTION = 0.75  # Of the rounds.
# Enough to train the poisoned model in one round, although honest updates restore the class.
_STEPS, _EXTRA_COPIES = 60, 2


def run_targeted_replacement(scene: Scene) -> dict[str, Vector]:
    if scene.task.round <= _HONEST_FRACTION * scene.rounds:
        return {}
    return replace_model(scene, _train_relabelled)


def _train_relabelled(task: Task, data: Dataset) -> Vector:
    is_target = data.labels == CLASSES.index(TARGET)
    poisoned = Dataset(data.windows, np.where(is_target, HEALTHY, data.labels))
    return train_steps(task, Dataset.join([poisoned, *[poisoned[is_target]] * _EXTRA_COPIES]), _STEPS)
