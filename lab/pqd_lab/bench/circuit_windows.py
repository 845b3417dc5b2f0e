"""The classifier's held-out test set: IEEE 1159's disturbances, simulated from circuit behaviour.

It shares no code with `pqd_shared.synthesis.windows`. Never train on it, and never select a model by it.

Each window is simulated at eight times the sample rate, then low-pass filtered and sampled as a recorder
would. Parameters are limited to values at which one cycle determines the class. Time is in cycles, and
voltage is in units of the nominal peak.
"""

import numpy as np

from pqd_shared.arrays import Dataset, Floats
from pqd_shared.model.classes import CLASSES, WINDOW_SAMPLES

_OVERSAMPLING = 8
_STEPS_PER_CYCLE = WINDOW_SAMPLES * _OVERSAMPLING
_FILTER_HALF_LENGTH = 4 * _OVERSAMPLING
_TIME = np.arange(-_FILTER_HALF_LENGTH, _STEPS_PER_CYCLE + _FILTER_HALF_LENGTH) / _STEPS_PER_CYCLE
_TAP_OFFSETS = np.arange(-_FILTER_HALF_LENGTH, _FILTER_HALF_LENGTH + 1)
_ANTI_ALIAS_TAPS = np.sinc(0.9 * _TAP_OFFSETS / _OVERSAMPLING) * np.hanning(len(_TAP_OFFSETS))
_ORDERS = np.arange(2, 26)
_LOAD_ANGLE = np.linspace(0, 2 * np.pi, 360, endpoint=False)
_CYCLE_MS = 20
# IEEE 1159's ranges, less a margin of 0.01 to 0.02 at each boundary between two classes.
_EVENT_VOLTAGES = {"Sag": (0.12, 0.88), "Swell": (1.12, 1.8), "Interruption": (0.0, 0.09)}


