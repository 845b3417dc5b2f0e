"""Estimates the nominal voltage and frequency of a recording that does not state them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from pqd_agent.monitor.dsp.cycles import MIN_SAMPLES_PER_CYCLE
from pqd_agent.monitor.dsp.frequency import RANGE_PU, describe_out_of_range, fit_sine, measure_out_of_range
from pqd_agent.signals import CircuitInfo, SampleBlock
from pqd_shared.arrays import Floats
from pqd_shared.errors import InputError

_SEGMENT_S = 0.06  # About three cycles.
_MIN_SEGMENT_S = 0.025  # Two cycles at 60 Hz, with room for rounding and a fast supply.
_LOOK_AHEAD_S = 2.0  # The first sine may be induced voltage on a line that is about to be energized.
_MIN_ENERGIZED_RATIO = 0.15  # A level below this fraction of a later one is induced voltage.
_MAX_RIPPLE, _LEVEL_TOLERANCE = 0.03, 0.1
_MAX_UNBALANCE = 0.15  # A phase further than this from the median is faulted or de-energized.
_MAX_CYCLE_RESIDUAL = 0.02  # The residual ratio of a sine with 14 % THD.
_NOISE_FIT_INTERVAL = 50  # Fitting is slow, so noise of constant level is fitted once in this many segments.


class NoVoltageError(InputError):
    """The channels hold noise, or nothing."""


class FrequencyOutOfRangeError(NoVoltageError):
    """The channels hold a sine, below half or above twice the nominal frequency."""


class SignalTooShortError(InputError):
    """There are too few cycles to measure."""


@dataclass(frozen=True)
class _Estimate:
    rms_v: float
    frequency_hz: float
    is_steady: bool
    is_balanced: bool


def estimate_nominal(circuit: CircuitInfo, blocks: Iterable[SampleBlock]) -> CircuitInfo:
    """Return `circuit` with its missing nominal values measured on the first steady cycles of `blocks`."""
    if circuit.frequency_hz and circuit.nominal_v:
        return circuit
    estimates: list[_Estimate] = []
    range_hz, first_segment = _get_range_hz(circuit), None
    segment_count, noise_v = 0, -1.0
    for volts, rate_hz in _split_segments(blocks):
        segment_count, first_segment = segment_count + 1, first_segment or (volts, rate_hz)
        level_v = float(volts.std(axis=1, dtype=np.float64).max())
        is_fit_due = segment_count <= _NOISE_FIT_INTERVAL or segment_count % _NOISE_FIT_INTERVAL == 0
        if abs(level_v - noise_v) <= noise_v / 4 and not is_fit_due:
            continue
        estimate = _measure_segment(volts, rate_hz, np.arange(range_hz[0], range_hz[1] + 1))
        noise_v = -1.0 if estimate else level_v
        estimates += [estimate] if estimate else []
        if len(estimates) * _SEGMENT_S >= _LOOK_AHEAD_S:
            break
    if not first_segment:
        raise SignalTooShortError(
            "It is too short to measure: two cycles are needed. Record for longer, or check --rate."
        )
    if not estimates and (measured_hz := measure_out_of_range(*first_segment, range_hz)):
        raise FrequencyOutOfRangeError(describe_out_of_range(measured_hz, range_hz))
    if not (selected := _select_nominal(estimates, *first_segment, circuit.frequency_hz)):
        raise NoVoltageError(
            f"There is no live voltage on {', '.join(circuit.channels)}: nothing there is a sine near 50 or "
            "60 Hz. Check --channels and --rate."
        )
    return replace(
        circuit,
        frequency_hz=circuit.frequency_hz or (50.0 if selected.frequency_hz < 55 else 60.0),
        nominal_v=circuit.nominal_v or float(f"{selected.rms_v:.5g}"),
    )


def is_start_out_of_range(circuit: CircuitInfo, blocks: Iterable[SampleBlock]) -> bool:
    """Whether `blocks` begin with a sine that is too far from the nominal frequency to track."""
    segment = next(_split_segments(blocks), None)
    return bool(segment and measure_out_of_range(*segment, _get_range_hz(circuit)))


def _get_range_hz(circuit: CircuitInfo) -> tuple[float, float]:
    return RANGE_PU[0] * (circuit.frequency_hz or 50), RANGE_PU[1] * (circuit.frequency_hz or 60)


def _select_nominal(
    estimates: list[_Estimate], first_volts: Floats, rate_hz: float, stated_hz: float | None
) -> _Estimate | None:
    """Return the first steady one of `estimates`, or the first cycle's if a fault follows it at once."""
    if not estimates:
        cycles = (_measure_first_cycle(first_volts, rate_hz, hz) for hz in [stated_hz or 50, stated_hz or 60])
        return next(filter(None, cycles), None)
    highest_v = max(estimate.rms_v for estimate in estimates)
    supply = [estimate for estimate in estimates if estimate.rms_v > _MIN_ENERGIZED_RATIO * highest_v]
    first, last = supply[0], supply[-1]
    if first.is_balanced and last.is_balanced and _is_same_level(last, first):
        # With flicker, the steadiest segment may be inside a sag.
        supply = [estimate for estimate in supply if _is_same_level(estimate, first)]
    selected = max(supply, key=lambda item: (item.is_steady, item.is_steady and item.is_balanced))
    cycle = _measure_first_cycle(first_volts, rate_hz, selected.frequency_hz)
    if not cycle or cycle.rms_v < _MIN_ENERGIZED_RATIO * highest_v:
        return selected
    if not selected.is_balanced:
        return cycle
    # A later level that is lower is a sag. One that is higher is the recovery, unless it falls back.
    is_normal = cycle.rms_v > selected.rms_v or _is_same_level(last, cycle)
    return cycle if is_normal and not _is_same_level(selected, cycle) else selected


