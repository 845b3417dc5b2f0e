"""Splits a sample stream into cycles of the measured frequency, independently of the block sizes."""

from collections.abc import Iterator
from math import ceil, sqrt
from operator import add

import numpy as np

from pqd_agent.monitor.dsp.cycles import FUNDAMENTAL, GRID, Cycle
from pqd_agent.monitor.dsp.dc_offset import OFFSET_CYCLES, DcOffsetFilter
from pqd_agent.monitor.dsp.frequency import FrequencyTracker
from pqd_agent.monitor.dsp.resampling import (
    compute_mean_squares,
    extend_periodically,
    get_margin_samples,
    interpolate_samples,
    resample_cycles,
)
from pqd_agent.signals import SampleBlock
from pqd_shared.arrays import Floats
from pqd_shared.model.classes import WINDOW_SAMPLES

_ACQUISITION_CYCLES = 2.4  # Enough to measure the frequency, and few enough to report an early sag in time.
_MAX_BATCH_CYCLES = 48  # Amortizes numpy's call overhead. A change of frequency discards the rest.
_MAX_PU = 1e12  # Bytes decoded as the wrong type can have any value, and their squares must be finite.
_MAX_DRIFT_S = 0.001  # The sample count is resynchronized to the block timestamps beyond this.

# Consecutive cycles of equal period, and their `resampled` as [phases, cycles, 100].
type CycleBatch = tuple[list[Cycle], Floats]


