"""On-off: train honestly at first, then replace the model intermittently, so that reputation can recover."""

from pqd_lab.attacks.label_flip import flip_labels
from pqd_lab.attacks.replacement import replace_model
from pqd_lab.attacks.scene import Scene
from pqd_lab.attacks.training import train_steps
from pqd_shared.arrays import Vector

_HONEST_FRACTION = 0.4  # Of the rounds, at the start.
_ON_ROUNDS, _OFF_ROUNDS = 2, 3
_STEPS = 30  # Enough to corrupt the model within `_ON_ROUNDS`.


def run_on_off(scene: Scene) -> dict[str, Vector]:
    # Counted from the last round, so that the run ends with an attack and the model cannot recover.
    is_off = (scene.rounds - scene.task.round) % (_ON_ROUNDS + _OFF_ROUNDS) >= _ON_ROUNDS
    if is_off or scene.task.round <= _HONEST_FRACTION * scene.rounds:
        return {}
    return replace_model(scene, lambda task, data: train_steps(task, flip_labels(data), _STEPS))
