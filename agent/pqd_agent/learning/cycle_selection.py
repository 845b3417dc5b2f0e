"""Checks windows against the definition of a class, so that a whole-event label skips other cycles."""

import numpy as np

from pqd_agent.monitor.dsp.cycles import has_ringing
from pqd_shared.arrays import Floats, Mask, Windows
from pqd_shared.model.classes import COMPONENTS, WINDOW_SAMPLES, Component

# The classes' own definitions (IEEE 1159), not the site's thresholds: the whole fleet shares the classes.
_LEVEL_RANGES_PU = {
    Component.INTERRUPTION: (0.0, 0.1),
    Component.SAG: (0.1, 0.9),
    Component.SWELL: (1.1, np.inf),
}
_NORMAL_RANGE_PU = (0.88, 1.12)  # Flicker's crests and a notch's loss may pass 0.9 or 1.1 slightly.
_MIN_THD = 0.06  # The 8 % threshold, less the hysteresis that holds an event open.
_MIN_DEVIATION_PU = 0.04  # From the fundamental: half the default threshold for a transient.
_MIN_FLICKER_PU = 0.005  # Change of half-cycle RMS in a window. Near a crest, flicker is a steady sine.
_MIN_RINGING_PU = 0.06  # Of curvature, as the monitor requires at its default thresholds.
_HALF_CYCLE = WINDOW_SAMPLES // 2


def select_matching_windows(windows: Windows, label: str) -> Mask:
    """Return which of `windows` [n, 100], in per unit of the peak, measure as every component of `label`.

    If no window's level is in the class's range, an event shorter than a cycle is found by half-cycle RMS.
    """
    components = set(COMPONENTS[label])
    spectrum = np.fft.rfft(windows)
    fundamental_pu = np.abs(spectrum[:, 1]) / _HALF_CYCLE
    spectrum[:, :2] = 0
    distortion = np.fft.irfft(spectrum)
    half_cycles = np.lib.stride_tricks.sliding_window_view(windows, _HALF_CYCLE, axis=1)
    half_cycle_pu = _compute_rms(half_cycles)

    matches = np.ones(len(windows), bool)
    if Component.HARMONICS in components:
        matches &= _compute_rms(distortion) > _MIN_THD * fundamental_pu
    if components & {Component.IMPULSE, Component.OSCILLATION, Component.NOTCH}:
        matches &= np.abs(distortion).max(axis=1) > _MIN_DEVIATION_PU
    if Component.FLICKER in components:
        matches &= np.ptp(half_cycle_pu, axis=1) > _MIN_FLICKER_PU

    level = next(iter(components & _LEVEL_RANGES_PU.keys()), None)
    # A de-energized line can hold 0.1 pu of trapped charge or ringing, with no fundamental.
    if level == Component.SAG:
        matches &= fundamental_pu >= _LEVEL_RANGES_PU[level][0]
    low_pu, high_pu = _LEVEL_RANGES_PU[level] if level else _NORMAL_RANGE_PU
    level_pu = _compute_rms(windows) if label == level else fundamental_pu
    is_in_range: Mask = matches & (low_pu <= level_pu) & (level_pu < high_pu)
    if is_in_range.any() or not level:
        return is_in_range
    extreme_pu = half_cycle_pu.max(axis=1) if level == Component.SWELL else half_cycle_pu.min(axis=1)
    is_partly_in_range: Mask = matches & (low_pu <= extreme_pu) & (extreme_pu < high_pu)
    return is_partly_in_range


def select_matching_edges(edge_windows: Windows, filled_windows: Windows, label: str) -> Mask:
    """Return which `edge_windows`, at the start and end of a sag or swell, measure as the combined `label`.

    Ringing can decay, and flicker can stop, before the first of `filled_windows`. Some of those must
    measure as the plain sag or swell, which excludes the edges of an interruption.
    """
    components = set(COMPONENTS[label])
    level = next(iter(components & {Component.SAG, Component.SWELL}), None)
    # The amplitude step of an edge raises its THD, so an edge is no evidence of harmonics.
    is_visible_at_edge = bool(components & {Component.FLICKER, Component.OSCILLATION})
    if not (level and is_visible_at_edge and select_matching_windows(filled_windows, level).any()):
        return np.zeros(len(edge_windows), bool)
    matches = np.array([select_matching_windows(window[None], label)[0] for window in edge_windows], bool)
    if Component.OSCILLATION in components:
        matches &= np.array([has_ringing(window, _MIN_RINGING_PU) for window in edge_windows], bool)
    return matches


def _compute_rms(samples: Floats) -> Floats:
    rms_pu: Floats = np.sqrt(2 * np.square(samples).mean(axis=-1))
    return rms_pu