class CycleSegmenter:
    """Handles one contiguous signal. A position is a sample index, from the first at the current rate."""

    def __init__(
        self, first: SampleBlock, nominal_v: float, tracker: FrequencyTracker, dc_filter: DcOffsetFilter
    ) -> None:
        self._per_unit = 1 / (nominal_v * sqrt(2))
        self._tracker, self._dc_filter = tracker, dc_filter
        self._rate_hz, self._zero_s = first.rate_hz, first.start_s  # `_zero_s` is the time of position 0.
        self._samples: Floats = np.empty((first.values.shape[1], 0))
        self._buffer_start = 0  # The position of the first sample in `_samples`.
        self._new_blocks: list[Floats] = []
        self._received = 0  # The position after the last sample, including `_new_blocks`.
        self._start = 0.0  # The position of the next cycle.
        self._is_acquired = False
        self._required_cycles = _ACQUISITION_CYCLES  # Buffered before the first cycle is split off.
        self._last_half: list[float] | None = None

    def feed_block(self, block: SampleBlock) -> Iterator[CycleBatch]:
        drift_s = block.start_s - (self._zero_s + self._received / self._rate_hz)
        if block.rate_hz != self._rate_hz:
            yield from self._resample_buffer(block)
        elif abs(drift_s) > _MAX_DRIFT_S:
            self._zero_s += drift_s
        samples = np.multiply(block.values.T, self._per_unit, dtype=np.float64)
        samples.clip(-_MAX_PU, _MAX_PU, out=samples)
        self._new_blocks.append(self._dc_filter.remove_offset(samples) if self._is_acquired else samples)
        self._received += len(block.values)
        if self._is_acquired or (self._can_acquire() and self._acquire_signal(can_wait=True)):
            yield from self._split_cycles(self._received)

    def flush_cycles(self) -> Iterator[CycleBatch]:
        """Yield the remaining cycles at the end of the signal, padding the last one."""
        if not (self._is_acquired or self._acquire_signal()):
            return
        end = self._received
        yield from self._split_cycles(end)
        while end - self._start > 0.02 * self._period:
            self._merge_buffers()
            missing = ceil(self._start + self._period + get_margin_samples(self._period)) - self._received
            self._samples = extend_periodically(self._samples, self._period, missing)
            self._received += missing
            yield from self._split_cycles(end)

    @property
    def _period(self) -> float:
        return self._rate_hz / self._tracker.window_hz

    @property
    def _search_size(self) -> int:
        """The number of samples in which the frequency is searched for: more than the longest period."""
        return ceil(_ACQUISITION_CYCLES * self._rate_hz / self._tracker.nominal_hz)

    def _can_acquire(self) -> bool:
        return self._received >= self._required_cycles * self._rate_hz / self._tracker.nominal_hz

    def _get_recent_samples(self, end_index: int) -> Floats | None:
        """Return `_search_size` samples before `end_index`, or None if there are fewer."""
        start_index = end_index - self._search_size
        return self._samples[:, start_index:end_index] if start_index >= max(0, -self._buffer_start) else None

    def _merge_buffers(self) -> None:
        """Append `_new_blocks`, and drop the samples over `_search_size` before the next cycle."""
        history = self._search_size
        consumed = max(0, int(self._start - history) - 2 * get_margin_samples(history) - self._buffer_start)
        self._samples = np.concatenate([self._samples[:, consumed:], *self._new_blocks], axis=1)
        self._buffer_start += consumed
        self._new_blocks.clear()

    def _acquire_signal(self, can_wait: bool = False) -> bool:
        self._merge_buffers()
        if self._received < self._period:
            return False
        initial_samples = self._samples[:, : self._search_size]
        self._tracker.acquire_frequency(initial_samples, self._rate_hz)
        lead_in = get_margin_samples(self._period)
        if self._received < self._period + lead_in:
            return False
        if self._dc_filter.is_offset_suspected(initial_samples, self._period):
            self._required_cycles = OFFSET_CYCLES
            if can_wait and not self._can_acquire():
                return False
            size = ceil(OFFSET_CYCLES * self._rate_hz / self._tracker.nominal_hz)
            self._dc_filter.measure_offset(self._samples[:, :size], self._period)
        reversed_samples = self._dc_filter.remove_offset(self._samples)[:, ::-1]
        self._samples = extend_periodically(reversed_samples, self._period, lead_in)[:, ::-1]
        self._buffer_start, self._is_acquired = -lead_in, True
        return True

    def _resample_buffer(self, block: SampleBlock) -> Iterator[CycleBatch]:
        """Resample the buffer to `block.rate_hz`, so that the current cycle is not lost."""
        ratio = block.rate_hz / self._rate_hz
        if self._is_acquired or self._acquire_signal():
            yield from self._split_cycles(self._received)
            self._merge_buffers()
            period, margin = self._period, get_margin_samples(self._period)
            extended = extend_periodically(self._samples, period, margin)
            extended = extend_periodically(extended[:, ::-1], period, 3 * margin)[:, ::-1]
            count = int((self._received - self._buffer_start + 2 * margin) * ratio)
            positions = extended.shape[1] - margin - np.arange(count, 0, -1) / ratio
            self._samples = interpolate_samples(extended, positions, period)
            self._start = (self._start - self._received) * ratio
            self._buffer_start, self._received = -count, 0
        else:  # Under one cycle cannot be extended periodically, so interpolate linearly.
            count = int(self._received * ratio)
            positions = self._received - np.arange(count, 0, -1) / ratio
            self._samples = np.array([np.interp(positions, range(len(row)), row) for row in self._samples])
            self._received = count
        self._rate_hz, self._zero_s = block.rate_hz, block.start_s - self._received / block.rate_hz

    def _split_cycles(self, end: int) -> Iterator[CycleBatch]:
        while True:
            period = self._period
            starts, last = [self._start], self._received - get_margin_samples(period) - period
            while starts[-1] <= last and len(starts) <= _MAX_BATCH_CYCLES:
                starts.append(starts[-1] + period)
            if len(starts) == 1:
                return
            if self._new_blocks:
                self._merge_buffers()
            yield self._measure_batch(starts, period, end)

    def _measure_batch(self, starts: list[float], period: float, end: int) -> CycleBatch:
        """Return the cycles between `starts`, up to the first that changes the window length."""
        offsets = [start - self._buffer_start for start in starts]
        grid = GRID * period
        # A live source usually delivers one cycle at a time, for which `outer` is needlessly slow.
        positions = grid + offsets[0] if len(starts) == 2 else np.add.outer(offsets[:-1], grid).ravel()
        resampled = resample_cycles(self._samples, positions, period).reshape(-1, len(starts) - 1, len(GRID))
        squares = compute_mean_squares(self._samples, resampled, offsets[0], period).T.tolist()
        phasors = (resampled @ FUNDAMENTAL).view(np.complex128)[:, :, 0].T.tolist()
        bounds = [ceil(start - 1e-6) for start in offsets]  # The epsilon stabilizes a start on a sample.
        period_s, zero_s, rate_hz = 1 / self._tracker.window_hz, self._zero_s, self._rate_hz
        frequencies_hz = self._track_frequency(phasors, squares, bounds)
        peaks = _compute_max_second_difference(self._samples, bounds[: len(frequencies_hz) + 1], period)
        cycles = []
        for index, frequency_hz in enumerate(frequencies_hz):
            first, second = squares[2 * index], squares[2 * index + 1]
            cycle = Cycle(
                zero_s + starts[index] / rate_hz,
                period_s,
                zero_s + min(starts[index] + period, end) / rate_hz,
                resampled[:, index],
                self._samples[:, bounds[index] : min(bounds[index + 1], end - self._buffer_start)],
                zero_s + (bounds[index] + self._buffer_start) / rate_hz,
                rate_hz,
                _compute_rms(self._last_half, first) if self._last_half else None,
                _compute_rms(first, second),
                phasors[index],
                peaks[index],
                frequency_hz,
            )
            cycles.append(cycle)
            self._last_half = second
        self._start = starts[len(cycles)]
        return cycles, resampled[:, : len(cycles)]

    def _track_frequency(
        self, phasors: list[list[complex]], squares: list[list[float]], bounds: list[int]
    ) -> list[float | None]:
        """Return the frequency of each cycle, up to the first that changes the window length."""
        tracker, window_hz, frequencies_hz = self._tracker, self._tracker.window_hz, []
        for index, end_index in enumerate(bounds[1:]):
            if tracker.untracked_hz:
                frequency_hz = tracker.measure_untracked(self._get_recent_samples(end_index), self._rate_hz)
            else:
                mean_square = sum(squares[2 * index]) + sum(squares[2 * index + 1])
                frequency_hz = tracker.update_frequency(phasors[index], mean_square)
            frequencies_hz.append(frequency_hz)
            if tracker.is_search_due and (recent := self._get_recent_samples(end_index)) is not None:
                tracker.acquire_frequency(recent, self._rate_hz)
            if tracker.window_hz != window_hz:
                break
        return frequencies_hz


def _compute_rms(first_half: list[float], second_half: list[float]) -> list[float]:
    """A sine's mean square is half its peak squared, so the sum over two halves is per unit already."""
    return list(map(sqrt, map(add, first_half, second_half)))  # noqa: B912  A keyword slows this hot path.


def _compute_max_second_difference(samples: Floats, bounds: list[int], period: float) -> list[list[float]]:
    lag, first, last = max(1, round(period / WINDOW_SAMPLES)), bounds[0], bounds[-1]
    differences = samples[:, first - lag : last - lag] + samples[:, first + lag : last + lag]
    differences *= 0.5
    differences -= samples[:, first:last]
    starts = [bound - first for bound in bounds[:-1]]
    np.abs(differences, out=differences)
    peaks: list[list[float]] = np.maximum.reduceat(differences, starts, axis=1).T.tolist()
    return peaks
