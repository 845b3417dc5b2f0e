"""Mimic (Karimireddy et al., 2022): copy the honest update furthest along the first principal component."""

import numpy as np

from pqd_coordinator.defenses.distances import compute_principal_components
from pqd_lab.attacks.scene import Scene
from pqd_shared.arrays import Vector


def run_mimic(scene: Scene) -> dict[str, Vector]:
    return scene.all_send(scene.seen[np.abs(compute_principal_components(scene.seen, 1)).argmax()])
