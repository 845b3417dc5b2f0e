"""Estimates each phase's noise, to distinguish regular events from those that noise causes."""

from math import inf
from statistics import median_low

import numpy as np

from pqd_agent.monitor.dsp.cycles import ENERGIZED_PU, Cycle
from pqd_agent.monitor.event_tracker import PendingEvent
from pqd_agent.monitor.history import CycleHistory
from pqd_shared.arrays import Floats
from pqd_shared.events import EventKind
from pqd_shared.model.classes import WINDOW_SAMPLES

_HISTORY_CYCLES = 16
_ONSET_CYCLES = 5  # From before an event's onset to the reading that opens it.
_PERIODIC_PU = 0.05  # The maximum noise for a regular distortion or frequency event.
_MIN_NOISE_PU = 0.02  # A de-energized input with less noise is not floating.
# A step is distinct above a multiple of the cleanest cycle's noise, or above a weighted sum of the median
# noise and the spread of the fundamental, which slow noise moves far more than white noise does.
_CLEAN_RATIO, _NOISE_RATIO, _SPREAD_RATIO = 5, 1.5, 5
_MIN_STEP_PU, _MAX_NOISE_PU = 0.01, 0.2
_FLOATING_RATIO, _SUPPLY_RATIO = 0.15, 0.1  # Noise over the fundamental, with hysteresis.
# By harmonic order. Noise near the fundamental moves the RMS most, so orders 0 to 2 count twice in amplitude.
_WEIGHTS = np.array([2.0, 4.0, 4.0, *[1.0] * (WINDOW_SAMPLES // 2 - 2)])  # A DC bin holds twice its power.
# A supply's own harmonics are odd, and noise is as strong in the even orders.
_EVEN_WEIGHTS = 2 * _WEIGHTS * (np.arange(len(_WEIGHTS)) % 2 == 0)


class NoiseEstimator:
    """All values are RMS, per unit, over the last 16 cycles of `history`."""

    def __init__(self, history: CycleHistory) -> None:
        self._history = history
        self._noise_cache: dict[Cycle, list[float]] = {}

    def is_regular_event(self, event: PendingEvent) -> bool:
        """Whether `event` is distinct from the noise on a periodic supply. Transients and flicker are not."""
        if event.kind in (EventKind.SAG, EventKind.SWELL):
            return any(self._is_distinct_step(event, phase) for phase in event.phases)
        last_start_s = self._history.cycles[-1].start_s
        if event.kind in (EventKind.HARMONICS, EventKind.NOTCH) and event.end_s < last_start_s:
            return False  # It has ended, so the last cycles do not show its noise.
        return event.kind not in (EventKind.TRANSIENT, EventKind.FLICKER) and any(
            max(noise[phase] for noise in self._get_noise()[-3:]) < _PERIODIC_PU for phase in event.phases
        )

    def _is_distinct_step(self, event: PendingEvent, phase: int) -> bool:
        """Whether the last cycle departs from the supply's level by more than its noise accounts for."""
        latest, is_sag = self._history.cycles[-1], event.kind == EventKind.SAG
        levels = self._get_levels(phase)
        # A de-energized cycle does not show the supply's noise.
        noise = [
            row[phase] if level > ENERGIZED_PU else inf
            for row, level in zip(self._get_noise(), levels, strict=True)
        ]
        onset_noise_pu = min(noise[-_ONSET_CYCLES:])
        if onset_noise_pu > _MAX_NOISE_PU:
            return False
        noise_pu = max(median_low(value for value in noise if value < inf), onset_noise_pu)
        ranked = sorted((level for level in levels if is_sag or level > ENERGIZED_PU), reverse=is_sag)
        onset = list(zip(levels, noise, strict=True))[-_ONSET_CYCLES:]
        if is_sag:  # A noisy cycle's level counts for less.
            normal_pu = max(level - cycle_noise for level, cycle_noise in onset) + onset_noise_pu
            step_pu = normal_pu - min(rms[phase] for _, rms in latest.get_half_cycle_rms())
        else:
            normal_pu = min(level + cycle_noise for level, cycle_noise in onset) - onset_noise_pu
            step_pu = levels[-1] - normal_pu
            # A burst of noise raises the RMS, and the fundamental far less.
            if step_pu < max(noise[-1], ((event.magnitude_pu or 0.0) - normal_pu) / 2):
                return False
        spread_pu = min(abs(ranked[0] - ranked[len(ranked) // 2]), noise_pu)
        required_pu = min(_CLEAN_RATIO * onset_noise_pu, _NOISE_RATIO * noise_pu + _SPREAD_RATIO * spread_pu)
        return step_pu > max(required_pu, _MIN_STEP_PU)

    def is_noise(self, phase: int) -> bool:
        """Whether the noise on `phase` is high relative to its fundamental, as on a floating input."""
        noise = [row[phase] for row in self._get_noise()]
        rank = len(noise) // 4
        level_pu = sorted(self._get_levels(phase))[-1 - rank]
        noise_pu = min(noise[-1], sorted(noise)[rank]) if level_pu > ENERGIZED_PU else noise[-1]
        return noise_pu > max(_FLOATING_RATIO * level_pu, _MIN_NOISE_PU)

    def is_supply(self, phase: int) -> bool:
        """Whether `phase` holds a clean supply in each of the last three cycles."""
        return all(
            level_pu > ENERGIZED_PU and noise[phase] < _SUPPLY_RATIO * level_pu
            for level_pu, noise in zip(self._get_levels(phase)[-3:], self._get_noise()[-3:], strict=True)
        )

    def _get_levels(self, phase: int) -> list[float]:
        return [abs(cycle.phasors[phase]) for cycle in self._history.get_last_cycles(_HISTORY_CYCLES)]

    def _get_noise(self) -> list[list[float]]:
        """Return the noise by cycle and phase. It is computed lazily, so a healthy supply costs nothing."""
        if self._history.cycles[-1] not in self._noise_cache:
            cache, cycles = self._noise_cache, self._history.get_last_cycles(_HISTORY_CYCLES)
            self._noise_cache = {
                cycle: cache.get(cycle) or _compute_noise(cycle, previous)
                for previous, cycle in zip([None, *cycles], cycles, strict=False)
            }
        return list(self._noise_cache.values())


def _compute_noise(cycle: Cycle, previous: Cycle | None) -> list[float]:
    """Return, by phase, the weighted RMS of what is neither of odd order nor repeated from `previous`."""
    powers = _compute_weighted_power(cycle.resampled, _EVEN_WEIGHTS)
    if previous:  # Subtraction doubles the noise's power.
        difference = cycle.resampled - previous.resampled
        powers = np.minimum(powers, _compute_weighted_power(difference, _WEIGHTS) / 2)
    noise: list[float] = np.sqrt(powers).tolist()
    return noise


def _compute_weighted_power(windows: Floats, weights: Floats) -> Floats:
    powers: Floats = np.abs(np.fft.rfft(windows) * (2 / WINDOW_SAMPLES)) ** 2 @ weights
    return powers
