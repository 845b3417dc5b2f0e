"""Inner product manipulation (Xie et al., 2020): the honest mean, reversed."""

import numpy as np

from pqd_lab.attacks.scene import Scene
from pqd_shared.arrays import Vector

_SCALE = 3.0  # Reverses the mean of all updates if more than a quarter of the sites attack.
_NOISE_RATIO = 0.5  # Of each weight's honest standard deviation, so that the updates are not duplicates.


def run_ipm(scene: Scene) -> dict[str, Vector]:
    mean, std = scene.seen.mean(axis=0), scene.seen.std(axis=0)
    rngs = {site: np.random.default_rng(task.seed) for site, task in scene.tasks.items()}
    noise = {site: rng.standard_normal(len(mean), np.float32) for site, rng in rngs.items()}
    return {site: _NOISE_RATIO * std * noise[site] - _SCALE * mean for site in scene.tasks}
