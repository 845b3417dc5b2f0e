"""The batches of the `field` recipe: local windows, generated windows and adversarial examples.

An adversarial example is a disturbed window plus a small pattern. Its only target is "not healthy", which
counters a backdoor that hides a disturbance behind a trigger.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pqd_shared.arrays import Dataset, Floats, Labels, Windows
from pqd_shared.model.classes import CLASSES, DISTURBED_LABELS, HEALTHY
from pqd_shared.synthesis.windows import add_noise, generate_windows
from pqd_shared.synthesis.windows.patterns import compute_residuals, compute_severity, draw_patterns

# Real supplies are nearly always healthy, so ambiguous windows should be classified as healthy.
_GENERATED_PRIOR = np.where(np.arange(len(CLASSES)) == HEALTHY, 4, 1) / (len(CLASSES) + 3)
_NOISY_FRACTION = 0.25  # Of the local windows.
_NOISE_SEVERITY = 0.15  # The severity of noise at 34 dB.
_SINE_SEVERITY = 1e-4  # Below this severity a window is a sine to within rounding, whatever its label.
_ADVERSARIAL_MARGIN = 8.0  # Nats by which a severe adversarial example must be "not healthy".
_ADVERSARIAL_WEIGHT = 0.03  # Small, because the margin loss is much larger than the cross-entropy.
_CHUNK_WINDOWS = 8192  # Amortizes the generator's overhead per call.


@dataclass(frozen=True)
class BatchComposition:
    """The number of windows of each kind in one batch."""

    local: int
    generated: int
    adversarial: int


@dataclass(frozen=True)
class Batch:
    windows: Windows  # The labelled windows, then the adversarial examples.
    labels: Labels
    log_prior: Floats  # Added to the logits, so that the model does not learn a site's class frequencies.
    margins: Floats  # One for each adversarial example.

    @classmethod
    def from_dataset(cls, data: Dataset) -> Self:
        """Return a batch whose loss is the plain mean cross-entropy on `data`."""
        return cls(data.windows, data.labels, np.zeros(len(CLASSES), np.float32), np.empty(0, np.float32))

    def to_loss_inputs(self) -> dict[str, Floats]:
        """Return the arguments of `objectives.compute_loss`. Each row has weight in one term only."""
        row_count, label_count = len(self.windows), len(self.labels)
        targets = np.zeros((row_count, len(CLASSES)), np.float32)
        targets[np.arange(label_count), self.labels] = 1 / max(label_count, 1)
        margins, margin_weights = np.zeros((2, row_count), np.float32)
        margins[label_count:] = self.margins
        margin_weights[label_count:] = _ADVERSARIAL_WEIGHT / max(len(self.margins), 1)
        return {
            "windows": self.windows,
            "targets": targets,
            "log_prior": np.asarray(self.log_prior),
            "margins": margins,
            "margin_weights": margin_weights,
        }


def iter_field_batches(
    data: Dataset, composition: BatchComposition, step_count: int, rng: np.random.Generator
) -> Iterator[Batch]:
    """Yield `step_count` batches whose local windows are sampled from `data`."""
    is_sine = compute_severity(data.windows) < _SINE_SEVERITY
    data = Dataset(data.windows, np.where(is_sine, HEALTHY, data.labels))
    local, generated, adversarial = composition.local, composition.generated, composition.adversarial
    local_counts = np.bincount(data.labels, minlength=len(CLASSES)) * local / max(len(data), 1)
    log_prior = np.log(local_counts + generated / len(CLASSES) + 1e-3).astype(np.float32)
    healthy = data.windows[data.labels == HEALTHY]
    chunk_steps = max(_CHUNK_WINDOWS // (local + generated + adversarial), 1)
    for first_step in range(0, step_count, chunk_steps):
        count = min(chunk_steps, step_count - first_step)
        sampled = _sample_local_windows(data, count * local, rng)
        labels = rng.choice(len(CLASSES), count * generated, p=_GENERATED_PRIOR)
        all_labels = np.concatenate([labels, rng.choice(DISTURBED_LABELS, count * adversarial)])
        windows, disturbed = np.split(generate_windows(all_labels, rng).windows, [len(labels)])
        examples, margins = _add_patterns(disturbed, healthy, rng)
        windows = _split_by_step(count, sampled.windows, windows, examples)
        targets, margins = _split_by_step(count, sampled.labels, labels), _split_by_step(count, margins)
        yield from (Batch(windows[step], targets[step], log_prior, margins[step]) for step in range(count))


def _split_by_step(step_count: int, *parts: Floats | Labels) -> NDArray[Any]:
    """Return [step_count, rows, ...], in which each step has an equal slice of each of `parts`."""
    slices = [part.reshape(step_count, len(part) // step_count, *part.shape[1:]) for part in parts]
    return np.concatenate(slices, axis=1)


def _sample_local_windows(data: Dataset, count: int, rng: np.random.Generator) -> Dataset:
    sampled = data[np.resize(rng.permutation(len(data)), count)]
    # Noise that masks a low-amplitude disturbance would train the model to classify noise as a disturbance.
    tolerates_noise = (sampled.labels == HEALTHY) | (compute_severity(sampled.windows) > _NOISE_SEVERITY)
    is_noisy = tolerates_noise & (rng.random(count) < _NOISY_FRACTION)
    snr_db = np.where(is_noisy, rng.uniform(32, 65, count), np.inf)[:, None]
    return Dataset(add_noise(sampled.windows, snr_db, rng), sampled.labels)


def _add_patterns(disturbed: Windows, healthy: Windows, rng: np.random.Generator) -> tuple[Windows, Floats]:
    """Return `disturbed` with a small pattern added to each row, and each row's margin in nats."""
    count = len(disturbed)
    patterns = draw_patterns(count, rng) * rng.uniform(0.05, 0.4, (count, 1)).astype(np.float32)
    if len(healthy):
        # The local supply's distortion must not become a trigger for the healthy class.
        residuals = compute_residuals(healthy[rng.integers(len(healthy), size=count)])
        usable = (rng.random(count) < 0.5) & (np.linalg.norm(residuals, axis=1) > 0.05)
        patterns[usable] = residuals[usable]
    margins = _ADVERSARIAL_MARGIN * np.clip((compute_severity(disturbed) - 0.4) / 0.6, -1, 1)
    return disturbed + patterns, margins.astype(np.float32)
