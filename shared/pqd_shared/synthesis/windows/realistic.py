"""Disturbances over the ranges of IEEE 1159, as circuits cause them. Times are in samples, 100 to the cycle.

Each effect is drawn once for all the windows that have it, which minimizes the NumPy calls in a batch.
"""

import numpy as np

from pqd_shared.arrays import Floats, Labels, Mask, Windows
from pqd_shared.model.classes import COMPONENTS, WINDOW_SAMPLES, Component
from pqd_shared.synthesis.windows.sampler import ANGLE, SAMPLE, ParameterSampler
from pqd_shared.synthesis.windows.spectra import draw_any_distortion

_COMPONENTS = list(COMPONENTS.values())
_HAS_COMPONENT = {part: np.array([part in parts for parts in _COMPONENTS]) for part in Component}
_IS_HEALTHY = np.array([not parts for parts in _COMPONENTS])
_IS_COMBINED = np.array([len(parts) > 1 for parts in _COMPONENTS])
_HAS_EVENT_HARMONICS = np.array([parts[1:] == (Component.HARMONICS,) for parts in _COMPONENTS])
_HAS_STEADY_HARMONICS = _HAS_COMPONENT[Component.HARMONICS] & ~_HAS_EVENT_HARMONICS
_EVENT_RANGES = {Component.SAG: (0.1, 0.9), Component.SWELL: (1.1, 1.8), Component.INTERRUPTION: (0.0, 0.1)}
# The range of each class's voltage during its event, or NaN if it has no event.
_VOLTAGE_RANGES = np.full((len(_COMPONENTS), 2), np.nan, np.float32)
for _component, _range in _EVENT_RANGES.items():
    _VOLTAGE_RANGES[_HAS_COMPONENT[_component]] = _range
_HAS_EVENT = ~np.isnan(_VOLTAGE_RANGES[:, 0])
_THD_RANGE = 0.08, 0.28  # From the limit of EN 50160 to beyond the 20 % that IEEE 1159 calls typical.
_HEALTHY_RINGING_PU = 0.07  # Distant switching rings on a healthy supply, below a transient's 0.1 pu.
_DISTANT_SAMPLE = np.float32(1000)  # A time far outside the window.
_FUNDAMENTAL = np.stack([np.sin(ANGLE), np.cos(ANGLE)])


def add_realistic_disturbances(base: Windows, labels: Labels, rng: np.random.Generator) -> Windows:
    """Return a copy of `base` in which each row has the disturbance that `labels` names."""

    def select_rows(class_mask: Mask) -> tuple[Labels, ParameterSampler]:
        rows = np.flatnonzero(class_mask[labels])
        return rows, ParameterSampler.from_count(len(rows), rng)

    windows = base.copy()
    sine, cosine = (_FUNDAMENTAL @ base.T * (2 / WINDOW_SAMPLES))[:, :, None]
    amplitude, phase = np.hypot(sine, cosine), np.arctan2(cosine, sine)
    start, end = np.full((2, len(labels), 1), -_DISTANT_SAMPLE)
    gate = np.zeros_like(base)

    rows, sampler = select_rows(_HAS_STEADY_HARMONICS)
    thd = sampler.sample_log_uniform(*_THD_RANGE)
    windows[rows] += amplitude[rows] * thd * draw_any_distortion(phase[rows], rng)

    rows, sampler = select_rows(_HAS_EVENT)
    start[rows], end[rows] = _draw_event_interval(labels[rows], sampler)
    gate[rows] = _draw_gate(start[rows], end[rows], sampler)
    voltage = np.ones_like(phase)
    voltage[rows] = sampler.sample_uniform(*np.hsplit(_VOLTAGE_RANGES[labels[rows]], 2))
    event_wave = _draw_event(windows[rows], voltage[rows], amplitude[rows], phase[rows], sampler)
    windows[rows] += gate[rows] * (event_wave - windows[rows])

    rows, sampler = select_rows(_HAS_EVENT_HARMONICS)
    # THD refers to the nominal voltage, to the event's voltage, or to a value between them.
    scale = np.maximum(voltage[rows], 0.4) ** sampler.sample_uniform(0, 1)
    thd = sampler.sample_log_uniform(*_THD_RANGE)
    windows[rows] += gate[rows] * scale * thd * draw_any_distortion(phase[rows], rng)

    rows, sampler = select_rows(_HAS_COMPONENT[Component.FLICKER])
    windows[rows] *= _draw_flicker_envelope(sampler)

    rows, sampler = select_rows(_HAS_COMPONENT[Component.OSCILLATION])
    windows[rows] += _draw_ringing(start[rows], end[rows], sampler)

    rows, sampler = select_rows(_IS_HEALTHY)
    ringing = _draw_ringing(start[rows], end[rows], sampler)
    peak = sampler.sample_realistic_mask(0.2) * sampler.sample_uniform(0, _HEALTHY_RINGING_PU)
    windows[rows] += ringing * peak / np.abs(ringing).max(axis=1, keepdims=True)

    rows, sampler = select_rows(_HAS_COMPONENT[Component.IMPULSE])
    windows[rows] += _draw_impulse(sampler)

    rows, sampler = select_rows(_HAS_COMPONENT[Component.NOTCH])
    windows[rows] += _draw_notches(base[rows], phase[rows], sampler)

    rows = np.flatnonzero(rng.random(len(labels)) < 0.5)
    windows[rows] = _filter_edges(windows[rows], base[rows], ParameterSampler.from_count(len(rows), rng))
    return windows


