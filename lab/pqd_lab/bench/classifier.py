"""The classifier's accuracy on the held-out test set, on a data set with noise, and on field recordings."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pqd_lab.bench.circuit_windows import simulate_test_set
from pqd_lab.bench.monitor import load_healthy_field_windows
from pqd_shared.arrays import Dataset
from pqd_shared.model.classes import HEALTHY
from pqd_shared.model.classifier import Classifier
from pqd_shared.model.metrics import compute_metrics
from pqd_shared.synthesis.windows import add_noise
from pqd_shared.tables.window_files import read_data_directory

_NOISE_LEVELS_DB = 40, 30


@dataclass(frozen=True)
class Score:
    name: str
    description: str
    window_count: int
    accuracy: float
    recall: dict[str, float]  # By class name.

    def to_json(self) -> dict[str, object]:
        metrics = {"accuracy": self.accuracy, "recall": self.recall}
        return {"name": self.name, "windows": self.window_count, **metrics}

    def format_text(self) -> str:
        error_count = round(self.window_count * (1 - self.accuracy))
        text = f"{self.description}: {self.accuracy:.2%} ({error_count:,} of {self.window_count:,} wrong)"
        lowest = sorted(self.recall, key=self.recall.__getitem__)[:3]
        recalls = ", ".join(f"{name} {self.recall[name]:.1%}" for name in lowest)
        return f"{text}\n    lowest recall: {recalls}" if len(lowest) > 1 else text


def score_classifier(
    classifier: Classifier, per_class: int, data_directory: Path | None, rte_directory: Path | None
) -> Iterator[Score]:
    """Yield the score on `per_class` simulated windows of each class, then on each directory's windows."""

    def score_dataset(name: str, description: str, data: Dataset) -> Score:
        metrics = compute_metrics(data.labels, classifier.predict_labels(data.windows))
        return Score(name, description, len(data), metrics.accuracy, metrics.recall)

    yield score_dataset("circuits", "Simulated circuits", simulate_test_set(per_class))
    if data_directory:
        data = read_data_directory(data_directory)
        yield score_dataset("data", data_directory.name, data)
        for snr_db in _NOISE_LEVELS_DB:
            noisy = Dataset(add_noise(data.windows, snr_db, np.random.default_rng(0)), data.labels)
            yield score_dataset(f"data_{snr_db}_db", f"{data_directory.name} at {snr_db} dB", noisy)
    if rte_directory:
        for rule in "shape", "RMS":
            windows = load_healthy_field_windows(rte_directory, classifier, by_shape=rule == "shape")
            healthy = Dataset(windows, np.full(len(windows), HEALTHY))
            yield score_dataset(f"rte_{rule.lower()}", f"RTE cycles of steady {rule} called healthy", healthy)
