"""The recipe of the pretrained weights: hard-example mining on generated windows alone."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from pqd_lab.training import Progress, run_annealed_training
from pqd_shared.arrays import Dataset, Vector
from pqd_shared.learning.backends import load_backend
from pqd_shared.learning.batches import Batch, BatchComposition, iter_field_batches
from pqd_shared.model.classes import CLASSES
from pqd_shared.model.classifier import Classifier
from pqd_shared.model.registry import load_network
from pqd_shared.synthesis.windows import generate_ideal_windows

PRETRAINING_STEPS = 120_000
_PEAK_RATE, _RESUMED_PEAK_RATE = 8e-3, 1.2e-3
_LABELLED_ROWS = 236
_STEPS_PER_SEARCH = 30
_SEARCH_COMPOSITION = BatchComposition(local=0, generated=15_000, adversarial=20 * _STEPS_PER_SEARCH)
_EASY_PRIORITY = 0.2  # Added to a priority that reaches 1 when the top probability is 0.75 or less.
# Low-amplitude noiseless disturbances are learnable, but too rare in ordinary batches.
_SEARCHED_IDEAL_WINDOWS, _IDEAL_PRIORITY = 9_000, 3


def pretrain_weights(
    network: str, seed: int, progress: Progress, steps: int = PRETRAINING_STEPS, start: Vector | None = None
) -> Vector:
    """Return weights trained on generated windows alone, from `start` or else from random weights."""
    weights = load_backend(network).create_random_weights(seed) if start is None else start.astype(np.float32)
    batches = islice(_mine_hard_examples(network, weights, np.random.default_rng(seed)), steps)
    peak_rate = _PEAK_RATE if start is None else _RESUMED_PEAK_RATE
    run_annealed_training(network, weights, batches, steps, peak_rate, progress)
    return weights


def _mine_hard_examples(network: str, weights: Vector, rng: np.random.Generator) -> Iterator[Batch]:
    """Yield batches that oversample the low-confidence windows of `weights`, updated by the caller."""
    while True:
        (pool,) = iter_field_batches(Dataset.join([]), _SEARCH_COMPOSITION, 1, rng)
        ideal = generate_ideal_windows(rng.integers(len(CLASSES), size=_SEARCHED_IDEAL_WINDOWS), rng)
        candidates = Dataset.join([Dataset(pool.windows[: len(pool.labels)], pool.labels), ideal])
        classifier = Classifier(load_network(network).export(weights))
        probabilities = classifier.predict_probabilities(candidates.windows)
        # The priorities do not depend on the labels, so sampling does not bias the class posteriors.
        priorities = np.clip(4 * (1 - probabilities.max(axis=1)), 0, 1).astype(float)
        priorities[: len(pool.labels)] += _EASY_PRIORITY
        priorities[len(pool.labels) :] *= _IDEAL_PRIORITY
        shape = _STEPS_PER_SEARCH, _LABELLED_ROWS
        step_rows = rng.choice(len(candidates), shape, p=priorities / priorities.sum())
        step_examples = np.split(pool.windows[len(pool.labels) :], _STEPS_PER_SEARCH)
        step_margins = np.split(pool.margins, _STEPS_PER_SEARCH)
        for rows, examples, margins in zip(step_rows, step_examples, step_margins, strict=True):
            windows = np.concatenate([candidates.windows[rows], examples])
            yield Batch(windows, candidates.labels[rows], pool.log_prior, margins)
