"""Event kinds, curve results and their display formats, shared by the agent and the coordinator."""

from enum import StrEnum, auto
from math import sqrt

from pqd_shared.formatting import format_duration


class EventKind(StrEnum):
    """The `kind` of an event. The values are public: they are stored, sent and served as JSON."""

    SAG = auto()
    SWELL = auto()
    INTERRUPTION = auto()
    UNDERVOLTAGE = auto()
    OVERVOLTAGE = auto()
    FREQUENCY = auto()
    TRANSIENT = auto()
    HARMONICS = auto()
    NOTCH = auto()
    FLICKER = auto()
    GAP = auto()  # Samples are missing.
    STORM = auto()  # Transients so frequent that they are merged into one event.


class CurveResult(StrEnum):
    """An event's position relative to a ride-through curve (ITIC or SEMI F47). The values are public."""

    OUTSIDE = auto()
    WITHIN = auto()
    UNDECIDED = auto()


_LOW_VOLTAGE_KINDS = (EventKind.SAG, EventKind.INTERRUPTION, EventKind.UNDERVOLTAGE)
# What `magnitude_pu` measures for each kind, and the voltage of 1 pu over the nominal RMS.
_QUANTITIES: dict[str, tuple[str, float]] = {
    **dict.fromkeys(_LOW_VOLTAGE_KINDS, ("residual voltage", 1)),
    **dict.fromkeys((EventKind.SWELL, EventKind.OVERVOLTAGE, EventKind.STORM), ("maximum voltage", 1)),
    EventKind.TRANSIENT: ("peak deviation", sqrt(2)),
    EventKind.NOTCH: ("notch depth", sqrt(2)),
    EventKind.FLICKER: ("RMS fluctuation", 1),
    EventKind.HARMONICS: ("THD", 0),
    EventKind.FREQUENCY: ("frequency", 0),
}


def get_itic_region(kind: str) -> str:
    """Return the region in which an event of `kind` lies when it is outside the ITIC curve."""
    return "no-damage region" if kind in _LOW_VOLTAGE_KINDS else "prohibited region"


def format_voltage(volts: float, nominal_v: float) -> str:
    return f"{volts / 1000:.2f} kV" if nominal_v >= 1000 else f"{volts:.1f} V"


def describe_magnitude(
    kind: str, magnitude_pu: float, nominal_v: float | None = None, nominal_hz: float | None = None
) -> tuple[str, str]:
    """Return the quantity's name and its value: in per cent, and in V or Hz if the nominal is known."""
    quantity, rms_ratio = _QUANTITIES.get(kind, ("magnitude", 0))
    value = f"{'±' * (kind == EventKind.FLICKER)}{magnitude_pu * 100:.1f} %"
    if kind == EventKind.FREQUENCY:
        value = f"{magnitude_pu * nominal_hz:.2f} Hz" if nominal_hz else f"{value} of nominal"
    elif nominal_v and rms_ratio:
        value += f" ({format_voltage(magnitude_pu * rms_ratio * nominal_v, nominal_v)})"
    return quantity, value


def format_magnitude(kind: str, magnitude_pu: float | None) -> str | None:
    return None if magnitude_pu is None else " ".join(describe_magnitude(kind, magnitude_pu))


def format_event_duration(seconds: float, is_open: bool, end_unknown: bool) -> str:
    if end_unknown:
        return f"over {format_duration(seconds)}"
    return f"{format_duration(seconds)} so far" if is_open else format_duration(seconds)
