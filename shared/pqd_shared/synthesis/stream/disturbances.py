"""Disturbances of a simulated supply. Each is also the ground truth of the event that it causes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from math import sqrt, tau

import numpy as np

from pqd_shared.arrays import Floats
from pqd_shared.model.classes import CLASSES, COMPONENTS, DISTURBED_LABELS, Component

BRIEF_SCENARIOS = (*(CLASSES[label] for label in DISTURBED_LABELS), "frequency")
SCENARIOS = (*BRIEF_SCENARIOS, "undervoltage", "overvoltage", "gap")
_LEVEL_KINDS = ("sag", "swell", "interruption", "undervoltage", "overvoltage")
_RAMP_S = 0.5  # Of a frequency deviation: a rate of change of up to 20 Hz/s.
_DECAY_TIME_CONSTANTS = 2.0  # Time constants in a transient's duration.
_DEMO_SPACING_S = 6.0


@dataclass(frozen=True)
class WaveformChunk:
    """One chunk of the supply. Disturbances modify `angles` and `levels`, [phases, samples], in place."""

    time_s: Floats
    nominal_hz: float
    angles: Floats
    levels: Floats


@dataclass(frozen=True)
class Disturbance:
    """`kind` and `magnitude_pu` are as in an event. The caller must drop the samples of a gap."""

    kind: str
    start_s: float
    duration_s: float
    magnitude_pu: float
    phases: tuple[int, ...] = (0, 1, 2)
    label: str | None = None
    reported: bool = True  # False for a component that causes no event of its own.
    jump_rad: float = 0.0  # The phase jump samples a sag.
    tone_hz: float = 0.0  # Of flicker or ringing. A transient without one is an impulse.
    pulses: int = 6  # Notches in a cycle.
    notch_cycles: float = 0.02  # The width of a notch.

    @property
    def end_s(self) -> float:
        return self.start_s + self.duration_s

    def apply_frequency_deviation(self, time_s: Floats, frequency_hz: Floats, nominal_hz: float) -> None:
        if self.kind == "frequency":
            ramp = np.clip(np.minimum(time_s - self.start_s, self.end_s - time_s) / _RAMP_S, 0, 1)
            frequency_hz += ramp * (self.magnitude_pu * nominal_hz - frequency_hz)

    def apply_modulation(self, chunk: WaveformChunk) -> None:
        index, age_s = self._select_samples(chunk)
        if self.kind in _LEVEL_KINDS:
            chunk.levels[index] = self.magnitude_pu
            chunk.angles[index] += self.jump_rad
        elif self.kind == "flicker":
            chunk.levels[index] *= 1 + self.magnitude_pu * np.sin(tau * self.tone_hz * age_s)

    def apply_distortion(self, chunk: WaveformChunk, shape: Floats) -> None:
        index, age_s = self._select_samples(chunk)
        angles, magnitude = chunk.angles[index], self.magnitude_pu
        if self.kind == "harmonics":
            tones = 0.6 * np.sin(3 * angles + 1) + 0.64 * np.sin(5 * angles + 2) + 0.48 * np.sin(7 * angles)
            shape[index] = (np.sin(angles) + magnitude * tones) / sqrt(1 + magnitude**2)
        elif self.kind == "notch":
            is_notched = (angles / tau - 0.1) % (1 / self.pulses) < self.notch_cycles
            shape[index] -= is_notched * np.sign(shape[index]) * np.minimum(magnitude, np.abs(shape[index]))
        elif self.kind == "transient":
            decay = np.exp(-_DECAY_TIME_CONSTANTS * age_s / self.duration_s)
            shape[index] += magnitude * decay * np.cos(tau * self.tone_hz * age_s) / chunk.levels[index]

    def _select_samples(self, chunk: WaveformChunk) -> tuple[tuple[list[int], slice], Floats]:
        samples = slice(*np.searchsorted(chunk.time_s, [self.start_s, self.end_s]))
        rows = [phase for phase in self.phases if phase < len(chunk.levels)]
        return (rows, samples), chunk.time_s[samples] - self.start_s


def draw_scenario(name: str, start_s: float, rng: np.random.Generator) -> list[Disturbance]:
    """Return the disturbances of `name`, one of `SCENARIOS`, with random parameters, sorted by start."""
    phases = tuple(sorted(rng.permutation(3)[: rng.integers(1, 4)].tolist()))
    first, *others = COMPONENTS.get(name, (name,))
    main = _draw_disturbance(str(first), start_s, phases, rng)
    if first == Component.INTERRUPTION:
        return [replace(main, kind="sag", label="Sag"), main]
    if not others:
        return [main]
    second = str(others[0])
    if first in (Component.HARMONICS, Component.FLICKER):  # A sag or swell during a steady condition.
        step = replace(_draw_disturbance(second, start_s + 1.0, phases, rng), label=name)
        return [replace(main, duration_s=step.duration_s + 2.0), step]
    inner = replace(_draw_disturbance(second, start_s, phases, rng), reported=False)
    if second == Component.HARMONICS:
        inner = replace(inner, duration_s=main.duration_s)
    else:  # Larger ringing would change the RMS, and so the expected magnitude.
        inner = replace(inner, magnitude_pu=min(inner.magnitude_pu, 0.4))
    return [replace(main, label=name), inner]


def iter_demo_disturbances(seed: int) -> Iterator[Disturbance]:
    """Yield the disturbances of `BRIEF_SCENARIOS` in an endless cycle, from `seed`."""
    rng = np.random.default_rng(seed)
    for index in count():
        name = BRIEF_SCENARIOS[index % len(BRIEF_SCENARIOS)]
        yield from draw_scenario(name, (index + 0.5) * _DEMO_SPACING_S, rng)


def _draw_disturbance(
    name: str, start_s: float, phases: tuple[int, ...], rng: np.random.Generator
) -> Disturbance:
    """Magnitudes follow IEEE 1159 and Igual et al. (2018), less a margin at each threshold."""
    uniform = rng.uniform
    short_s, long_s = float(np.exp(uniform(np.log(0.04), np.log(1.5)))), uniform(0.6, 2.0)
    match name:
        case "Sag":
            jump_rad = uniform(-0.5, 0.5) * (rng.random() < 0.5)
            return Disturbance("sag", start_s, short_s, uniform(0.15, 0.85), phases, name, jump_rad=jump_rad)
        case "Swell":
            return Disturbance("swell", start_s, short_s, uniform(1.15, 1.8), phases, name)
        case "Interruption":
            return Disturbance("interruption", start_s, short_s, uniform(0, 0.08), label=name)
        case "Transient":
            return Disturbance("transient", start_s, uniform(3e-4, 1e-3), uniform(0.25, 1.0), phases, name)
        case "Oscillatory_Transient":
            peak, span_s = uniform(0.2, 0.8), uniform(0.005, 0.03)
            return Disturbance("transient", start_s, span_s, peak, phases, name, tone_hz=uniform(300, 1500))
        case "Harmonics":
            return Disturbance("harmonics", start_s, long_s, uniform(0.09, 0.25), phases, name)
        case "Flicker":
            flicker = Disturbance("flicker", start_s, long_s, uniform(0.05, 0.08), phases, name)
            return replace(flicker, tone_hz=uniform(8, 25))
        case "Notch":
            notch = Disturbance("notch", start_s, long_s, uniform(0.1, 0.4), phases, name)
            return replace(notch, pulses=int(rng.choice([1, 2, 4, 6])), notch_cycles=uniform(0.01, 0.04))
        case "frequency":
            frequency_pu = 1 + rng.choice([-1, 1]) * uniform(0.04, 0.15)
            return Disturbance(name, start_s, long_s + 2 * _RAMP_S, frequency_pu)
        case "undervoltage":
            return Disturbance(name, start_s, uniform(61, 65), uniform(0.7, 0.88), phases, "Sag")
        case "overvoltage":
            return Disturbance(name, start_s, uniform(61, 65), uniform(1.12, 1.25), phases, "Swell")
        case "gap":
            return Disturbance(name, start_s, short_s, 0.0)
    raise ValueError(f"name is {name!r}, expected one of {SCENARIOS}")