def _measure_first_cycle(volts: Floats, rate_hz: float, frequency_hz: float) -> _Estimate | None:
    """Return the first cycle of `volts` [phases, n], if it is a clean, balanced sine of `frequency_hz`."""
    period = rate_hz / frequency_hz
    if not MIN_SAMPLES_PER_CYCLE <= period <= volts.shape[1]:
        return None
    cycle = volts[:, : ceil(period)].astype(np.float64)
    residual_ratio = fit_sine(cycle, rate_hz, np.array([frequency_hz])).residual_ratio
    weights = np.minimum(period - np.arange(cycle.shape[1]), 1) / period  # The last sample counts in part.
    levels = np.sqrt(np.square(cycle - (cycle @ weights)[:, None]) @ weights)
    if residual_ratio > _MAX_CYCLE_RESIDUAL or np.ptp(levels) > _LEVEL_TOLERANCE * levels.max():
        return None
    return _Estimate(float(levels.mean()), frequency_hz, is_steady=True, is_balanced=True)


def _is_same_level(estimate: _Estimate, other: _Estimate) -> bool:
    return abs(estimate.rms_v / other.rms_v - 1) < _LEVEL_TOLERANCE


def _split_segments(blocks: Iterable[SampleBlock]) -> Iterator[tuple[Floats, float]]:
    """Yield contiguous segments as [phases, n], with their rate. A truncated one must hold two cycles."""
    buffer: list[Floats] = []
    count, last = 0, None
    for block in blocks:
        if last and (abs(block.rate_hz / last.rate_hz - 1) > 0.01 or not block.is_contiguous_with(last)):
            if count >= _MIN_SEGMENT_S * last.rate_hz:
                yield np.concatenate(buffer).T, last.rate_hz
            buffer, count = [], 0
        buffer.append(block.values)
        count, last = count + len(block.values), block
        if count >= (size := max(1, round(_SEGMENT_S * block.rate_hz))):
            volts = np.concatenate(buffer)
            yield from ((volts[i : i + size].T, block.rate_hz) for i in range(0, count - size + 1, size))
            buffer, count = [volts[count - count % size :]], count % size
    if last and count >= _MIN_SEGMENT_S * last.rate_hz:
        yield np.concatenate(buffer).T, last.rate_hz


def _measure_segment(volts: Floats, rate_hz: float, candidates_hz: Floats) -> _Estimate | None:
    if rate_hz < 50 * MIN_SAMPLES_PER_CYCLE:
        return None
    volts = volts.astype(np.float64)
    fit = fit_sine(volts, rate_hz, candidates_hz)
    if not fit.is_sine:
        return None
    fit = fit_sine(volts, rate_hz, fit.frequency_hz + np.linspace(-0.5, 0.5, 11))
    is_in_range = candidates_hz[0] - 0.45 < fit.frequency_hz < candidates_hz[-1] + 0.45
    if not is_in_range or volts.shape[1] < (period := rate_hz / fit.frequency_hz):
        return None
    volts -= volts[:, : round(volts.shape[1] // period * period)].mean(axis=1, keepdims=True)  # DC offset.
    # Window edges fall between samples, so the cumulative sum is interpolated.
    edges = np.arange(0, volts.shape[1] + 1e-6, period / 2)
    sums = np.array([np.interp(edges, range(len(row) + 1), np.append(0, np.cumsum(row**2))) for row in volts])
    rms = np.sqrt((sums[:, 2:] - sums[:, :-2]) / period)
    levels = rms.mean(axis=1)
    energized = np.sort(levels[levels > levels.max() / 2])
    rms = rms[np.abs(levels / energized[len(energized) // 2] - 1) < _MAX_UNBALANCE]
    is_steady = bool((np.ptp(rms, axis=1) < _MAX_RIPPLE * rms.mean(axis=1)).all())
    return _Estimate(float(rms.mean()), fit.frequency_hz, is_steady, len(rms) == len(volts))