def _draw_event_interval(labels: Labels, sampler: ParameterSampler) -> tuple[Floats, Floats]:
    """Return the start and end of events that begin in the window, end in it, do both, or span it."""
    # A combined class needs enough samples both inside and outside the event to be identifiable.
    is_combined = _IS_COMBINED[labels, None]
    duration = np.where(is_combined, sampler.sample_uniform(15, 92), sampler.sample_uniform(6, 99))
    variant = sampler.sample_uniform(0, 1)
    begins, ends = variant < 0.55, (variant > 0.3) & (variant < 0.82)
    ends |= _HAS_EVENT_HARMONICS[labels, None] & ~begins
    duration = np.where(begins & ends & (duration < 20), duration + 40, duration)
    start = (WINDOW_SAMPLES - duration) * np.where(ends, sampler.sample_uniform(0, 1), np.float32(1)) * begins
    return np.where(begins, start, -_DISTANT_SAMPLE), np.where(ends, start + duration, _DISTANT_SAMPLE)


def _draw_gate(start: Floats, end: Floats, sampler: ParameterSampler) -> Floats:
    """Return 1 from `start` to `end` and 0 elsewhere, with edges of up to 4 samples."""
    edge = 0.3 + 3.7 * sampler.sample_uniform(0, 1) ** 3
    gate: Windows = np.clip(np.minimum(SAMPLE - start, end - SAMPLE) / edge + 0.5, 0, 1)
    return gate


def _draw_event(
    wave: Windows, voltage: Floats, amplitude: Floats, phase: Floats, sampler: ParameterSampler
) -> Windows:
    """Return `wave`, whose fundamental has `amplitude` and `phase`, during a sag, swell or interruption."""
    # The largest phase jump grows with the change in voltage, up to 60 degrees.
    max_jump = np.minimum(0.12 + np.abs(1 - voltage), 1.05)
    jump = sampler.sample_realistic_mask(0.8) * sampler.sample_uniform(-1, 1) * max_jump
    distortion = wave - amplitude * np.sin(ANGLE + phase)
    # Harmonics from upstream follow the event's voltage and phase. Those of local loads need not.
    shift = np.rint(sampler.sample_realistic_mask(0.4) * jump / ANGLE[1]).astype(int)
    distortion = np.take_along_axis(distortion, (np.arange(WINDOW_SAMPLES) + shift) % WINDOW_SAMPLES, axis=1)
    is_local = sampler.sample_realistic_mask(0.4) & (voltage > 0.1)
    gain = voltage ** (1 - is_local * sampler.sample_uniform(0, 1))
    event_wave: Windows = voltage * np.sin(ANGLE + phase + jump) + gain * distortion
    return event_wave


def _draw_flicker_envelope(sampler: ParameterSampler) -> Floats:
    """Return envelopes modulated at 8 to 25 Hz. Each crosses 1 in or near the window."""
    rate = sampler.sample_uniform(0.16, 0.5)
    crossing = sampler.sample_uniform(-0.3, 2 * np.pi + 0.3)
    depth = sampler.sample_sign() * sampler.sample_uniform(0.045, 0.105)
    envelope: Floats = 1 + depth * np.sin(rate * (ANGLE - crossing))
    return envelope


