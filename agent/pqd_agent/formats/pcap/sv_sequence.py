"""Ordering of one sampled-value stream: duplicates, reordering, loss and steps of smpCnt.

smpCnt gives a sample's index within the second. Arrival times give the whole seconds, and distinguish loss,
which takes time, from a counter step, which takes none.
"""

from collections import deque
from collections.abc import Iterator
from itertools import islice, pairwise
from math import inf

import numpy as np

from pqd_agent.formats.pcap.sv_frames import ARRIVAL, COUNTER, SYNCH, VOLTAGES
from pqd_shared.arrays import Floats

_JITTER_S = 0.005  # Interrupt coalescing and multi-sample frames move arrival times by this much.
_REORDER_S = 0.02  # How long samples wait for a missing predecessor, beyond a redundant link's lag.
_MAX_LATENCY_S = 0.1  # Above the minimum latency. A later frame contradicts its smpCnt.
_DUPLICATE_TIMEOUT_S = 0.4  # EntryForgetTime of IEC 62439-3.
_REPEAT_TIMEOUT_S = 0.012  # Under one cycle: a periodic signal repeats its values after a counter step too.
_MAX_STALL_S = 1.5  # A longer pause is an outage, even if smpCnt continues.
_MAX_DRIFT = 1e-3  # Between the merging unit's clock and the host's.
_CONFLICT_STEPS, _CONFLICT_S = 4, 1.0  # This many counter steps in this time mean two publishers.
_CHECKSUM_WEIGHTS = np.sqrt([2, 3, 5, 7, 11, 13])

type _Row = tuple[float, int, int, tuple[int, float], list[float]]  # Arrival, smpCnt, smpSynch, key, values.


