"""The healthy waveform to which disturbances are added."""

import numpy as np

from pqd_shared.arrays import Floats, Mask, Windows
from pqd_shared.synthesis.windows.sampler import ANGLE, SAMPLE, ParameterSampler
from pqd_shared.synthesis.windows.spectra import draw_any_distortion, draw_typical_distortion

_HEALTHY_THD = 0.065  # Real supplies carry 1-5 %; the Harmonics class starts above 8 %.


def draw_base_waveform(has_errors: Mask, is_healthy: Mask, rng: np.random.Generator) -> Windows:
    """Return nominal sines, with THD, DC, gain error and frequency error in the `has_errors` rows.

    70 % of the rows outside `is_healthy` have their THD halved.
    """
    sampler = ParameterSampler(has_errors, rng)
    phase = sampler.sample_angle()
    windows: Windows = np.sin(ANGLE * (1 + sampler.sample_error(0.01) * sampler.sample_uniform(0, 1)) + phase)
    sampler = ParameterSampler.from_count(int(has_errors.sum()), rng)
    uniform = sampler.sample_uniform
    thd = _HEALTHY_THD * uniform(0, 1) ** 1.3
    thd[~(is_healthy[has_errors, None] | sampler.sample_realistic_mask(0.3))] *= 0.5
    distorted = windows[has_errors] + thd * draw_any_distortion(phase[has_errors], rng)
    load_step = sampler.sample_realistic_mask(0.1) * uniform(-0.03, 0.03) * (uniform(0, 100) < SAMPLE)
    gain = 1 + uniform(-0.08, 0.08) * uniform(0, 1) + load_step
    windows[has_errors] = distorted * gain + sampler.sample_error(0.02) * uniform(0, 1)
    return windows


def draw_supply_spectrum(sampler: ParameterSampler) -> Windows:
    """Return the harmonics of mixed loads for each window of `sampler`, at a THD of 1."""
    return draw_typical_distortion(len(sampler.is_realistic), sampler.rng)


def add_noise(windows: Windows, snr_db: float | Floats, rng: np.random.Generator) -> Windows:
    """Return `windows` plus white noise, `snr_db` below the power of a nominal sine."""
    sigma = np.asarray(np.sqrt(0.5) * 10 ** (-snr_db / 20), np.float32)
    return windows + sigma * rng.standard_normal(windows.shape, np.float32)
