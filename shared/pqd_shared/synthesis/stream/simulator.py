"""An endless stream of volts from a simulated supply whose level, frequency and THD drift."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from math import sqrt, tau

import numpy as np

from pqd_shared.arrays import Floats
from pqd_shared.synthesis.stream.disturbances import Disturbance, WaveformChunk

_CHUNK_S = 0.5  # Fixed, so that the samples do not depend on `block_samples`.
_ORDERS = np.array([3, 5, 7, 11, 13])
_TYPICAL_LEVELS = np.array([0.6, 1.0, 0.7, 0.35, 0.25])
_LOAD_STEPS_PER_S = 0.2


@dataclass(frozen=True)
class VoltageSimulator:
    """Level, frequency and THD drift over the entire range of `level_pu`, `drift_hz` and `thd`."""

    seed: int = 0
    rate_hz: float = 6400
    frequency_hz: float = 50
    nominal_v: float = 230
    phases: int = 3
    level_pu: tuple[float, float] = (0.98, 1.02)  # Includes unbalance and load steps.
    drift_hz: float = 0.1
    thd: tuple[float, float] = (0.01, 0.03)
    unbalance: float = 0.005  # Of each phase's amplitude, and in radians of its angle.
    load_step_pu: float = 0.01
    snr_db: float = 55

    def iter_blocks(self, block_samples: int, disturbances: Iterable[Disturbance] = ()) -> Iterator[Floats]:
        """Yield endless blocks of [`block_samples`, phases]. `disturbances` must be sorted by start."""
        buffer = np.empty((0, self.phases), np.float32)
        for chunk in self._iter_chunks(iter(disturbances)):
            buffer = np.concatenate([buffer, chunk])
            end = len(buffer) - len(buffer) % block_samples
            yield from (buffer[start : start + block_samples] for start in range(0, end, block_samples))
            buffer = buffer[end:]

    def generate_samples(self, seconds: float, disturbances: Iterable[Disturbance] = ()) -> Floats:
        """Return the first `seconds` of the stream."""
        return next(self.iter_blocks(round(seconds * self.rate_hz), disturbances))

    def _iter_chunks(self, upcoming: Iterator[Disturbance]) -> Iterator[Floats]:
        base, sample_count = _BaseWaveform(self), round(_CHUNK_S * self.rate_hz)
        active: list[Disturbance] = []
        for first in count(0, sample_count):
            time_s = np.arange(first, first + sample_count) / self.rate_hz
            while (not active or active[-1].start_s <= time_s[-1]) and (pending := next(upcoming, None)):
                active.append(pending)
            active = [disturbance for disturbance in active if disturbance.end_s > time_s[0]]
            yield base.generate_volts(time_s, [d for d in active if d.start_s <= time_s[-1]])


class _SlowDrift:
    """A smooth function of time that reaches both `low` and `high`."""

    def __init__(self, low: float, high: float, period_s: float, rng: np.random.Generator) -> None:
        self._middle, self._amplitude = (low + high) / 2, (high - low) / 2
        self._omegas = tau / (period_s * rng.uniform([0.8, 0.25], [1.2, 0.35]))
        self._angles = rng.uniform(0, tau, 2)

    def get_values(self, time_s: Floats) -> Floats:
        ends_s = time_s[[0, -1]]  # The function is nearly linear over one chunk.
        ends = np.clip(np.sin(np.outer(ends_s, self._omegas) + self._angles) @ [0.85, 0.25], -1, 1)
        values: Floats = np.interp(time_s, ends_s, self._middle + self._amplitude * ends)
        return values


class _BaseWaveform:
    def __init__(self, supply: VoltageSimulator) -> None:
        self._supply = supply
        self._rng = rng = np.random.default_rng(supply.seed)
        self._level = _SlowDrift(*supply.level_pu, 600, rng)
        self._drift = _SlowDrift(-supply.drift_hz, supply.drift_hz, 90, rng)
        self._thd = _SlowDrift(*supply.thd, 400, rng)
        self._gains, skews = rng.uniform(-supply.unbalance, supply.unbalance, (2, supply.phases, 1))
        self._shifts = skews - np.arange(supply.phases)[:, None] * tau / 3
        self._orders = _ORDERS[supply.rate_hz > 2.4 * supply.frequency_hz * _ORDERS].tolist()
        levels = (_TYPICAL_LEVELS * rng.uniform(0.2, 1, len(_ORDERS)))[: len(self._orders)]
        self._harmonics = (levels / np.linalg.norm(levels)).tolist()
        self._harmonic_angles = rng.uniform(0, tau, len(self._orders)).tolist()
        self._angle = rng.uniform(0, tau)
        self._load = supply.load_step_pu / 2

    def generate_volts(self, time_s: Floats, disturbances: list[Disturbance]) -> Floats:
        supply = self._supply
        angles = self._advance_angles(time_s, disturbances)
        chunk = WaveformChunk(time_s, supply.frequency_hz, angles, self._advance_levels(time_s))
        for disturbance in disturbances:
            disturbance.apply_modulation(chunk)
        angles = angles.astype(np.float32)
        distortion = sum(
            level * np.sin(order * angles + shift)
            for order, level, shift in zip(self._orders, self._harmonics, self._harmonic_angles, strict=True)
        )
        shape = np.sin(angles) + self._thd.get_values(time_s) * distortion
        for disturbance in disturbances:
            disturbance.apply_distortion(chunk, shape)
        noise = self._rng.standard_normal(shape.shape, np.float32) * 10 ** (-supply.snr_db / 20)
        volts: Floats = ((shape * chunk.levels * sqrt(2) + noise) * supply.nominal_v).T.astype(np.float32)
        return volts

    def _advance_angles(self, time_s: Floats, disturbances: list[Disturbance]) -> Floats:
        frequency_hz = self._supply.frequency_hz + self._drift.get_values(time_s)
        for disturbance in disturbances:
            disturbance.apply_frequency_deviation(time_s, frequency_hz, self._supply.frequency_hz)
        angle = self._angle + np.cumsum(frequency_hz) * (tau / self._supply.rate_hz)
        self._angle = float(angle[-1] % tau)
        angles: Floats = angle + self._shifts
        return angles

    def _advance_levels(self, time_s: Floats) -> Floats:
        load = np.full(len(time_s), self._load)
        if self._rng.random() < _LOAD_STEPS_PER_S * _CHUNK_S:
            self._load = load[self._rng.integers(len(load)) :] = -self._load
        levels: Floats = np.clip(self._level.get_values(time_s) + load + self._gains, *self._supply.level_pu)
        return levels