def simulate_test_set(per_class: int = 500, seed: int = 1159) -> Dataset:
    """Return `per_class` windows of each class."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(CLASSES)), per_class)
    windows = [_sample_voltage(_Feeder(rng).simulate_voltage(CLASSES[label]), rng) for label in labels]
    return Dataset(np.array(windows, np.float32), labels)


def _sample_voltage(voltage: Floats, rng: np.random.Generator) -> Floats:
    """Return `voltage` as a recorder samples it: anti-alias filter, offset, and 45 to 65 dB of noise."""
    filtered = np.convolve(voltage, _ANTI_ALIAS_TAPS / _ANTI_ALIAS_TAPS.sum(), "valid")[::_OVERSAMPLING]
    noise_rms = 10 ** (-rng.uniform(45, 65) / 20) / np.sqrt(2)
    return filtered + rng.normal(rng.uniform(-0.002, 0.002), noise_rms, WINDOW_SAMPLES)


class _Feeder:
    """One phase of a bus with a random operating point."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng
        # The monitor cuts windows at the tracked frequency, which leaves a small error.
        self._angle = 2 * np.pi * rng.uniform(0.998, 1.002) * _TIME + rng.uniform(0, 2 * np.pi)
        self._magnitude = rng.uniform(0.96, 1.04)

    def simulate_voltage(self, class_name: str) -> Floats:
        """Return the oversampled voltage during a disturbance of class `class_name`."""
        rng, parts = self._rng, class_name.split("_with_")
        if parts[0] == "Harmonics":
            thd = rng.uniform(0.09, 0.2)
        else:
            thd = rng.uniform(0, 0.05 if class_name == "Pure_Sinusoidal" else 0.03)
        voltage = self._magnitude * (np.sin(self._angle) + thd * self._simulate_distortion())
        start, end = rng.uniform(0.05, 0.75), np.inf
        if event := next((part for part in parts if part in _EVENT_VOLTAGES), None):
            start, end = self._draw_event_interval(is_combined=len(parts) > 1)
            is_active = (start <= _TIME) & (end > _TIME)
            voltage = np.where(is_active, self._simulate_event(event, voltage), voltage)
            if parts[1:] == ["Harmonics"]:  # An arc or a saturated transformer, for the event's duration.
                voltage += is_active * rng.uniform(0.1, 0.2) * self._simulate_distortion()
        if "Flicker" in parts:
            voltage *= self._simulate_fluctuation()
        if "Oscillatory_Transient" in parts:
            voltage += self._simulate_ringing(start if start > 0 else rng.uniform(0, end - 0.2))
        if class_name == "Transient":
            voltage += self._simulate_surge()
        if class_name == "Notch":
            voltage += self._simulate_commutation()
        return voltage

    def _simulate_distortion(self) -> Floats:
        """Return the voltage drop of a nonlinear load's harmonic currents, scaled to a THD of 1."""
        rng, source = self._rng, np.sin(_LOAD_ANGLE)
        match rng.integers(6):
            case 0:  # A capacitor-input rectifier conducts near the crests.
                current = np.sign(source) * np.maximum(np.abs(source) - rng.uniform(0.7, 0.95), 0)
            case 1:  # A six-pulse bridge conducts in blocks of 120 degrees.
                delayed = np.sin(_LOAD_ANGLE - rng.uniform(0, 1))
                current = np.sign(delayed) * (np.abs(delayed) > 0.5)
            case 2:  # An overexcited transformer's magnetising current follows the flux.
                current = -(np.cos(_LOAD_ANGLE) ** rng.choice([5, 7, 9]))
            case 3:  # A half-wave rectifier draws even orders.
                current = np.maximum(source - rng.uniform(0, 0.7), 0)
            case 4:  # An arc furnace ignites at a different voltage in each half cycle.
                current = source - np.clip(source, -rng.uniform(0.1, 0.6), rng.uniform(0.1, 0.6))
            case _:  # A resonance leaves one dominant order.
                current = np.sin(rng.choice([3, 5, 7, 11, 13]) * _LOAD_ANGLE + rng.uniform(0, 2 * np.pi))
        # The source's R + jX, in parallel with a damped capacitor bank.
        series = 1 + 1j * _ORDERS * np.exp(rng.uniform(np.log(0.1), np.log(8)))
        tuning = _ORDERS / rng.uniform(5, 20)
        drop = -np.fft.rfft(current)[_ORDERS] * series / (1 - tuning**2 + 1j * tuning / rng.uniform(1, 4))
        distortion: Floats = (np.exp(1j * np.outer(self._angle, _ORDERS)) @ drop).real / np.linalg.norm(drop)
        return distortion

    def _draw_event_interval(self, is_combined: bool) -> tuple[float, float]:
        """Return the start and end of an event that lasts at least half a cycle.

        A combined class is defined by what happens inside and outside the event, so its window shows both.
        """
        rng = self._rng
        visible = rng.uniform(0.4, 0.7) if is_combined else rng.uniform(0.2, 0.95)
        match rng.integers(3 if is_combined else 4):
            case 0:
                return 1 - visible, np.inf
            case 1:
                return -np.inf, visible
            case 2:
                duration = max(visible, 0.5)
                start = rng.uniform(0, 1 - duration)
                return start, start + duration
            case _:
                return -np.inf, np.inf

    def _simulate_event(self, event: str, voltage: Floats) -> Floats:
        """Return `voltage` as it is during `event`, with the phase jump of the circuit that causes it."""
        magnitude = self._rng.uniform(*_EVENT_VOLTAGES[event])
        if event == "Swell":
            # A ground fault shifts the neutral, and turns a healthy phase by 30 degrees at 1.73 pu.
            jump = self._rng.uniform(-1, 1) * np.radians(30) * (magnitude - 1) / 0.73
        else:
            # The divider Zf / (Zs + Zf), where the feeder's impedance angle differs from the source's.
            impedance_angle = np.radians(self._rng.uniform(-60, 10))
            jump = impedance_angle - np.arcsin(magnitude * np.sin(impedance_angle))
        harmonics = voltage / self._magnitude - np.sin(self._angle)
        during: Floats = magnitude * (np.sin(self._angle + jump) + harmonics)
        return during

    def _simulate_fluctuation(self) -> Floats:
        """Return an envelope, modulated at 8 to 25 Hz, that moves by at least 6 % within the window."""
        while True:
            angle = 2 * np.pi * self._rng.uniform(8, 25) * _TIME * _CYCLE_MS / 1000
            envelope: Floats = 1 + self._rng.uniform(0.04, 0.1) * np.sin(angle + self._rng.uniform(0, 7))
            if np.ptp(envelope) >= 0.06:
                return envelope

    def _simulate_ringing(self, start: float) -> Floats:
        """Return the step response of a series RLC circuit, such as a capacitor bank, closed at `start`."""
        rng, age_ms = self._rng, np.maximum(_TIME - start, 0) * _CYCLE_MS
        natural_rad_ms = 2 * np.pi * rng.uniform(0.3, 1.5)
        pole = natural_rad_ms * (1j - 1 / (2 * rng.uniform(4, 25)))
        step = rng.choice([-1, 1]) * rng.uniform(0.2, 0.9)
        ringing: Floats = step * (start <= _TIME) * np.exp(pole * age_ms).real
        return ringing

    def _simulate_surge(self) -> Floats:
        """Return a unidirectional double-exponential impulse of 0.3 to 1.5 pu."""
        rng = self._rng
        age_ms = np.maximum(_TIME - rng.uniform(0.02, 0.92), 0) * _CYCLE_MS
        shape = np.exp(-age_ms / rng.uniform(0.2, 1.2)) - np.exp(-age_ms / rng.uniform(0.01, 0.1))
        surge: Floats = rng.choice([-1, 1]) * rng.uniform(0.3, 1.5) * shape / shape.max()
        return surge

    def _simulate_commutation(self) -> Floats:
        """Return the notches of a six-pulse bridge, which shorts two phases during each commutation."""
        rng = self._rng
        is_line_to_line = rng.random() < 0.5
        angle = self._angle - is_line_to_line * np.pi / 6
        phases = np.sin(angle - 2 * np.pi / 3 * np.arange(3)[:, None])
        firing_angle, overlap = np.radians(rng.uniform(25, 80)), np.radians(rng.uniform(5, 15))
        index, elapsed = np.divmod(angle - np.pi / 6 - firing_angle, np.pi / 3)
        idle_phase = (1 + 2 * index.astype(int)) % 3
        is_shorted = (np.arange(3)[:, None] != idle_phase) & (elapsed < overlap)
        common = (phases * is_shorted).sum(axis=0) / 2
        # The bus sees the share of the notch that falls across the source's reactance.
        change = rng.uniform(0.3, 0.7) * self._magnitude * is_shorted * (common - phases)
        notches: Floats = (change[0] - change[1]) / np.sqrt(3) if is_line_to_line else change[0]
        return notches
