"""The 16 disturbed classes as Igual et al. (2018) model them. Times are in samples, 100 to the cycle."""

import numpy as np

from pqd_shared.arrays import Floats, Labels, Windows
from pqd_shared.model.classes import CLASSES, COMPONENTS, WINDOW_SAMPLES, Component
from pqd_shared.synthesis.windows.sampler import ANGLE, SAMPLE, ParameterSampler
from pqd_shared.synthesis.windows.spectra import ORDERS, sum_harmonics

_LAST_SAMPLE = WINDOW_SAMPLES - 1
_CHANGES_PU = {Component.SAG: (-0.9, -0.1), Component.SWELL: (0.1, 0.8), Component.INTERRUPTION: (-1.0, -0.9)}


def add_ideal_disturbances(base: Windows, labels: Labels, rng: np.random.Generator) -> Windows:
    """Return a copy of `base` in which each row has the disturbance that `labels` names."""
    windows = np.empty_like(base)
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        sampler = ParameterSampler(np.zeros(len(rows), bool), rng)
        windows[rows] = _add_components(COMPONENTS[CLASSES[label]], base[rows], sampler)
    return windows


def _add_components(components: tuple[Component, ...], wave: Windows, sampler: ParameterSampler) -> Windows:
    match components:
        case []:
            return wave
        case [Component.IMPULSE]:
            return wave + _draw_impulse(sampler)
        case [Component.NOTCH]:
            return wave - np.sign(wave) * _draw_notches(sampler)
        case [Component.OSCILLATION]:
            start = _draw_onset(0, _LAST_SAMPLE, sampler)
            return wave + _draw_ringing(start, start + sampler.sample_uniform(45, 50), sampler)
        case [Component.HARMONICS]:
            return wave + _draw_distortion(7, sampler)
        case [Component.FLICKER]:
            return wave * (1 + _draw_flicker(sampler))
        case [Component.HARMONICS, kind]:  # Distortion over the entire window.
            return _AmplitudeStep(kind, sampler).scale_amplitude(wave + _draw_distortion(5, sampler))
        case [Component.FLICKER, kind]:
            return _AmplitudeStep(kind, sampler).scale_amplitude(wave) + wave * _draw_flicker(sampler)
        case [kind, Component.HARMONICS]:  # Distortion only during the step.
            step = _AmplitudeStep(kind, sampler)
            distortion: Windows = step.is_active * step.change * _draw_distortion(5, sampler)
            return step.scale_amplitude(wave) + distortion
        case [kind, Component.OSCILLATION]:
            step = _AmplitudeStep(kind, sampler)
            is_at_edge = sampler.sample_uniform(0, 1) < 0.2  # Switching often causes both at once.
            latest = np.minimum(np.where(is_at_edge, step.start + 4, step.end - 5), _LAST_SAMPLE)
            start = _draw_onset(step.start, latest, sampler)
            end = (start + sampler.sample_uniform(25, 75)).clip(max=step.end)
            return step.scale_amplitude(wave) + _draw_ringing(start, end, sampler)
        case _:
            return _AmplitudeStep(components[0], sampler).scale_amplitude(wave)


class _AmplitudeStep:
    """A sag, swell or interruption: the amplitude is `1 + change` from `start` to `end`."""

    def __init__(self, kind: Component, sampler: ParameterSampler) -> None:
        self.change = sampler.sample_uniform(*_CHANGES_PU[kind])
        duration = sampler.sample_uniform(50, 100)
        start = _draw_onset(0, np.minimum(150 - duration, _LAST_SAMPLE), sampler)
        is_late = sampler.sample_uniform(0, 1) < 0.04
        self.start = np.where(is_late, _draw_onset(85, _LAST_SAMPLE, sampler), start)
        self.end = self.start + duration
        self.is_active = (self.start <= SAMPLE) & (self.end > SAMPLE)

    def scale_amplitude(self, wave: Windows) -> Windows:
        stepped: Windows = wave + self.is_active * self.change * wave
        return stepped


def _draw_onset(earliest: float | Floats, latest: float | Floats, sampler: ParameterSampler) -> Floats:
    """Return onsets from `earliest` to `latest`, with 8 % more in the last 8 samples, the hardest cases."""
    is_late = sampler.sample_uniform(0, 1) < 0.08
    latest = np.maximum(latest, earliest, dtype=np.float32)
    low = np.where(is_late, np.maximum(latest - 8, earliest), earliest).astype(np.float32)
    return sampler.sample_uniform(low, latest)


def _draw_impulse(sampler: ParameterSampler) -> Windows:
    age = SAMPLE - _draw_onset(0, _LAST_SAMPLE - 0.7, sampler)
    # A double exponential: 1 ms long, from the sample nearest its onset.
    rise = np.clip(age, -1, 5)
    shape = (np.exp(-0.0688 * rise) - np.exp(-0.15 * rise)) * (np.abs(age - 2) < 2.5)
    impulse: Windows = sampler.sample_sign() * sampler.sample_uniform(0.222, 1.11) * shape
    return impulse


def _draw_notches(sampler: ParameterSampler) -> Windows:
    pulses = sampler.rng.choice(np.array([1, 2, 4, 6], np.float32), sampler.is_realistic.shape)
    spacing = WINDOW_SAMPLES / pulses
    width = sampler.sample_uniform(1, 5)
    is_inside = (SAMPLE - sampler.sample_uniform(0, spacing - width)) % spacing < width
    notches: Windows = sampler.sample_uniform(0.1, 0.4) * is_inside
    return notches


def _draw_ringing(start: Floats, end: Floats, sampler: ParameterSampler) -> Windows:
    envelope = sampler.sample_uniform(0.1, 0.8) * np.exp((start - SAMPLE) / sampler.sample_uniform(40, 200))
    wave: Windows = envelope * np.sin(sampler.sample_uniform(6, 18) * ANGLE + sampler.sample_angle())
    return wave * ((start <= SAMPLE) & (end > SAMPLE))


def _draw_distortion(highest_order: int, sampler: ParameterSampler) -> Windows:
    """Return the odd orders up to `highest_order`, each at 5 to 15 %."""
    levels, phases = sampler.rng.random((2, len(sampler.is_realistic), len(ORDERS)), np.float32)
    is_present = (ORDERS % 2 == 1) & (highest_order >= ORDERS)
    return sum_harmonics((0.05 + 0.1 * levels) * is_present, 2 * np.pi * phases)


def _draw_flicker(sampler: ParameterSampler) -> Windows:
    return sampler.sample_uniform(0.05, 0.1) * np.sin(sampler.sample_uniform(0.16, 0.5) * ANGLE)
