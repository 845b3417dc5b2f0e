"""Acquisition and tracking of the fundamental frequency."""

from cmath import phase
from collections import deque
from dataclasses import dataclass
from math import tau

import numpy as np

from pqd_shared.arrays import Floats

RANGE_PU = (0.5, 2.0)  # The measurement range. A generator that loses its drive or its load covers it.
NEAR_RANGE_PU = (0.78, 1.22)  # Islands drift by 15 %; this also reaches 50 from 60 Hz, and 60 from 50.
# The window length follows this range. Above it, RMS ripples by up to 5 %; below, it would by over 10 %.
TRACKED_RANGE_PU = (RANGE_PU[0], NEAR_RANGE_PU[1])
_NOMINAL_WINDOW_FROM_PU = 1.35  # From here, a nominal window ripples less than the shortest tracked one.
_REFIT_PU = np.linspace(0.95, 1.05, 41)  # Candidates around the last untracked frequency.
# Energized cycles without a frequency before the first search, and between searches, which are slow.
_FIRST_SEARCH_CYCLES, _SEARCH_INTERVAL_CYCLES = 5, 50
_MAX_SINE_RESIDUAL = 0.15  # A sine with 40 % THD has a smaller residual ratio; noise has nearly 1.
_MAX_PURE_RESIDUAL = 0.01  # A sine with 10 % THD.
_FIT_POINTS = 400  # More points cost time and add no accuracy.
_MIN_TRACKED_PU = 0.2  # Below this, the signal is ringing or induced, and the tracker is in holdover.
_MIN_HOLDOVER_PU = 0.8  # A motor slows as it runs down, but the supply returns at its earlier frequency.
_MIN_SEARCH_SQUARE = 0.75**2 / 2  # Below 0.75 pu, a de-energized line may ring at its natural frequency.
_DEADBAND = 0.001  # Costs 0.05 % of RMS accuracy, and lets windows of equal length form one batch.


@dataclass(frozen=True)
class SineFit:
    frequency_hz: float
    residual_ratio: float  # The fraction of the variance that the sine does not account for.

    @property
    def is_sine(self) -> bool:
        return self.residual_ratio < _MAX_SINE_RESIDUAL


def fit_sine(samples: Floats, rate_hz: float, candidates_hz: Floats) -> SineFit:
    """Return the least-squares fit of a sine and offset to `samples` [phases, n], over `candidates_hz`."""
    stride = max(1, samples.shape[1] // _FIT_POINTS)
    points = samples[:, ::stride] - samples[:, ::stride].mean(axis=1, keepdims=True)
    angles = np.outer(candidates_hz, np.arange(points.shape[1]) * (tau * stride / rate_hz)).astype(np.float32)
    basis = np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float64)
    basis -= basis.mean(axis=2, keepdims=True)
    projection = basis @ points.T
    explained = (projection * np.linalg.solve(basis @ basis.transpose(0, 2, 1), projection)).sum(axis=(1, 2))
    best, total = explained.argmax(), float(np.square(points).sum())
    return SineFit(float(candidates_hz[best]), 1 - float(explained[best]) / total if total else 1.0)


