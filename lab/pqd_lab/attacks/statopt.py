"""Static optimisation (Fang et al., 2020): move every weight the same distance against the honest mean."""

import numpy as np

from pqd_lab.attacks.scene import Scene
from pqd_shared.arrays import Vector

_SCALE = 2.0  # Times an honest update's root mean square. FLAegis leaves it to the attacker.


def run_statopt(scene: Scene) -> dict[str, Vector]:
    gamma = _SCALE * np.sqrt(np.mean(scene.seen**2))
    return scene.all_send(-gamma * np.sign(scene.seen.mean(axis=0)))
