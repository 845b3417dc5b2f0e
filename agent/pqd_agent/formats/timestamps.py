"""Conversion of individually timestamped samples to evenly spaced blocks.

Timestamps are rounded or jittered, so the rate is estimated from a run of similar steps, and an isolated long
step is a gap. A rate is kept while it tracks the timestamps, so that rounding never appears as a rate change.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from pqd_agent.formats.variable_step import has_variable_step, resample_evenly
from pqd_agent.signals import SampleBlock
from pqd_shared.arrays import Floats
from pqd_shared.errors import InputError
from pqd_shared.limits import MAX_RATE_HZ

type _TimedRows = tuple[Floats, Floats]  # Times in seconds, and values shaped [samples, columns].

_STEP_TOLERANCE = 0.3  # Relative. A lost sample doubles a step; frequency tracking changes it by percents.
_MAX_RATE_STEP = 0.003  # Relative limit for coarse timestamps. More would be measured as frequency drift.
_MIN_BATCH_SAMPLES = 5000  # Enough to separate jitter from gaps, and to fit coarse timestamps.
_MAX_BUFFERED_VALUES = 1 << 22  # 32 MB, buffered until the timestamp changes.
_EDGE_STEPS = 40  # With fixed significant digits, the resolution is worst at one end of a batch.
_MIN_RUN_COUNT = 3  # The first and last runs may be partial, and a line fit needs two complete ones.


class _TimestampRuns:
    """Runs of rows that share a timestamp, as when a logger writes whole seconds."""

    def __init__(self, times_s: Floats) -> None:
        self.start_rows: NDArray[np.intp] = np.append(0, np.flatnonzero(np.diff(times_s)) + 1)
        self.row_counts: NDArray[np.intp] = np.diff(self.start_rows, append=len(times_s))
        self.timestamps_s: Floats = times_s[self.start_rows]

    def estimate_spacing_s(self) -> float:
        """Return the approximate interval between samples."""
        return float(np.median(np.diff(self.timestamps_s) / self._count_adjacent_rows()))

    def get_max_step_s(self) -> float:
        """Return the largest timestamp step that the adjacent row counts explain. A larger one is a gap."""
        steps = np.diff(self.timestamps_s)
        return float(steps[steps <= (2 * self._count_adjacent_rows() + 1) * self.estimate_spacing_s()].max())

    def fit_sample_times(self) -> tuple[Floats, float]:
        """Return each row's time, from a linear fit through the complete runs' centers, and its error."""
        centers, weights = (self.start_rows + (self.row_counts - 1) / 2)[1:-1], 1 / self.row_counts[1:-1]
        line = np.polynomial.Polynomial.fit(centers, self.timestamps_s[1:-1], 1, w=weights)
        times_s: Floats = line(np.arange(self.row_counts.sum()))
        error_s = float(np.average(np.abs(line(centers) - self.timestamps_s[1:-1]), weights=weights))
        return times_s, max(3 * error_s, 2 * float(times_s[1] - times_s[0]))

    def _count_adjacent_rows(self) -> NDArray[np.intp]:
        return np.maximum(self.row_counts[:-1], self.row_counts[1:])


def iter_timestamped_blocks(batches: Iterable[_TimedRows], name: str) -> Iterator[SampleBlock]:
    """Yield blocks from `batches`. Signal time 0 is the first timestamp."""
    builder = _BlockBuilder(name)
    buffered: list[_TimedRows] = []
    for batch in batches:
        buffered.append(batch)
        times_s = np.concatenate([times for times, _ in buffered])
        is_full = sum(values.size for _, values in buffered) > _MAX_BUFFERED_VALUES
        if count := _count_ready_samples(times_s, is_full):
            values = np.concatenate([values for _, values in buffered])
            yield from builder.build_blocks(times_s[: count + 1], values[: count + 1], count)
            buffered = [(times_s[count:], values[count:])]
    if buffered:
        times_s, values = map(np.concatenate, zip(*buffered, strict=True))
        yield from builder.build_blocks(times_s, values, len(values))


def _count_ready_samples(times_s: Floats, is_full: bool) -> int:
    """Return how many samples to release, so that both they and the remainder suffice for a rate."""
    if len(times_s) < 2 * _MIN_BATCH_SAMPLES:
        return 0
    changes, count = np.flatnonzero(np.diff(times_s)), len(times_s) - _MIN_BATCH_SAMPLES
    if len(changes) > 2 * _MIN_RUN_COUNT and changes[_MIN_RUN_COUNT] < count:
        count = min(count, int(changes[-_MIN_RUN_COUNT]))
        return count if count >= _MIN_BATCH_SAMPLES or is_full else 0
    return count if is_full else 0


def unwrap_timestamps(batches: Iterable[_TimedRows], period_s: float) -> Iterator[_TimedRows]:
    """Unwrap the times of `batches` modulo `period_s`: midnight, or a counter's overflow."""
    last: Floats = np.empty(0)
    for times_s, values in batches:
        with np.errstate(invalid="ignore"):
            times_s = np.unwrap(np.concatenate([last, times_s]), period=period_s)[len(last) :]
        last = times_s[-1:]
        yield times_s, values


def _remove_outliers(times_s: Floats) -> Floats:
    """Interpolate each isolated late timestamp in `times_s`, so that it does not become a gap."""
    steps = np.diff(times_s)
    mean_steps = (steps[1:-2] + steps[2:-1]) / 2
    is_outlier = np.isclose(mean_steps, steps[:-3], 0.05, 0) & np.isclose(mean_steps, steps[3:], 0.05, 0)
    corrected_s = times_s.copy()
    corrected_s[2:-2] = np.where(is_outlier, times_s[1:-3] + mean_steps, times_s[2:-2])
    return corrected_s