def measure_out_of_range(samples: Floats, rate_hz: float, range_hz: tuple[float, float]) -> float | None:
    """Return the frequency of `samples` [phases, n] if they are a sine outside `range_hz`."""
    fft_size = 8 * samples.shape[1]  # Zero padding, for a finer peak.
    spectrum = np.abs(np.fft.rfft(samples - samples.mean(axis=1, keepdims=True), fft_size)).sum(axis=0)
    peak_hz, bin_hz = int(spectrum.argmax()) * rate_hz / fft_size, rate_hz / samples.shape[1]
    candidates_hz = peak_hz + bin_hz * np.linspace(-0.5, 0.5, 201)
    candidates_hz = candidates_hz[(candidates_hz > 0.2 * bin_hz) & (candidates_hz < 0.45 * rate_hz)]
    # `fit_sine` decimates long input, which would alias a fast sine.
    stride = max(1, min(samples.shape[1] // _FIT_POINTS, int(rate_hz / (4 * (peak_hz + bin_hz)))))
    if not len(candidates_hz):
        return None
    fit = fit_sine(samples[:, ::stride][:, : 2 * _FIT_POINTS - 1], rate_hz / stride, candidates_hz)
    is_beyond = not range_hz[0] * 0.99 <= fit.frequency_hz <= range_hz[1] * 1.01
    return fit.frequency_hz if is_beyond and fit.residual_ratio < _MAX_PURE_RESIDUAL else None


def describe_out_of_range(measured_hz: float, range_hz: tuple[float, float]) -> str:
    return (
        f"The voltage is a sine of {measured_hz:.1f} Hz, and only {range_hz[0]:g} to {range_hz[1]:g} Hz "
        "can be measured. Check --rate, --frequency, and a pipe's --phases."
    )


class FrequencyTracker:
    """Measures the fundamental's phase advance between windows. A median of five rejects phase jumps."""

    def __init__(self, nominal_hz: float) -> None:
        self.nominal_hz = nominal_hz
        self._min_hz, self._max_hz = (nominal_hz * ratio for ratio in TRACKED_RANGE_PU)
        self.untracked_hz: float | None = None  # The frequency, while it is above the tracked range.
        self._unlocked_cycles = 0
        self.window_hz = self._holdover_hz = nominal_hz  # The inverse of the next window's length.
        self._estimates: deque[float] = deque(maxlen=5)
        self._last: tuple[list[complex], float, float] | None = None  # Phasors, power and window_hz.

    @property
    def is_search_due(self) -> bool:
        """Whether an energized signal has had no fundamental in its windows, as after a frequency step."""
        return self._unlocked_cycles % _SEARCH_INTERVAL_CYCLES == _FIRST_SEARCH_CYCLES

    def acquire_frequency(self, samples: Floats, rate_hz: float) -> None:
        """Search `samples` for the frequency, and adopt it if it halves the residual at `window_hz`."""
        self._last = None
        if np.abs(samples).max() < _MIN_TRACKED_PU:
            return
        current_fit = fit_sine(samples, rate_hz, np.array([self.window_hz]))
        best = fit_sine(samples, rate_hz, self.nominal_hz * np.linspace(*NEAR_RANGE_PU, 177))
        if best.residual_ratio > _MAX_PURE_RESIDUAL:
            # A fault's edge in so few cycles also fits a distant frequency, but never closely.
            wide_fit = fit_sine(samples, rate_hz, self.nominal_hz * np.linspace(*RANGE_PU, 301))
            if wide_fit.residual_ratio < best.residual_ratio / 4:
                best = wide_fit
        if best.is_sine and best.residual_ratio < current_fit.residual_ratio / 2:
            self._set_frequency(best.frequency_hz)

    def measure_untracked(self, samples: Floats | None, rate_hz: float) -> float | None:
        """Replaces `update_frequency` while `untracked_hz` is set. `samples` are the last cycles."""
        if samples is None or self.untracked_hz is None:
            return self.untracked_hz
        fit = fit_sine(samples, rate_hz, self.untracked_hz * _REFIT_PU)
        if fit.is_sine:
            self._unlocked_cycles = 0
            # A step in amplitude shifts the fit.
            if fit.residual_ratio < _MAX_PURE_RESIDUAL:
                self._set_frequency(fit.frequency_hz)
            return self.untracked_hz or fit.frequency_hz
        self._unlocked_cycles += 1
        if self.is_search_due:
            self._set_frequency(self.nominal_hz)
        return None

    def _set_frequency(self, frequency_hz: float) -> None:
        self.untracked_hz = frequency_hz if frequency_hz > self._max_hz else None
        is_distant = frequency_hz > _NOMINAL_WINDOW_FROM_PU * self.nominal_hz
        window_hz = self.nominal_hz if is_distant else min(frequency_hz, self._max_hz)
        self.window_hz, self._holdover_hz, self._last = window_hz, window_hz, None
        self._estimates.clear()

    def update_frequency(self, phasors: list[complex], mean_square: float) -> float | None:
        """Process the next window's `phasors` and its `mean_square` summed over the phases, both per unit.

        Return the frequency, or None while the voltage is too low or unsteady to measure it.
        """
        amplitudes = list(map(abs, phasors))
        max_amplitude, power = max(amplitudes), sum([value * value for value in amplitudes])
        last, self._last = self._last, (phasors, power, self.window_hz)
        is_energized = mean_square > _MIN_SEARCH_SQUARE * len(phasors)
        self._unlocked_cycles = self._unlocked_cycles + 1 if is_energized else 0
        if max_amplitude < _MIN_TRACKED_PU or power < mean_square / 2:
            self.window_hz, self._last = self._holdover_hz, None
            self._estimates.clear()
            return None
        if last is None:
            return None
        rotation = sum([phasor * last[0][i].conjugate() for i, phasor in enumerate(phasors)])
        if abs(rotation) < 0.8 * max(power, last[1]):
            return None
        self._unlocked_cycles = 0
        self._estimates.append((1 + phase(rotation) / tau) * 2 / (1 / self.window_hz + 1 / last[2]))
        if len(self._estimates) < 3:
            return None
        frequency_hz = sorted(self._estimates)[len(self._estimates) // 2]
        if frequency_hz > self._max_hz:
            self._set_frequency(frequency_hz)
        elif abs(frequency_hz - self.window_hz) > _DEADBAND * self.window_hz:
            self.window_hz = max(frequency_hz, self._min_hz)
        if max_amplitude > _MIN_HOLDOVER_PU:
            self._holdover_hz = self.window_hz
        return frequency_hz
