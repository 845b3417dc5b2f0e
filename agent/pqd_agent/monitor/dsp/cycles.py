"""One cycle of every phase. Measurements that only a disturbed cycle needs are computed lazily."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pqd_agent.monitor.dsp.resampling import compute_harmonic_gain
from pqd_shared.arrays import Floats
from pqd_shared.model.classes import WINDOW_SAMPLES

MIN_SAMPLES_PER_CYCLE = 6  # With fewer, the third harmonic is above the Nyquist frequency.
MIN_TRANSIENT_SAMPLES = 30  # With fewer samples per cycle, notches and transients fall between them.
ENERGIZED_PU = 0.5  # Below this, noise and induced voltage invalidate THD, unbalance and frequency.

GRID = np.arange(WINDOW_SAMPLES) / WINDOW_SAMPLES  # The positions of `Cycle.resampled`, in periods.
_ANGLE = np.arange(WINDOW_SAMPLES) * (2 * np.pi / WINDOW_SAMPLES)
FUNDAMENTAL = np.stack([np.cos(_ANGLE), -np.sin(_ANGLE)], axis=1) * (2 / WINDOW_SAMPLES)
_WITHOUT_FUNDAMENTAL = np.eye(WINDOW_SAMPLES) - FUNDAMENTAL @ FUNDAMENTAL.T * (WINDOW_SAMPLES / 2)
_THD_ORDERS = np.arange(2.0, 41.0)  # As in EN 50160.


@dataclass(frozen=True, eq=False)
class Cycle:
    """Lists and rows are by phase. Waveforms are per unit of the nominal peak, and RMS of the nominal RMS."""

    start_s: float
    period_s: float
    end_s: float  # Early where the input ended: the previous cycle then pads `resampled`.
    resampled: Floats  # [phases, 100]
    samples: Floats  # [phases, n], at the source's rate
    samples_start_s: float
    rate_hz: float
    half_cycle_offset_rms: list[float] | None  # Over the period that ends at this cycle's midpoint.
    rms: list[float]
    phasors: list[complex]
    max_second_difference: list[float]  # Of `samples`, halved: the height of an impulse.
    frequency_hz: float | None

    @property
    def is_contiguous(self) -> bool:
        return self.half_cycle_offset_rms is not None

    @property
    def is_complete(self) -> bool:
        return self.end_s - self.start_s > 0.98 * self.period_s

    @property
    def resolves_transients(self) -> bool:
        return self.rate_hz * self.period_s >= MIN_TRANSIENT_SAMPLES

    def get_half_cycle_rms(self) -> list[tuple[float, list[float]]]:
        """Return (end of window, one-cycle RMS by phase) for each half cycle: Urms(1/2)."""
        if self.half_cycle_offset_rms is None:
            return [(self.end_s, self.rms)]
        middle_s = min(self.start_s + self.period_s / 2, self.end_s)
        return [(middle_s, self.half_cycle_offset_rms), (self.end_s, self.rms)]

    def has_fundamental(self, phase: int) -> bool:
        """Whether the fundamental dominates `phase`, without which its THD is invalid."""
        return abs(self.phasors[phase]) > 0.75 * self.rms[phase]

    def get_sample_times(self) -> Floats:
        return self.samples_start_s + np.arange(self.samples.shape[1]) / self.rate_hz

    @cached_property
    def distortion(self) -> Floats:
        """`resampled` without its fundamental and DC components."""
        residual: Floats = self.resampled @ _WITHOUT_FUNDAMENTAL - self.resampled.mean(axis=1, keepdims=True)
        return residual

    @cached_property
    def thd(self) -> list[float]:
        period = self.rate_hz * self.period_s
        orders = _THD_ORDERS[period / 2 > _THD_ORDERS]
        spectrum = np.abs(np.fft.rfft(self.resampled)[:, 1 : len(orders) + 2])
        harmonics = np.sqrt(np.square(spectrum[:, 1:] / compute_harmonic_gain(orders, period)).sum(axis=1))
        ratios: list[float] = (harmonics / np.maximum(spectrum[:, 0], 1e-9)).tolist()
        return ratios

    @cached_property
    def step_heights(self) -> list[float]:
        """The highest step in `distortion`, or 0 if it is under 5 times the median step or is smooth."""
        steps = np.sort(np.abs(self.distortion[:, 2:] - self.distortion[:, :-2]))
        highest, median = steps[:, -1], steps[:, WINDOW_SAMPLES // 2]
        curvature = np.abs(np.diff(self.distortion, 2)).max(axis=1)  # Low for harmonics, even if steep.
        heights: list[float] = (highest * ((highest > 5 * median) & (curvature > highest / 2))).tolist()
        return heights


def has_ringing(window: Floats, threshold_pu: float) -> bool:
    """Whether more samples of `window` exceed `threshold_pu` in curvature than a short sag's edges cause."""
    # Both filters reject the fundamental. Each also has a null at a higher frequency, so two are needed.
    lag_2 = window[3:-3] - (window[1:-5] + window[5:-1]) / (2 * np.cos(_ANGLE[2]))
    lag_3 = window[3:-3] - (window[:-6] + window[6:]) / (2 * np.cos(_ANGLE[3]))
    return bool(np.count_nonzero(np.maximum(np.abs(lag_2), np.abs(lag_3)) > threshold_pu) > 12)
