"""Charts as data, for the `chart` macro to draw.

Coordinates are percentages of the plot area, so a chart scales to any width while its text keeps its size.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import MAXYEAR, datetime, timedelta
from itertools import count, pairwise, takewhile

import numpy as np
from numpy.typing import ArrayLike

from pqd_shared.arrays import Floats
from pqd_shared.formatting import format_zone

_COLUMNS = 700  # For downsampling: about 1.5 px each on a wide chart.
_MAX_TIME_TICKS = 8
_TIME_STEPS_S = (10, 60, 300, 900, 1800, *(3600 * hours for hours in (1, 2, 3, 6, 12, 24, 48, 96, 168, 336)))


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    logarithmic: bool = False

    def scale_values(self, values: ArrayLike) -> Floats:
        """Return `values` as percentages of the axis, clipped to its range."""
        clipped, ends = np.clip(np.asarray(values, float), self.low, self.high), [self.low, self.high]
        clipped, (low, high) = (np.log(clipped), np.log(ends)) if self.logarithmic else (clipped, ends)
        percentages: Floats = (clipped - low) * (100 / (high - low))
        return percentages

    def scale_value(self, value: float) -> float:
        return round(float(self.scale_values(value)), 2)


@dataclass(frozen=True)
class Line:
    x: ArrayLike
    y: ArrayLike  # NaN breaks the line.
    style: str


@dataclass(frozen=True)
class Marker:
    x: float
    y: float
    shape: str  # dot, cross or diamond
    title: str
    link: str | None = None


@dataclass(frozen=True)
class Band:
    start: float
    end: float
    style: str


@dataclass(frozen=True)
class Chart:
    description: str  # The accessible name, for screen readers.
    x: Axis
    y: Axis
    lines: Sequence[Line] = ()
    markers: Sequence[Marker] = ()
    bands: Sequence[Band] = ()
    legend: Sequence[tuple[str, str]] = ()  # (style or shape, label)

    def format_path(self, line: Line) -> str:
        x, y = _downsample_min_max(self.x.scale_values(line.x), 100 - self.y.scale_values(line.y))
        points = zip(x.tolist(), y.tolist(), strict=True)
        segments = " ".join(f"{a:.2f},{b:.1f}" if b == b else "|" for a, b in points).split("|")
        # The zero-length `h0` segment makes an isolated point visible.
        return "".join(f"M{segment.strip()}h0" for segment in segments if segment.strip())

    def get_scaled_markers(self) -> list[tuple[float, float, Marker]]:
        x = self.x.scale_values([marker.x for marker in self.markers]).round(2)
        y = (100 - self.y.scale_values([marker.y for marker in self.markers])).round(2)
        return list(zip(x.tolist(), y.tolist(), self.markers, strict=True))


def _downsample_min_max(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    """Keep the minimum, the maximum and the first NaN of each of about `_COLUMNS` groups of points."""
    group_size = len(y) // _COLUMNS
    if group_size < 3:
        return x, y
    columns = np.pad(y, (0, -len(y) % group_size), "edge").reshape(-1, group_size)
    starts = np.arange(len(columns)) * group_size
    lowest = np.nan_to_num(columns, nan=np.inf).argmin(axis=1)
    highest = np.nan_to_num(columns, nan=-np.inf).argmax(axis=1)
    breaks = np.isnan(columns).argmax(axis=1)
    indices = np.unique(np.minimum(starts + np.stack([lowest, highest, breaks]), len(y) - 1))
    return x[indices], y[indices]


def build_number_axis(title: str, low: float, high: float, tick_count: int = 5, min_step: float = 0) -> Axis:
    """Return an axis from `low` to `high`, with about `tick_count` ticks at round numbers."""
    high = high if high > low else low + 1
    raw_step = max((high - low) / tick_count, min_step)
    power = 10 ** math.floor(math.log10(raw_step))
    factors = (1, 2, 5, 10) if min_step else (1, 2, 2.5, 5, 10)
    step = next(power * factor for factor in factors if power * factor >= raw_step)
    steps = range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    ticks = [(n * step, f"{n * step:,.7g}".replace("-", "\N{MINUS SIGN}")) for n in steps]
    return Axis(title, low, high, ticks)


def fit_axis(title: str, values: ArrayLike, low: float, high: float) -> Axis:
    """Return an axis that spans `values` and at least `low` to `high`, so that noise is not magnified."""
    low = float(np.fmin.reduce(np.ravel(values), initial=low))
    high = float(np.fmax.reduce(np.ravel(values), initial=high))
    margin = (high - low) / 20
    return build_number_axis(title, low - margin if low < 0 else max(low - margin, 0), high + margin, 6)


def build_time_axis(since: datetime, until: datetime) -> Axis:
    """Return an axis in Unix time, with ticks at round times in `until`'s time zone."""
    span_s = max(until.timestamp() - since.timestamp(), 1)
    raw_step_s = span_s / _MAX_TIME_TICKS
    since = since.astimezone(until.tzinfo) if until.tzinfo else since
    midnight = since.replace(hour=0, minute=0, second=0, microsecond=0)
    candidates: Iterator[tuple[datetime, str]]
    if step_s := next((step for step in _TIME_STEPS_S if step >= raw_step_s), None):
        first = math.ceil((since - midnight).total_seconds() / step_s)
        times = (midnight + timedelta(seconds=n * step_s) for n in count(first))
        candidates = ((time, _format_tick(time, step_s)) for time in times)
    else:
        candidates = _iter_month_ticks(midnight, math.ceil(raw_step_s / (30 * 86_400)))
    visible = takewhile(lambda tick: tick[0].timestamp() <= until.timestamp(), candidates)
    # A wall-clock time that summer time skips has the Unix time of a later tick, which replaces it.
    ticks = {time.timestamp(): name for time, name in visible if time.timestamp() >= since.timestamp()}
    zones = " then ".join(dict.fromkeys(map(format_zone, (since, until))))
    return Axis(f"Time, {zones}", since.timestamp(), since.timestamp() + span_s, sorted(ticks.items()))


def _iter_month_ticks(since: datetime, min_months: int) -> Iterator[tuple[datetime, str]]:
    step = next((n for n in (1, 2, 3, 6) if n >= min_months), math.ceil(min_months / 12) * 12)
    for months in range(0, (MAXYEAR - since.year) * 12, step):
        time = since.replace(year=since.year + months // 12, month=months % 12 + 1, day=1)
        yield time, f"{time:%b}" if months % 12 else str(time.year)


def _format_tick(time: datetime, step_s: float) -> str:
    if time.hour == time.minute == time.second == 0:
        return f"{time.day} {time:%b}"
    return f"{time:%H:%M:%S}" if step_s < 60 else f"{time:%H:%M}"


def build_steps(corners: Sequence[tuple[float, float]], start: float) -> list[tuple[float, float]]:
    """Return the vertices, from x = `start`, of a step function whose `corners` are (last x, level)."""
    edges = pairwise([start, *(x for x, _ in corners)])
    return [(x, level) for pair, (_, level) in zip(edges, corners, strict=True) for x in pair]
