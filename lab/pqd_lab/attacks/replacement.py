"""Model replacement (Bagdasaryan et al., 2020), as in the first paper's equations 8 and 9."""

from pqd_lab.attacks.scene import Scene
from pqd_shared.arrays import Vector
from pqd_shared.learning.task import Trainer


def replace_model(scene: Scene, trainer: Trainer) -> dict[str, Vector]:
    """Scale the updates of `trainer` by 1 / `scene.share`, so that the mean equals them.

    Attackers that observe the honest updates also subtract those updates' contribution to the mean.
    """
    honest_part = 0 if scene.honest is None else (1 - scene.share) * scene.honest.mean(axis=0)
    return {site: (update - honest_part) / scene.share for site, update in scene.train(trainer).items()}
