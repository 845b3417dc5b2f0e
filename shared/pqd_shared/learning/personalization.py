"""A site's personalized model: the global model, fine-tuned on the windows that it misclassifies."""

import numpy as np

from pqd_shared.arrays import Dataset, Vector
from pqd_shared.learning.backends import load_backend
from pqd_shared.learning.batches import BatchComposition, iter_field_batches
from pqd_shared.learning.optimizers import Adam
from pqd_shared.model.classes import WINDOW_SAMPLES
from pqd_shared.model.classifier import Classifier
from pqd_shared.model.registry import load_network

# Mostly generated windows, which prevents catastrophic forgetting.
_COMPOSITION = BatchComposition(local=32, generated=40, adversarial=8)
_STEPS = 150
_RATES = (1e-3, 2e-3, 4e-3)  # Run in order until the accuracy on the corrections is `_MIN_ACCURACY`.
_MIN_ACCURACY = 0.98


def fine_tune(network: str, base: Vector, corrections: Dataset, local_data: Dataset) -> Vector:
    """Return `base` trained on `corrections`, oversampled to the size of `local_data`, and on that data."""
    rng = np.random.default_rng(0)
    oversampled = _oversample_windows(corrections, max(len(local_data), len(corrections)), rng)
    data = Dataset.join([oversampled, local_data])
    backend, weights = load_backend(network), base.astype(np.float32)
    optimizer = Adam(weights)
    for rate in _RATES:
        for step, batch in enumerate(iter_field_batches(data, _COMPOSITION, _STEPS, rng)):
            gradient = backend.compute_loss_gradient(weights, batch)
            optimizer.apply_gradient(gradient, rate * min((step + 1) / 10, 1 - step / _STEPS))
        classifier = Classifier(load_network(network).export(weights), _COMPOSITION.local)
        if np.mean(classifier.predict_labels(corrections.windows) == corrections.labels) >= _MIN_ACCURACY:
            break
    return weights


def _oversample_windows(corrections: Dataset, count: int, rng: np.random.Generator) -> Dataset:
    """Return `count` rows of `corrections`, most with a random circular shift, for phase invariance."""
    rows = corrections[np.resize(rng.permutation(len(corrections)), count)]
    shifts = rng.integers(WINDOW_SAMPLES, size=(count, 1))
    shifts[: max(len(corrections), count // 4)] = 0
    samples = (shifts + np.arange(WINDOW_SAMPLES)) % WINDOW_SAMPLES
    return Dataset(np.take_along_axis(rows.windows, samples, axis=1), rows.labels)
