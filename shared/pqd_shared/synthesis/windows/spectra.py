"""Harmonic distortion. A spectrum is a level and a phase for each of the orders 2 to 25."""

import numpy as np

from pqd_shared.arrays import Floats, Windows
from pqd_shared.synthesis.windows.sampler import ANGLE

ORDERS = np.arange(2, 26, dtype=np.float32)
_IS_ODD = ORDERS % 2 == 1
_IS_SIX_PULSE = _IS_ODD & (ORDERS % 3 != 0)
_SINES, _COSINES = np.sin(np.outer(ORDERS, ANGLE)), np.cos(np.outer(ORDERS, ANGLE))
# A typical supply: odd orders dominate, and decrease above the seventh.
_TYPICAL_LEVELS = (np.where(_IS_ODD, 1, 0.08) * np.minimum(1, 6 / ORDERS) ** 1.3).astype(np.float32)


def sum_harmonics(levels: Floats, phases: Floats) -> Windows:
    """Return the sum of `level * sin(order * angle + phase)`; both are shaped [window_count, 24]."""
    waves: Windows = (levels * np.cos(phases)) @ _SINES + (levels * np.sin(phases)) @ _COSINES
    return waves


def draw_typical_distortion(count: int, rng: np.random.Generator) -> Windows:
    """Return `count` windows of the harmonics that mixed loads cause, at a THD of 1."""
    levels, phases = rng.random((2, count, len(ORDERS)), np.float32)
    return sum_harmonics(_normalize_levels(_TYPICAL_LEVELS * levels**3), 2 * np.pi * phases)


def draw_any_distortion(phase: Floats, rng: np.random.Generator) -> Windows:
    """Return harmonics of any spectrum, at a THD of 1, for fundamentals `sin(angle + phase)`."""
    count = len(phase)
    parameters = rng.random((8, count, 1), np.float32)
    family, order_set, slope, width, position, scatter, resonance, sign = parameters
    level_draws, phase_draws = rng.random((2, count, len(ORDERS)), np.float32)
    is_present = np.where(order_set < 0.5, _IS_ODD, (order_set < 0.85) | _IS_SIX_PULSE)
    # A capacitor bank amplifies the orders near its resonance.
    gain = 1 / (0.08 + np.abs(1 - ORDERS / (4 + 20 * resonance))) ** np.clip(3 * scatter - 1.5, 0, 1)

    # Independent orders: from a dense spectrum to a single order, at any slope.
    order_weights = is_present + np.float32(0.02)
    independent = level_draws ** (1 + 40 * width**2) * ORDERS ** (-2 * slope) * order_weights
    # One pulse in each cycle or half cycle. At the crests it makes the wave flat-topped or peaked;
    # elsewhere it is a transformer's saturation, or an arc's reversal.
    exponent = 2.5 * slope * (1 - 0.7 * width) - 1.5  # A wide, flat spectrum would be a notch or an impulse.
    pulse = ORDERS**exponent * np.exp(-((ORDERS / (3 + 25 * width**2)) ** 2)) * is_present
    pulse_position = np.where(position < 0.4, np.float32(0), position * np.float32(2 * np.pi / 0.6))
    # The source's impedance shifts the phase of every order equally, and the grid's resonances scatter them.
    phase_shift = np.pi * (0.5 + (sign < 0.5).astype(np.float32)) + (position > 0.2) * 20 * sign
    pulse_phases = ORDERS * (phase - np.pi / 2 + pulse_position) + phase_shift + 6 * scatter**3 * phase_draws

    is_pulse = family > 0.6
    levels = np.where(is_pulse, pulse * (1 - scatter * level_draws), independent) * gain
    # Mixed loads, or one load that emits a single low order.
    typical = np.where(family < 0.08, (_TYPICAL_LEVELS * level_draws) ** 20, _TYPICAL_LEVELS * level_draws**3)
    levels = np.where(family < 0.3, typical, levels)
    return sum_harmonics(_normalize_levels(levels), np.where(is_pulse, pulse_phases, 2 * np.pi * phase_draws))


def _normalize_levels(levels: Floats) -> Floats:
    levels = levels / (levels.max(axis=1, keepdims=True) + 1e-30) + 1e-6
    normalized: Floats = levels / np.linalg.norm(levels, axis=1, keepdims=True)
    return normalized