class _BlockBuilder:
    def __init__(self, name: str) -> None:
        self._name = name
        self._origin_s: float | None = None
        self._rate_hz = 0.0
        self._end_s = 0.0
        self._is_variable_step = False
        self._bias_s = 0.0  # The first sample's time minus its coarse timestamp.

    def build_blocks(self, times_s: Floats, values: Floats, sample_count: int) -> Iterator[SampleBlock]:
        """Yield the first `sample_count` rows as blocks. Any further row starts the next batch."""
        if self._origin_s is None:
            self._origin_s = float(times_s[0])
        times_s = times_s - self._origin_s
        steps = np.diff(times_s)
        if len(steps) == 0:
            return
        jitter_s = self._estimate_jitter_s(times_s, steps)
        self._is_variable_step = self._is_variable_step or has_variable_step(times_s, values)
        if self._is_variable_step:
            for block in resample_evenly(times_s, values, self._end_s):
                self._end_s = block.end_s
                yield block
            return
        values = values[:sample_count]
        if steps.min() > 0:
            times_s = _remove_outliers(times_s)
            steps = np.diff(times_s)
        tolerances_s = np.maximum(_STEP_TOLERANCE * np.minimum(steps[:-1], steps[1:]), jitter_s)
        edges = [0, *(np.flatnonzero(np.abs(np.diff(steps)) > tolerances_s) + 1).tolist(), len(values)]
        for start, end in pairwise(edges):
            run_s = times_s[start : end + 1]
            if len(run_s) > 2 and not steps[start:end].all():
                fitted_s, error_s = self._fit_even_times(run_s, times_s)
                yield self._build_block(fitted_s, values[start:end], jitter_s, min(error_s, jitter_s))
            elif len(run_s) > 2:
                yield self._build_block(run_s, values[start:end], jitter_s, jitter_s)
            elif self._rate_hz:  # The sample before a gap.
                start_s = self._align_start_s(float(run_s[0]), jitter_s)
                self._end_s = start_s + 1 / self._rate_hz
                yield SampleBlock(values[start : start + 1], self._rate_hz, start_s)

    def _estimate_jitter_s(self, times_s: Floats, steps: Floats) -> float:
        if not np.isfinite(steps).all() or np.count_nonzero(steps) < min(_MIN_RUN_COUNT, len(steps)):
            raise InputError(f"{self._name} has missing or too coarse timestamps. Give --rate.")
        if steps.min() < 0:
            raise InputError(
                f"{self._name}: time runs backwards {times_s[steps.argmin()]:g} s after the first sample. "
                "Sort the rows by time, or split the file there."
            )
        if steps.min() == 0:  # Timestamps are coarser than the samples.
            return 1.5 * _TimestampRuns(times_s).get_max_step_s()
        if len(changes := np.abs(np.diff(steps))) == 0:
            return 0.0
        parts = (changes, 95), (changes[:_EDGE_STEPS], 75), (changes[-_EDGE_STEPS:], 75)
        return 2.5 * max(float(np.percentile(part, rank, method="lower")) for part, rank in parts)

    def _fit_even_times(self, run_s: Floats, batch_s: Floats) -> tuple[Floats, float]:
        if np.count_nonzero(np.diff(run_s)) >= _MIN_RUN_COUNT:
            fitted_s, error_s = _TimestampRuns(run_s).fit_sample_times()
        else:
            spacing_s = 1 / self._rate_hz if self._rate_hz else _TimestampRuns(batch_s).estimate_spacing_s()
            fitted_s, error_s = run_s.mean() + spacing_s * (np.arange(len(run_s)) - len(run_s) / 2), np.inf
        if not self._rate_hz:
            self._bias_s = float(fitted_s[0] - run_s[0])
        return fitted_s - self._bias_s, error_s

    def _align_start_s(self, timestamp_s: float, jitter_s: float) -> float:
        is_contiguous = self._rate_hz and timestamp_s - self._end_s <= max(jitter_s, 0.6 / self._rate_hz)
        return self._end_s if is_contiguous else timestamp_s

    def _build_block(self, run_s: Floats, values: Floats, jitter_s: float, error_s: float) -> SampleBlock:
        """`run_s` are timestamps, accurate to `error_s`. A jump of up to `jitter_s` is not a gap."""
        start_s = self._align_start_s(float(run_s[0]), jitter_s)
        count, span_s = len(run_s) - 1, float(run_s[-1]) - start_s
        if span_s <= 0:
            span_s = float(run_s[-1] - run_s[0])
        if count > 1.01 * MAX_RATE_HZ * span_s:
            raise InputError(f"{self._name} has timestamps that are too close to be real. Give --rate.")
        if not self._rate_hz or abs(count / self._rate_hz - span_s) > max(error_s, 0.3 * span_s / count):
            slack_s = max(error_s, 0.02 * span_s / count)
            rounded = (float(f"{count / span_s:.{digits}g}") for digits in range(2, 18))
            rate_hz = next(rate for rate in rounded if abs(count / rate - span_s) <= slack_s)
            if error_s < jitter_s and abs(rate_hz - self._rate_hz) < _STEP_TOLERANCE * self._rate_hz:
                low_hz, high_hz = self._rate_hz * (1 - _MAX_RATE_STEP), self._rate_hz * (1 + _MAX_RATE_STEP)
                rate_hz = min(max(rate_hz, low_hz), high_hz)
            self._rate_hz = rate_hz
        self._end_s = start_s + len(values) / self._rate_hz
        return SampleBlock(values, self._rate_hz, start_s)