class Sequencer:
    """Assigns each sample an index, which counts lost samples too. The first sample has index 0."""

    def __init__(self, rate_hz: int, first_sample: Floats) -> None:
        self.has_conflict = False  # Two publishers have used this svID.
        self._rate_hz = rate_hz
        self._start_s = float(first_sample[ARRIVAL])
        # Of the sample with the highest index:
        self._index, self._counter = -1, int(first_sample[COUNTER]) - 1
        self._arrival_s, self._synch = self._start_s, int(first_sample[SYNCH])
        self._offset_s = self._start_s  # The minimum of arrival time less signal time.
        self._arrivals_by_key: dict[tuple[int, float], float] = {}
        self._missing = deque([range(-rate_hz, 0)], maxlen=256)
        self._skipped: list[_Row] = []  # Duplicate and late samples since the last new one.
        self._link_lag_s = 0.0
        self._counter_steps: deque[tuple[float, int]] = deque(maxlen=_CONFLICT_STEPS)  # Arrival, index.
        self._resume_s = -inf  # Samples are discarded until then, after a conflict.
        self._pending: dict[int, list[float]] = {}
        self._next_output_index = 0

    def add_samples(self, samples: Floats, is_last: bool = False) -> Iterator[tuple[int, Floats]]:
        """Yield runs of consecutive voltage counts, each with its first index."""
        checksums = (np.nan_to_num(samples[:, SYNCH + 1 :]) * _CHECKSUM_WEIGHTS).sum(axis=1)
        counters = samples[:, COUNTER].astype(int).tolist()
        arrivals_s, keys = samples[:, ARRIVAL].tolist(), list(zip(counters, checksums.tolist(), strict=True))
        if self._is_contiguous(samples):
            first_index = self._index + 1
            offsets_s = samples[:, ARRIVAL] - (first_index + np.arange(len(samples))) / self._rate_hz
            self._update_offset(float(offsets_s.min()), arrivals_s[-1])
            self._index, self._counter = self._index + len(samples), counters[-1]
            self._arrival_s, self._synch = arrivals_s[-1], int(samples[-1, SYNCH])
            self._next_output_index = self._index + 1
            retained = slice(-self._rate_hz // 4, None)
            self._store_keys(dict(zip(keys[retained], arrivals_s[retained], strict=True)))
            yield first_index, samples[:, VOLTAGES]
            return
        synchs, values = samples[:, SYNCH].astype(int).tolist(), samples[:, VOLTAGES].tolist()
        for row in zip(arrivals_s, counters, synchs, keys, values, strict=True):
            self._add_row(row)
        yield from self._release_runs(is_last)

    def get_latest_arrival(self) -> tuple[int, float]:
        """Return the highest index so far, and that sample's arrival time."""
        return self._index, self._arrival_s

    def _is_contiguous(self, samples: Floats) -> bool:
        if self._pending or self._skipped or not len(samples) or self._arrival_s < self._resume_s:
            return False
        steps = np.diff(samples[:, :2], axis=0, prepend=[[self._arrival_s, self._counter]])
        return bool((steps[:, COUNTER] % self._rate_hz == 1).all() and steps[:, ARRIVAL].max() < 0.5)

    def _add_row(self, row: _Row) -> None:
        arrival_s, counter, synch, key, values = row
        if arrival_s < self._resume_s:
            return
        rate_hz, elapsed_s = self._rate_hz, arrival_s - self._arrival_s
        step = (counter - self._counter + rate_hz // 2) % rate_hz - rate_hz // 2
        if arrival_s - self._arrivals_by_key.get(key, -inf) < _DUPLICATE_TIMEOUT_S:
            self._skip_row(row)
        elif self._arrival_s < self._resume_s or (synch != self._synch and step != 1):
            self._reset_counter(row)
        elif step == 1 and elapsed_s < 0.5:
            self._append_row(row, self._index + 1)
        elif (distance := step + rate_hz * max(round(elapsed_s - step / rate_hz), 0)) > 0:
            latency_s = arrival_s - self._offset_s - (self._index + distance) / rate_hz
            if -_REORDER_S < latency_s < _MAX_LATENCY_S or not self._is_real_time():
                self._append_row(row, self._index + distance)
            elif step == 1 and elapsed_s < _MAX_STALL_S:
                self._append_row(row, self._index + 1)
            else:
                self._reset_counter(row)
        elif not any(self._index + step in missing for missing in reversed(self._missing)):
            self._reset_counter(row)
        elif self._index + step >= self._next_output_index and elapsed_s < _MAX_LATENCY_S:
            self._pending[self._index + step] = values
            self._store_keys({key: arrival_s})
        else:
            self._skip_row(row)

    def _append_row(self, row: _Row, index: int) -> None:
        arrival_s, counter, synch, key, values = row
        if self._skipped:
            lag = (self._counter - self._skipped[-1][1]) % self._rate_hz
            self._link_lag_s, self._skipped = min(lag / self._rate_hz, _DUPLICATE_TIMEOUT_S), []
        if index > self._index + 1:
            self._missing.append(range(self._index + 1, index))
        self._update_offset(arrival_s - index / self._rate_hz, arrival_s)
        self._index, self._counter, self._arrival_s, self._synch = index, counter, arrival_s, synch
        self._pending[index] = values
        self._store_keys({key: arrival_s})

    def _skip_row(self, row: _Row) -> None:
        """A redundant link's duplicates arrive among new samples. Alone, they are a counter step."""
        self._skipped.append(row)
        duration_s = min(row[0] - self._skipped[0][0], len(self._skipped) / self._rate_hz)
        if duration_s > self._link_lag_s + _REPEAT_TIMEOUT_S or len(self._skipped) > self._rate_hz:
            max_age_s, arrivals_s = self._link_lag_s + _JITTER_S, self._arrivals_by_key
            repeats = [old for old in self._skipped if old[0] - arrivals_s.get(old[3], -inf) > max_age_s]
            (first, *others), self._skipped = repeats or [row], []
            self._arrivals_by_key.clear()
            self._reset_counter(first)
            for other in others:
                self._add_row(other)

    def _reset_counter(self, row: _Row) -> None:
        """Take the index of `row` from its arrival time, since its smpCnt does not follow the last."""
        arrival_s = row[0]
        index = round((arrival_s - self._offset_s) * self._rate_hz)
        if index - self._index < _JITTER_S * self._rate_hz or not self._is_real_time():
            index = self._index + 1
        self._append_row(row, index)
        self._missing.clear()
        self._counter_steps.append((arrival_s, index))
        first_s, first_index = self._counter_steps[0]
        if len(self._counter_steps) == _CONFLICT_STEPS and arrival_s - first_s < _CONFLICT_S:
            self.has_conflict, self._resume_s = True, arrival_s + _CONFLICT_S
            self._counter_steps.clear()
            end_index = first_index - _REORDER_S * self._rate_hz
            self._pending = {index: values for index, values in self._pending.items() if index < end_index}

    def _is_real_time(self) -> bool:
        """Whether arrival times follow the rate. Those of a replayed or generated capture may not."""
        signal_s = self._index / self._rate_hz
        return abs(self._arrival_s - self._start_s - signal_s) < 0.2 * signal_s + _JITTER_S

    def _update_offset(self, offset_s: float, arrival_s: float) -> None:
        self._offset_s = min(offset_s, self._offset_s + _MAX_DRIFT * max(arrival_s - self._arrival_s, 0))

    def _store_keys(self, arrivals_by_key: dict[tuple[int, float], float]) -> None:
        """Keep a quarter to a half of a second: after a second, a periodic signal repeats its keys."""
        self._arrivals_by_key |= arrivals_by_key
        if (key_count := len(self._arrivals_by_key)) > self._rate_hz // 2:
            newest = islice(self._arrivals_by_key.items(), key_count - self._rate_hz // 4, None)
            self._arrivals_by_key = dict(newest)

    def _release_runs(self, is_last: bool) -> Iterator[tuple[int, Floats]]:
        """Samples stay pending after a recent hole, which may yet be filled, or a recent counter step."""
        indices = np.array(sorted(self._pending), int)
        is_run_start = np.diff(indices, prepend=self._next_output_index - 1) > 1
        is_barrier = is_run_start | np.isin(indices, [index for _, index in self._counter_steps])
        is_recent = indices > self._index - (_REORDER_S + self._link_lag_s) * self._rate_hz
        if not is_last and (barriers := np.flatnonzero(is_barrier & is_recent)).size:
            indices = indices[: barriers[0]]
        if not len(indices):
            return
        self._next_output_index = int(indices[-1]) + 1
        values = np.array([self._pending.pop(index) for index in indices.tolist()])
        edges = sorted({0, *np.flatnonzero(is_run_start[: len(indices)]).tolist(), len(indices)})
        for first, end in pairwise(edges):
            yield int(indices[first]), values[first:end]
