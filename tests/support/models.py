"""Classifier metrics that several tests share."""

import numpy as np

from pqd_shared.model.classes import HEALTHY
from pqd_shared.synthesis.windows import add_noise, generate_ideal_windows


def measure_healthy_recall(classifier, snr_db):
    rng = np.random.default_rng(40)
    sines = add_noise(generate_ideal_windows(np.full(5000, HEALTHY), rng).windows, snr_db, rng)
    return np.mean(classifier.predict_labels(sines) == HEALTHY)
