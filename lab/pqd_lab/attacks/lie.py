"""A Little Is Enough (Baruch et al., 2019): the honest mean, minus `_Z_SCORE` standard deviations."""

from pqd_lab.attacks.scene import Scene
from pqd_shared.arrays import Vector

_Z_SCORE = 1.5  # As in FLAegis's code. The original formula gives almost 0 for ten sites.


def run_lie(scene: Scene) -> dict[str, Vector]:
    return scene.all_send(scene.seen.mean(axis=0) - _Z_SCORE * scene.seen.std(axis=0))