def _draw_ringing(event_start: Floats, event_end: Floats, sampler: ParameterSampler) -> Windows:
    """Return a damped oscillation of 250 to 1,800 Hz, in the event if there is one, and often at its edge."""
    has_event = event_end > 0
    earliest = np.maximum(event_start, 0)
    start = sampler.sample_uniform(earliest, np.where(has_event, np.minimum(event_end, 100) - 8, 94))
    start = np.where((event_start > 0) & sampler.sample_realistic_mask(0.6), event_start, start)
    start = np.where((np.abs(event_end) < 90) & sampler.sample_realistic_mask(0.1), event_end, start)
    order = sampler.sample_uniform(5, 36)
    decay = sampler.sample_log_uniform(2.5, 35) * WINDOW_SAMPLES / (np.pi * order)  # From the quality factor.
    starts_earlier = (event_start < 0) & sampler.sample_realistic_mask(0.12)
    start = np.where(starts_earlier, -np.minimum(decay, 40) * sampler.sample_uniform(0, 1), start)
    # A capacitor's inrush begins with a step; other switching begins at any phase.
    phase = sampler.sample_realistic_mask(0.5) * sampler.sample_angle()
    age = np.maximum(SAMPLE - start, 0)
    gate = _draw_gate(start, start + 999, sampler)
    wave = np.exp(-age / decay) * np.cos(order * ANGLE[1] * age + phase) * gate
    ringing: Windows = sampler.sample_sign() * sampler.sample_uniform(0.12, 1) * wave
    return ringing


def _draw_impulse(sampler: ParameterSampler) -> Windows:
    """Return a unidirectional impulse of either polarity, with a tail of 0.1 to 1.6 ms."""
    age = SAMPLE - sampler.sample_uniform(0, 97)
    rise = 1 + 2 * sampler.sample_uniform(0, 1) ** 2
    decay = sampler.sample_log_uniform(0.5, 8)
    shape = np.clip(age / rise, 0, 1) * np.exp(-np.maximum(age - rise, 0) / decay)
    peak = sampler.sample_sign() * sampler.sample_log_uniform(0.13, 2)
    impulse: Windows = peak * shape / shape.max(axis=1, keepdims=True)
    return impulse


def _draw_notches(base: Windows, phase: Floats, sampler: ParameterSampler) -> Windows:
    """Return commutation notches: mostly a six-pulse bridge's, else 2, 4, 6 or 12 equal ones."""
    is_bridge = sampler.sample_realistic_mask(0.65)
    pulses = sampler.rng.choice(np.array([2, 4, 6, 12], np.float32), is_bridge.shape)
    pulses[is_bridge] = 6
    spacing = WINDOW_SAMPLES / pulses
    width = sampler.sample_uniform(1, np.minimum(5.5, spacing / 3))
    firing_angle = sampler.sample_uniform(0.3, np.pi - 0.3)
    # A bridge's deepest notch lies `firing_angle` after a zero crossing of the line-to-line voltage.
    # A phase voltage lags that by 30 degrees, and has four equal notches in place of six unequal ones.
    lag = sampler.sample_realistic_mask(0.5) * np.float32(np.pi / 6)
    position = (SAMPLE + (phase + lag - firing_angle) / ANGLE[1]) / spacing
    index = np.round(position)
    distance = np.abs(position - index) * spacing
    shape = np.clip((width / 2 - distance) / sampler.sample_uniform(0.3, 1.5) + 0.5, 0, 1)
    direction = np.where(is_bridge, np.cos(index * np.float32(np.pi / 3) - lag), np.sign(base))
    notches: Windows = -sampler.sample_log_uniform(0.12, 0.8) * direction * shape
    return notches


def _filter_edges(windows: Windows, base: Windows, sampler: ParameterSampler) -> Windows:
    """Return `windows` with the overshoot that a recorder's anti-alias filter gives to a sharp edge."""
    # A sixth difference passes only frequencies near the Nyquist frequency.
    windows[:, 3:-3] += sampler.sample_uniform(0.3, 1.2) / 64 * np.diff(windows - base, 6, axis=1)
    return windows
