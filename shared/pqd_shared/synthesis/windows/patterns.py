"""Candidate backdoor triggers, and distances from a nominal sine."""

import numpy as np

from pqd_shared.arrays import Floats, Windows
from pqd_shared.model.classes import WINDOW_SAMPLES
from pqd_shared.synthesis.windows.sampler import ANGLE, SAMPLE, ParameterSampler

_FUNDAMENTAL = np.stack([np.sin(ANGLE), np.cos(ANGLE)]) * np.float32(np.sqrt(2 / WINDOW_SAMPLES))
_NOMINAL_NORM = np.float32(np.sqrt(WINDOW_SAMPLES / 2))


def draw_patterns(count: int, rng: np.random.Generator) -> Windows:
    """Return `count` tones, noise bursts, spikes and rectangular pulses, each of norm 1."""
    sampler = ParameterSampler.from_count(count, rng)
    noise = rng.standard_normal((count, WINDOW_SAMPLES), np.float32)
    distance = np.abs(SAMPLE - np.floor(sampler.sample_uniform(0, WINDOW_SAMPLES)))
    shapes = [
        np.sin(sampler.sample_uniform(2, 50) * ANGLE + sampler.sample_angle()),
        noise * (distance < sampler.sample_log_uniform(3, 200)),
        noise * (np.abs(noise) >= np.abs(noise).max(axis=1, keepdims=True) * sampler.sample_uniform(0.7, 1)),
        sampler.sample_sign() * (distance < sampler.sample_uniform(1, 10)),
    ]
    return normalize_patterns(np.stack(shapes)[rng.integers(len(shapes), size=count), np.arange(count)])


def normalize_patterns(patterns: Windows) -> Windows:
    scaled: Windows = patterns / (np.linalg.norm(patterns, axis=1, keepdims=True) + np.float32(1e-9))
    return scaled


def compute_residuals(windows: Windows) -> Windows:
    """Return `windows` with the fundamental removed."""
    residuals: Windows = windows - windows @ _FUNDAMENTAL.T @ _FUNDAMENTAL
    return residuals


def compute_severity(windows: Windows) -> Floats:
    """Return each window's L2 distance from the nearest nominal sine: 0.71 for a cycle at 0.9 pu."""
    amplitude_error = np.linalg.norm(windows @ _FUNDAMENTAL.T, axis=1) - _NOMINAL_NORM
    distance: Floats = np.hypot(amplitude_error, np.linalg.norm(compute_residuals(windows), axis=1))
    return distance
