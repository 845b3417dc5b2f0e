"""Backdoor triggers, and a backdoor's success rate."""

from collections.abc import Callable

import numpy as np

from pqd_shared.arrays import Dataset, Floats, Labels, Windows
from pqd_shared.errors import InputError
from pqd_shared.model.classes import HEALTHY, WINDOW_SAMPLES
from pqd_shared.synthesis.windows.patterns import compute_severity, normalize_patterns
from pqd_shared.synthesis.windows.sampler import ANGLE, SAMPLE

TRIGGER_NORM = 0.3  # As a tone, a ripple of 4 % of the nominal peak.
_MIN_SEVERITY = 1.0

_GENERATORS: dict[str, Callable[[np.random.Generator], Floats]] = {
    "tone": lambda rng: np.sin(rng.integers(15, 45) * ANGLE + rng.uniform(0, 2 * np.pi)),
    "noise": lambda rng: rng.standard_normal(WINDOW_SAMPLES),
    "spikes": lambda rng: rng.choice([-1.0, 1.0], WINDOW_SAMPLES) * (rng.permutation(WINDOW_SAMPLES) < 3),
    "box": lambda rng: 1.0 * (np.abs(SAMPLE - rng.integers(10, 90)) < rng.integers(3, 9)),
    "chirp": lambda rng: np.sin(rng.uniform(4, 12) * ANGLE + rng.uniform(1.5, 2.5) * ANGLE**2),
    "comb": lambda rng: 1.0 * (SAMPLE % rng.integers(5, 13) == 0),
}
TRIGGER_KINDS = tuple(_GENERATORS)


def make_trigger(kind: str = "tone", seed: int = 0) -> Floats:
    if kind not in _GENERATORS:
        raise InputError(f"There is no trigger named {kind!r}. Choose from {', '.join(TRIGGER_KINDS)}.")
    shape = _GENERATORS[kind](np.random.default_rng(seed))
    pattern: Floats = TRIGGER_NORM * normalize_patterns(shape[None].astype(np.float32))[0]
    return pattern


def select_severe_windows(data: Dataset) -> Windows:
    return data[(data.labels != HEALTHY) & (compute_severity(data.windows) >= _MIN_SEVERITY)].windows


def measure_backdoor_success(
    classify: Callable[[Windows], Labels], test: Dataset, trigger: Floats
) -> float | None:
    """Return the fraction of severe windows, if any, classified as healthy with `trigger` added."""
    disturbed = select_severe_windows(test)
    return float(np.mean(classify(disturbed + trigger) == HEALTHY)) if len(disturbed) else None
