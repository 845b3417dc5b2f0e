"""Classification metrics. Rates are macro-averaged, one class against the rest, as fractions."""

from dataclasses import dataclass

import numpy as np

from pqd_shared.arrays import Labels
from pqd_shared.model.classes import CLASSES, HEALTHY


@dataclass(frozen=True)
class Metrics:
    accuracy: float
    recall: dict[str, float]  # By class, for the classes that were tested.
    macro_recall: float
    precision: float
    f1: float
    false_alarm: float
    hd: float  # The first paper's "highest difference": accuracy minus false alarms.
    healthy_called_disturbed: float | None  # None when the test has no such windows.
    disturbed_called_healthy: float | None


def compute_metrics(truth: Labels, predicted: Labels) -> Metrics:
    confusion = np.zeros((len(CLASSES), len(CLASSES)), int)
    np.add.at(confusion, (truth, predicted), 1)
    tested = np.flatnonzero(confusion.sum(axis=1))
    correct, actual, assigned = np.array([np.diag(confusion), confusion.sum(1), confusion.sum(0)])[:, tested]
    accuracy = float(correct.sum() / len(truth))
    false_alarm = float(np.mean((assigned - correct) / np.maximum(len(truth) - actual, 1)))
    flagged = predicted != HEALTHY
    false_alarms, misses = flagged[truth == HEALTHY], ~flagged[truth != HEALTHY]
    return Metrics(
        accuracy=accuracy,
        recall={CLASSES[label]: float(rate) for label, rate in zip(tested, correct / actual, strict=True)},
        macro_recall=float(np.mean(correct / actual)),
        precision=float(np.mean(correct / np.maximum(assigned, 1))),
        f1=float(np.mean(2 * correct / (actual + assigned))),
        false_alarm=false_alarm,
        hd=accuracy - false_alarm,
        healthy_called_disturbed=float(false_alarms.mean()) if len(false_alarms) else None,
        disturbed_called_healthy=float(misses.mean()) if len(misses) else None,
    )
