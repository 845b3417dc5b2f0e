"""The validation gate: rejects a candidate that scores far below the best model on generated windows."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np

from pqd_shared.arrays import Dataset, Vector
from pqd_shared.model.classes import CLASSES
from pqd_shared.model.classifier import Classifier
from pqd_shared.model.metrics import compute_metrics
from pqd_shared.model.registry import Network
from pqd_shared.synthesis.windows import generate_windows, make_balanced_labels

_WINDOWS_PER_CLASS = 100
# Training on field data lowers validation accuracy slightly, and recall is noisy at this size.
ACCURACY_TOLERANCE = 0.05
RECALL_TOLERANCE = 0.25
# Below this accuracy the recall of each class still fluctuates, so only accuracy is checked.
_CONVERGED_ACCURACY = 0.85
_UNCONVERGED_TOLERANCE = 0.2


@dataclass(frozen=True)
class ValidationMetrics:
    accuracy: float
    recall: dict[str, float]

    def to_json(self) -> dict[str, object]:
        return {"accuracy": self.accuracy, "recall": self.recall}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(accuracy=stored["accuracy"], recall=stored["recall"])


@cache
def _generate_validation_set() -> Dataset:
    return generate_windows(make_balanced_labels(_WINDOWS_PER_CLASS), np.random.default_rng(0))


def compute_validation_digest() -> str:
    """Identify the validation set. `ValidationMetrics` are comparable only under the same digest."""
    return hashlib.sha256(_generate_validation_set().windows.tobytes()).hexdigest()


def evaluate_model(network: Network, weights: Vector) -> ValidationMetrics | None:
    """Score `weights` on the validation set. Return None if any output is not finite."""
    dataset = _generate_validation_set()
    probabilities = Classifier(network.export(weights)).predict_probabilities(dataset.windows)
    if not np.isfinite(probabilities).all():
        return None
    metrics = compute_metrics(dataset.labels, probabilities.argmax(axis=1))
    return ValidationMetrics(metrics.accuracy, metrics.recall)


def get_rejection_reason(candidate: ValidationMetrics | None, best: ValidationMetrics | None) -> str | None:
    """Return why `candidate` must not be published, or None. `best` is the most accurate model so far."""
    if candidate is None:
        return "its outputs are not finite"
    if best is None:
        return None
    is_converged = best.accuracy >= _CONVERGED_ACCURACY
    tolerance = ACCURACY_TOLERANCE if is_converged else _UNCONVERGED_TOLERANCE
    if candidate.accuracy < best.accuracy - tolerance:
        return f"it scores {candidate.accuracy:.1%} on generated windows; the best had {best.accuracy:.1%}"
    worst = min(CLASSES, key=lambda name: candidate.recall[name] - best.recall[name])
    if is_converged and candidate.recall[worst] < best.recall[worst] - RECALL_TOLERANCE:
        return (
            f"its recall of {worst} is {candidate.recall[worst]:.0%}; the best had {best.recall[worst]:.0%}"
        )
    return None
