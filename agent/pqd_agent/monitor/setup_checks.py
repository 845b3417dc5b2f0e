"""Detects configuration and wiring errors that would otherwise be reported as supply events."""

from collections.abc import Sequence
from math import sqrt

import numpy as np

from pqd_agent.monitor.dsp.cycles import MIN_TRANSIENT_SAMPLES, Cycle
from pqd_agent.monitor.dsp.dc_offset import DcOffsetFilter
from pqd_agent.monitor.dsp.frequency import RANGE_PU, describe_out_of_range, fit_sine, measure_out_of_range
from pqd_agent.monitor.measurements.aggregation import ROTATE_120

INITIAL_CYCLE_COUNT = 50  # A real sag this long, even on every phase from the very first sample, is unlikely.
_PRE_FAULT_CYCLES = 4  # The level is measured on these, since a relay's record has a fault soon after.
_TOLERANCE = 0.1  # A healthy supply is itself this far from nominal.
_MAX_NOISE_PU = 0.2  # Noise on a de-energized line stays below this.
_MIN_TRANSFORMER_RATIO = 1.95
_CAUSES = (
    (1 / sqrt(3), "--nominal is line to line, and the channels are line to neutral (a factor of √3)"),
    (sqrt(3), "--nominal is line to neutral, and the channels are line to line (a factor of √3)"),
    (1 / sqrt(2), "--nominal is the peak, not the RMS (a factor of √2)"),
)


def check_source_setup(
    cycles: Sequence[Cycle], nominal_v: float, frequency_hz: float, dc_filter: DcOffsetFilter
) -> list[str]:
    """Return a warning for each setup error that a source's first `cycles` indicate."""
    warnings = (
        _check_nominal(cycles, nominal_v),
        _check_frequency(cycles, frequency_hz) or _check_waveform(cycles),
        _check_sample_rate(cycles),
        _check_offset(dc_filter, nominal_v),
        _check_rotation(cycles),
    )
    return [warning for warning in warnings if warning]


def _check_nominal(cycles: Sequence[Cycle], nominal_v: float) -> str | None:
    rms = np.array([cycle.rms for cycle in cycles])
    reaches_nominal = (np.abs(rms - 1) < _TOLERANCE).all(axis=1).any()
    first, rms = cycles[:_PRE_FAULT_CYCLES], rms[:_PRE_FAULT_CYCLES]
    has_fundamental = all(cycle.has_fundamental(phase) for cycle in first for phase in range(len(cycle.rms)))
    level = float(np.median(rms))
    if reaches_nominal or not (np.ptp(rms) < 2 * _TOLERANCE * level and has_fundamental):
        return None
    message = f"The source has read {level * nominal_v:.6g} V from its start; --nominal is {nominal_v:g} V."
    for factor, cause in _CAUSES:
        if abs(level / factor - 1) < _TOLERANCE:
            return f"{message} Most likely {cause}: try --nominal {nominal_v * factor:.6g}."
    if (ratio := max(level, 1 / level)) > _MIN_TRANSFORMER_RATIO:
        return (
            f"{message} Most likely a transformer ratio or a gain of about {ratio:,.4g} is "
            f"{'missing' if level < 1 else 'applied too often'}: set --scale, or correct --nominal."
        )
    return None


def _check_frequency(cycles: Sequence[Cycle], frequency_hz: float) -> str | None:
    first = cycles[:4]
    rate_hz = first[0].rate_hz
    if len(first) < 4 or not all(cycle.is_contiguous and cycle.rate_hz == rate_hz for cycle in first[1:]):
        return None
    samples = np.concatenate([cycle.samples for cycle in first], axis=1)
    range_hz = frequency_hz * RANGE_PU[0], frequency_hz * RANGE_PU[1]
    is_energized = max(first[0].rms) > _MAX_NOISE_PU
    if is_energized and (measured_hz := measure_out_of_range(samples, rate_hz, range_hz)):
        return describe_out_of_range(measured_hz, range_hz)
    fit = fit_sine(samples, rate_hz, np.linspace(*range_hz, 301))
    if not fit.is_sine:
        return None
    message = f"The supply starts at {fit.frequency_hz:.0f} Hz, not {frequency_hz:g} Hz"
    if any(abs(fit.frequency_hz / hz - 1) < 0.01 < abs(hz / frequency_hz - 1) for hz in (50, 60)):
        return f"{message}. Most likely --frequency or --rate is wrong."
    return None


def _check_rotation(cycles: Sequence[Cycle]) -> str | None:
    """Warn if the negative sequence is most of the voltage in every one of `cycles`."""
    for cycle in cycles:
        if len(cycle.phasors) < 3:
            return None
        a, b, c = cycle.phasors
        if abs(a + b / ROTATE_120 + c * ROTATE_120) / 3 < max(_MAX_NOISE_PU, 0.8 * max(cycle.rms)):
            return None
    return (
        "The phase sequence is reversed (A, C, B), so unbalance reads 100 %. If that is the system's normal "
        "rotation, exchange two phases in the wiring or in --channels."
    )


def _check_waveform(cycles: Sequence[Cycle]) -> str | None:
    is_energized = all(max(cycle.rms) > _MAX_NOISE_PU for cycle in cycles)
    has_frequency = 2 * sum(cycle.frequency_hz is not None for cycle in cycles) > len(cycles)
    has_fundamental = any(abs(c.phasors[phase]) > rms / 2 for c in cycles for phase, rms in enumerate(c.rms))
    if has_frequency or has_fundamental or not is_energized:
        return None
    return (
        "The samples contain no sine near 50 or 60 Hz, so their events are invalid. "
        "Check --rate, and a pipe's --phases and --sample-type."
    )


def _check_offset(dc_filter: DcOffsetFilter, nominal_v: float) -> str | None:
    if dc_filter.levels_pu is None:
        return None
    levels = ", ".join(f"{level_pu * nominal_v * sqrt(2):.5g}" for level_pu in dc_filter.levels_pu.ravel())
    return f"The samples have a constant DC offset of {levels} V. It is attributed to the ADC and removed."


def _check_sample_rate(cycles: Sequence[Cycle]) -> str | None:
    last = cycles[-1]
    if last.resolves_transients:
        return None
    return (
        f"At {last.rate_hz * last.period_s:.0f} samples a cycle, notches and transients cannot be seen, "
        f"and none is reported. They need {MIN_TRANSIENT_SAMPLES} or more."
    )
