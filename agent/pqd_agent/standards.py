"""IEEE 1159 categories, and the ITIC and SEMI F47 ride-through curves."""

from itertools import pairwise
from math import inf, log

from pqd_shared.events import CurveResult, EventKind

PHASES = "ABC"  # By channel index, unless `CircuitInfo.stated_phases` is set.

Curve = tuple[tuple[float, float], ...]

# Steps of (longest duration in seconds, lowest voltage).
ITIC_LOWER: Curve = ((0.02, 0.0), (0.5, 0.7), (10, 0.8), (inf, 0.9))
SEMI_F47: Curve = ((0.2, 0.5), (0.5, 0.7), (1, 0.8), (inf, 0.9))
# Corners of (duration in seconds, highest voltage), joined by straight lines on a logarithmic time axis.
ITIC_UPPER_SLOPE: Curve = ((1 / 6000, 5.0), (0.001, 2.0), (0.003, 1.4))
ITIC_UPPER: Curve = ((0.5, 1.2), (inf, 1.1))

_LOW_VOLTAGE_KINDS = (EventKind.SAG, EventKind.INTERRUPTION, EventKind.UNDERVOLTAGE)
_HIGH_VOLTAGE_KINDS = (EventKind.SWELL, EventKind.OVERVOLTAGE, EventKind.TRANSIENT)
RMS_KINDS = (EventKind.SAG, EventKind.SWELL, EventKind.INTERRUPTION)
_CATEGORIES: dict[str, str] = {
    EventKind.UNDERVOLTAGE: "undervoltage",
    EventKind.OVERVOLTAGE: "overvoltage",
    EventKind.FREQUENCY: "power frequency variation",
    EventKind.HARMONICS: "harmonics",
    EventKind.NOTCH: "notching",
    EventKind.FLICKER: "voltage fluctuation",
}


def classify_ieee_1159(kind: str, label: str | None, duration_s: float, frequency_hz: float) -> str | None:
    if kind == EventKind.TRANSIENT:
        return "oscillatory transient" if label == "Oscillatory_Transient" else "impulsive transient"
    if kind not in RMS_KINDS:
        return _CATEGORIES.get(kind)
    # The standard has no instantaneous interruption: its momentary ones start at half a cycle.
    if duration_s * frequency_hz <= 30 and kind != EventKind.INTERRUPTION:
        return f"instantaneous {kind}"
    return f"{'momentary' if duration_s <= 3 else 'temporary' if duration_s <= 60 else 'sustained'} {kind}"


def evaluate_itic(kind: str, voltage_pu: float, duration_s: float, is_open: bool) -> CurveResult | None:
    if kind in _LOW_VOLTAGE_KINDS:
        return _to_curve_result(voltage_pu >= _get_step_level(ITIC_LOWER, duration_s), is_open)
    if kind in _HIGH_VOLTAGE_KINDS:
        return _to_curve_result(voltage_pu <= _get_itic_upper_limit(duration_s), is_open)
    return None


def evaluate_semi_f47(
    kind: str, voltage_pu: float, duration_s: float, is_open: bool, phase_count: int = 1
) -> CurveResult | None:
    """The standard covers sags on one or two phases, so a `phase_count` of three gives None."""
    if kind not in _LOW_VOLTAGE_KINDS or phase_count > 2:
        return None
    return _to_curve_result(voltage_pu >= _get_step_level(SEMI_F47, duration_s), is_open)


def _to_curve_result(is_within: bool, is_open: bool) -> CurveResult:
    """An open event can only become longer and more severe, so only OUTSIDE is final."""
    if not is_within:
        return CurveResult.OUTSIDE
    return CurveResult.UNDECIDED if is_open else CurveResult.WITHIN


def _get_step_level(curve: Curve, duration_s: float) -> float:
    return next(level for max_duration_s, level in curve if duration_s <= max_duration_s)


def _get_itic_upper_limit(duration_s: float) -> float:
    for (from_s, high), (to_s, low) in pairwise(ITIC_UPPER_SLOPE):
        if duration_s <= to_s:
            return high + (low - high) * log(max(duration_s / from_s, 1)) / log(to_s / from_s)
    return _get_step_level(ITIC_UPPER, duration_s)
