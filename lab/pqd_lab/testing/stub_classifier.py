"""A classifier that needs no model."""

import numpy as np

from pqd_shared.arrays import Floats, Windows
from pqd_shared.model.classes import CLASSES, HEALTHY
from pqd_shared.model.classifier import Classifier


class AlwaysHealthy(Classifier):
    """Predicts `HEALTHY` for every window: the worst case of a poisoned model."""

    def __init__(self) -> None:
        pass

    def predict_probabilities(self, windows: Windows) -> Floats:
        return np.eye(len(CLASSES), dtype=np.float32)[np.full(len(windows), HEALTHY)]
