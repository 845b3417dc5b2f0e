"""Ten-minute aggregates, aligned to the clock where the time is known."""

from cmath import rect
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from math import inf, sqrt, sumprod, tau

from pqd_agent.monitor.dsp.cycles import ENERGIZED_PU, Cycle
from pqd_agent.signals import CircuitInfo
from pqd_agent.standards import PHASES

INTERVAL_S = 600
_MAX_CLOCK_CORRECTION_S = 1.0  # A smaller backward correction of the clock does not reopen an interval.
_BATCH_CYCLES = 50  # RMS and frequency use every cycle; THD and unbalance use one in this many.
ROTATE_120 = rect(1, tau / 3)


@dataclass(frozen=True)
class Trend:
    """One interval. Lists are by phase. A value is None without the voltage or the phases to measure it."""

    circuit: int
    start_s: float
    time: datetime | None
    covered_s: float  # The duration of the samples in the interval.
    rms_min_pu: list[float]
    rms_mean_pu: list[float]
    rms_max_pu: list[float]
    thd: list[float | None]
    unbalance: float | None  # Negative sequence over positive, at most 1.
    frequency_min_hz: float | None
    frequency_mean_hz: float | None
    frequency_max_hz: float | None
    stated_phases: str = ""  # As in `CircuitInfo`.

    @property
    def phases(self) -> str:
        return self.stated_phases or PHASES[: len(self.thd)]

    def to_json(self) -> dict[str, object]:
        return {
            "circuit": self.circuit,
            "phases": list(self.phases),
            "start_s": self.start_s,
            "time": self.time and self.time.isoformat(),
            "covered_s": self.covered_s,
            "rms_min_pu": self.rms_min_pu,
            "rms_mean_pu": self.rms_mean_pu,
            "rms_max_pu": self.rms_max_pu,
            "thd": self.thd,
            "unbalance": self.unbalance,
            "frequency_min_hz": self.frequency_min_hz,
            "frequency_mean_hz": self.frequency_mean_hz,
            "frequency_max_hz": self.frequency_max_hz,
        }


@dataclass(frozen=True)
class _Statistics:
    """Running statistics of one quantity."""

    count: int = 0
    total: float = 0.0
    square_total: float = 0.0
    minimum: float = inf
    maximum: float = -inf

    def add_values(self, values: Sequence[float]) -> _Statistics:
        if not values:
            return self
        return _Statistics(
            self.count + len(values),
            self.total + sum(values),
            self.square_total + sumprod(values, values),
            min(self.minimum, *values),
            max(self.maximum, *values),
        )

    @property
    def rms(self) -> float | None:
        return round(sqrt(self.square_total / self.count), 4) if self.count else None


@dataclass(frozen=True)
class _Interval:
    """The totals of one interval. It is immutable, so another thread can read it."""

    unix_s: float  # Its start.
    origin_s: float  # The signal's origin when it began.
    rms: tuple[_Statistics, ...]  # By phase, of the half-cycle RMS.
    thd: tuple[_Statistics, ...]
    unbalance: _Statistics = _Statistics()
    frequency: _Statistics = _Statistics()
    covered_s: float = 0.0

    def add_cycles(self, cycles: Sequence[Cycle]) -> _Interval:
        if not cycles:
            return self
        readings = [rms for cycle in cycles for rms in (cycle.half_cycle_offset_rms, cycle.rms) if rms]
        sample = cycles[len(cycles) // 2]
        has_thd = [
            rms > ENERGIZED_PU and sample.has_fundamental(phase) for phase, rms in enumerate(sample.rms)
        ]
        has_unbalance = len(sample.phasors) == 3 and max(sample.rms) > ENERGIZED_PU
        return _Interval(
            self.unix_s,
            self.origin_s,
            tuple(map(_Statistics.add_values, self.rms, zip(*readings, strict=True), strict=True)),
            tuple(thd.add_values([sample.thd[p]]) if has_thd[p] else thd for p, thd in enumerate(self.thd)),
            self.unbalance.add_values([compute_unbalance(*sample.phasors)] if has_unbalance else []),
            self.frequency.add_values([cycle.frequency_hz for cycle in cycles if cycle.frequency_hz]),
            self.covered_s + sum([cycle.end_s - cycle.start_s for cycle in cycles]),
        )


class TenMinuteAggregator:
    """Aggregates RMS, THD and unbalance as the root of the mean square (IEC 61000-4-30)."""

    # One attribute, so that a reader never sees a cycle both in the totals and pending.
    _state: tuple[_Interval, list[Cycle]]

    def __init__(self, circuit: CircuitInfo) -> None:
        self._circuit = circuit
        self._start_interval(inf)

    def process_cycle(self, cycle: Cycle) -> Trend | None:
        trend, unix_s = None, self._circuit.origin_s + cycle.start_s + 1e-6
        if not -_MAX_CLOCK_CORRECTION_S <= unix_s - self._state[0].unix_s < INTERVAL_S:
            trend = self.flush_trend()
            self._start_interval(unix_s // INTERVAL_S * INTERVAL_S)
        interval, cycles = self._state
        cycles.append(cycle)
        if len(cycles) == _BATCH_CYCLES:
            self._state = interval.add_cycles(cycles), []
        return trend

    def flush_trend(self) -> Trend | None:
        trend = self.get_unfinished_trend()
        self._start_interval(inf)
        return trend

    def get_unfinished_trend(self) -> Trend | None:
        """Return the current interval up to the last cycle. Safe to call from another thread."""
        interval, cycles = self._state
        interval = interval.add_cycles(tuple(cycles))
        if not interval.rms[0].count:
            return None
        frequency = interval.frequency
        start_s = interval.unix_s - interval.origin_s
        return Trend(
            self._circuit.circuit,
            round(start_s, 6),
            self._circuit.to_clock_time(start_s, interval.origin_s),
            round(interval.covered_s, 3),
            [round(rms.minimum, 4) for rms in interval.rms],
            [rms.rms or 0.0 for rms in interval.rms],
            [round(rms.maximum, 4) for rms in interval.rms],
            [thd.rms for thd in interval.thd],
            interval.unbalance.rms,
            round(frequency.minimum, 3) if frequency.count else None,
            round(frequency.total / frequency.count, 3) if frequency.count else None,
            round(frequency.maximum, 3) if frequency.count else None,
            self._circuit.stated_phases,
        )

    def _start_interval(self, unix_s: float) -> None:
        empty = (_Statistics(),) * len(self._circuit.channels)
        self._state = _Interval(unix_s, self._circuit.origin_s, empty, empty), []


def compute_unbalance(a: complex, b: complex, c: complex) -> float:
    """Return the negative sequence over the positive, capped at 1, which a reversed rotation reaches."""
    positive, negative = (abs(a + b * shift + c / shift) for shift in (ROTATE_120, 1 / ROTATE_120))
    return negative / positive if negative < positive else 1.0
