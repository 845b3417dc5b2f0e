"""Synthetic labelled windows.

Ideal disturbances follow "Integral mathematical model of power quality disturbances" (Igual et al., 2018).
Realistic ones cover the ranges of IEEE 1159, mostly on a base waveform with a real supply's errors.
"""

import numpy as np

from pqd_shared.arrays import Dataset, Labels, Windows
from pqd_shared.model.classes import CLASSES, COMPONENTS, HEALTHY, WINDOW_SAMPLES, Component
from pqd_shared.synthesis.windows.base_waveform import add_noise as add_noise
from pqd_shared.synthesis.windows.base_waveform import draw_base_waveform
from pqd_shared.synthesis.windows.disturbances import add_ideal_disturbances
from pqd_shared.synthesis.windows.realistic import add_realistic_disturbances
from pqd_shared.synthesis.windows.sampler import ANGLE

_REALISTIC_FRACTION = 0.5
# The fraction of each class's realistic windows that have supply errors. Distortion can mask flicker in a
# sag or swell, and the plain event is more common, so ambiguous windows should get the plain label.
_SUPPLY_ERROR_FRACTIONS = np.array(
    [0.7 if len(parts) > 1 and Component.FLICKER in parts else 0.85 for parts in COMPONENTS.values()]
)
# Low-amplitude disturbances are detectable only in noiseless windows.
_IDEAL_NOISELESS_FRACTION, _REALISTIC_NOISELESS_FRACTION = 0.4, 0.15
_IDEAL_SNR_DB = 27, 55
_REALISTIC_SNR_DB = 30, 58, 68  # A triangular distribution: most recorders are better than 45 dB.


def make_balanced_labels(per_class: int) -> Labels:
    return np.tile(np.arange(len(CLASSES)), per_class)


def generate_windows(labels: Labels, rng: np.random.Generator) -> Dataset:
    """Return one window for each of `labels`: half are ideal and half realistic, most with noise."""
    is_realistic = rng.random(len(labels)) < _REALISTIC_FRACTION
    windows = np.empty((len(labels), WINDOW_SAMPLES), np.float32)
    windows[is_realistic] = generate_realistic(labels[is_realistic], rng).windows
    ideal = generate_ideal_windows(labels[~is_realistic], rng).windows
    noisy = rng.random(len(ideal)) >= _IDEAL_NOISELESS_FRACTION
    ideal[noisy] = add_noise(ideal[noisy], rng.uniform(*_IDEAL_SNR_DB, (noisy.sum(), 1)), rng)
    windows[~is_realistic] = ideal
    return Dataset(windows, labels)


def generate_realistic(labels: Labels, rng: np.random.Generator) -> Dataset:
    """Return one realistic window for each of `labels`."""
    has_errors = rng.random(len(labels)) < _SUPPLY_ERROR_FRACTIONS[labels]
    base = draw_base_waveform(has_errors, labels == HEALTHY, rng)
    windows = add_realistic_disturbances(base, labels, rng)
    noisy = rng.random(len(labels)) >= _REALISTIC_NOISELESS_FRACTION
    windows[noisy] = add_noise(windows[noisy], rng.triangular(*_REALISTIC_SNR_DB, (noisy.sum(), 1)), rng)
    return Dataset(windows, labels)


def generate_ideal_windows(labels: Labels, rng: np.random.Generator) -> Dataset:
    """Return one ideal, noiseless window for each of `labels`, at a random phase."""
    base = np.sin(ANGLE + 2 * np.pi * rng.random((len(labels), 1), np.float32))
    return Dataset(add_ideal_disturbances(base, labels, rng), labels)


def add_disturbances(healthy: Windows, labels: Labels, rng: np.random.Generator) -> Dataset:
    """Return one window for each of `labels`: a random row of `healthy` with a realistic disturbance."""
    base = healthy[rng.integers(len(healthy), size=len(labels))]
    return Dataset(add_realistic_disturbances(base, labels, rng), labels)
