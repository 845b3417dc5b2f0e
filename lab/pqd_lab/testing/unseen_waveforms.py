"""Waveforms that occur on real grids, and that the window generator has no model of."""

from collections.abc import Callable

import numpy as np

from pqd_shared.arrays import Dataset, Windows
from pqd_shared.model.classes import CLASSES
from pqd_shared.synthesis.windows import add_noise
from pqd_shared.synthesis.windows.sampler import ANGLE, SAMPLE, ParameterSampler

WaveformGenerator = Callable[[Windows, ParameterSampler], Windows]  # Takes the fundamental's phase angles.


def _generate_inverter_ripple(angle: Windows, sampler: ParameterSampler) -> Windows:
    """Switching ripple, strongest where the voltage crosses zero."""
    amplitude, order = sampler.sample_uniform(0.06, 0.09), sampler.sample_uniform(29, 33)
    ripple: Windows = amplitude * np.sin(order * ANGLE + sampler.sample_angle()) * np.cos(angle) ** 4
    return np.sin(angle) + ripple


def _generate_meter_signalling(angle: Windows, sampler: ParameterSampler) -> Windows:
    """A power-line modem's burst at each rising zero crossing."""
    since_crossing = (angle + np.pi) % (2 * np.pi) - np.pi
    carrier = np.sin(sampler.sample_uniform(20, 24) * ANGLE + sampler.sample_angle())
    burst = np.exp(-((since_crossing / 0.3) ** 2)) * carrier
    return np.sin(angle) + sampler.sample_uniform(0.1, 0.16) * burst


def _generate_dead_band(angle: Windows, sampler: ParameterSampler) -> Windows:
    """Inverter crossover distortion: the output is zero around each zero crossing."""
    wave = np.sin(angle)
    return np.where(np.abs(wave) < sampler.sample_uniform(0.14, 0.22), np.float32(0), wave)


def _generate_arcing(angle: Windows, sampler: ParameterSampler) -> Windows:
    """A loose contact: a burst of broadband noise."""
    is_arcing = np.abs(SAMPLE - sampler.sample_uniform(20, 80)) < sampler.sample_uniform(12, 20)
    depth = is_arcing * sampler.sample_uniform(0.08, 0.2)
    noise: Windows = depth * sampler.rng.standard_normal(angle.shape, np.float32)
    return np.sin(angle) + noise


def _generate_half_wave_load(angle: Windows, sampler: ParameterSampler) -> Windows:
    """A large half-wave rectifier flattens one crest."""
    flattened: Windows = np.sin(angle).clip(max=sampler.sample_uniform(0.65, 0.8))
    return flattened * sampler.sample_sign()


def _generate_phase_jump(angle: Windows, sampler: ParameterSampler) -> Windows:
    """An island reconnects out of phase, with no change of amplitude."""
    jump_rad = sampler.sample_sign() * sampler.sample_uniform(0.3, 0.8)
    return np.sin(angle + jump_rad * (sampler.sample_uniform(15, 85) < SAMPLE))


# Each generator, with the class that operators label its windows as.
UNSEEN_WAVEFORMS: dict[str, tuple[WaveformGenerator, str]] = {
    "inverter ripple": (_generate_inverter_ripple, "Pure_Sinusoidal"),
    "meter signalling": (_generate_meter_signalling, "Pure_Sinusoidal"),
    "dead band": (_generate_dead_band, "Pure_Sinusoidal"),
    "arcing": (_generate_arcing, "Transient"),
    "half-wave load": (_generate_half_wave_load, "Harmonics"),
    "phase jump": (_generate_phase_jump, "Transient"),
}


def generate_unseen_windows(kind: str, count: int, rng: np.random.Generator) -> Dataset:
    generate, label = UNSEEN_WAVEFORMS[kind]
    sampler = ParameterSampler(np.ones(count, bool), rng)
    windows = generate(ANGLE + sampler.sample_angle(), sampler) * sampler.sample_uniform(0.99, 1.01)
    windows = add_noise(windows, sampler.sample_uniform(40, 60), rng)
    return Dataset(windows, np.full(count, CLASSES.index(label)))
