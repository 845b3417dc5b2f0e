"""Distinguishes delayed samples from lost ones, in a byte stream that has no counter or timestamp."""

from dataclasses import dataclass
from math import inf

from pqd_agent.time_base import MAX_CLOCK_ERROR, MAX_JITTER_S, TimeBase

_CONFIRMATION_S = 0.5  # A delay that has not decreased for this long is a loss.
_MIN_CATCH_UP_S = MAX_CLOCK_ERROR * _CONFIRMATION_S  # A smaller decrease of the delay may be ADC drift.
_MAX_EXTENSION_S = 1.0
_MAX_HOLD_S = 10.0  # A backlog that is still arriving after this long is released as it is.
_MAX_BLOCK_JITTER_S = 0.5
_MAX_STARTUP_BACKLOG_S = 10.0  # Of signal. Input that is still faster than real time after this is not live.


@dataclass(frozen=True)
class Chunk:
    content: bytes
    lost_s: float = 0.0  # The signal time that is missing before `content`.


@dataclass(frozen=True)
class Arrival:
    content: bytes
    arrival_s: float  # Monotonic time.
    offset_s: float  # `arrival_s` minus the signal time of the last sample.


class StartupBacklog:
    """Buffers a backlog that precedes real-time input, so that its samples are not timed by their arrival."""

    def __init__(self, time_base: TimeBase, bytes_per_s: float) -> None:
        self._time_base, self._bytes_per_s = time_base, bytes_per_s
        self._end_s = 0.0  # The signal time of the last byte received.
        self._first_offset_s: float | None = None
        self._buffered: list[Arrival] = []
        self._catch_up: Arrival | None = None  # The last buffered arrival at which the delay decreased.

    def add_chunk(self, content: bytes, arrival_s: float) -> list[Arrival]:
        """Return the arrivals to process now."""
        self._end_s += len(content) / self._bytes_per_s
        arrival = Arrival(content, arrival_s, arrival_s - self._end_s)
        if self._end_s > _MAX_STARTUP_BACKLOG_S:
            return [*self.flush_arrivals(is_live=False), arrival]
        if self._first_offset_s is None:
            self._first_offset_s = arrival.offset_s
        if not self._buffered and arrival.offset_s > self._first_offset_s - MAX_JITTER_S:
            return [arrival]
        self._buffered.append(arrival)
        if self._catch_up is None or arrival.offset_s < self._catch_up.offset_s - _MIN_CATCH_UP_S:
            self._catch_up = arrival
        is_steady = arrival_s - self._catch_up.arrival_s >= _CONFIRMATION_S
        return self.flush_arrivals(is_live=True) if is_steady else []

    def flush_arrivals(self, *, is_live: bool) -> list[Arrival]:
        """Return the buffered arrivals. With `is_live`, the least delayed one sets the time base."""
        buffered, self._buffered = self._buffered, []
        if buffered:
            self._end_s = inf  # Start-up is over.
            if is_live:
                self._time_base.reduce_offset(min(arrival.offset_s for arrival in buffered))
        return buffered


class LossDetector:
    """Buffers the chunks that follow a pause until the backlog has arrived, or the delay proves permanent."""

    def __init__(self, time_base: TimeBase, bytes_per_s: float, stall_s: float) -> None:
        self._time_base, self._bytes_per_s, self._stall_s = time_base, bytes_per_s, stall_s
        self._end_s = 0.0  # The signal time of the last byte received.
        self._previous: Arrival | None = None  # The last one released.
        self._buffered: list[Arrival] = []
        self._catch_up: Arrival | None = None  # The last buffered arrival at which the delay decreased.

    def add_chunk(self, content: bytes, arrival_s: float, *, is_buffer_full: bool = False) -> list[Chunk]:
        """Return the chunks whose position in signal time is now known.

        With `is_buffer_full`, the writer was blocked, so any loss follows `content` and does not precede it.
        """
        self._end_s += len(content) / self._bytes_per_s
        arrival = Arrival(content, arrival_s, arrival_s - self._end_s)
        if self._previous is None or not self._is_late(arrival, self._previous):
            self._accept_arrival(arrival)
            return [*self._release_buffered(), Chunk(content)]
        if is_buffer_full and not self._buffered:
            return [Chunk(content)]
        self._buffered.append(arrival)
        if self._catch_up is None or arrival.offset_s < self._catch_up.offset_s - _MIN_CATCH_UP_S:
            self._catch_up = arrival
        # Jitter can mask a slow decrease, so a delay that has been decreasing gets longer to continue.
        draining_s = self._catch_up.arrival_s - self._buffered[0].arrival_s
        if arrival_s - self._catch_up.arrival_s >= _CONFIRMATION_S + min(draining_s, _MAX_EXTENSION_S):
            return self._confirm_loss()
        if arrival_s - self._buffered[0].arrival_s >= _MAX_HOLD_S:
            self._previous = arrival
            return self._release_buffered()
        return []

    def add_first_chunk(self, content: bytes, arrival_s: float) -> list[Chunk]:
        """Like `add_chunk`, for a writer that has restarted: the time between the writers is lost."""
        chunks, duration_s = self.flush_chunks(), len(content) / self._bytes_per_s
        if self._previous is None:
            return self.add_chunk(content, arrival_s)
        elapsed_s = arrival_s - self._previous.arrival_s
        lost_s = elapsed_s - duration_s if elapsed_s > duration_s else elapsed_s
        self._end_s += lost_s + duration_s
        self._accept_arrival(Arrival(content, arrival_s, arrival_s - self._end_s))
        return [*chunks, Chunk(content, lost_s)]

    def flush_chunks(self) -> list[Chunk]:
        """Decide on the buffered chunks now, because the input has stalled or ended."""
        chunks: list[Chunk] = []
        while self._buffered and self._previous and self._catch_up:
            has_stalled = self._buffered[0].arrival_s - self._previous.arrival_s > self._stall_s
            is_delay_steady = self._buffered[-1].arrival_s - self._catch_up.arrival_s > MAX_JITTER_S
            chunks += self._confirm_loss() if has_stalled or is_delay_steady else self._release_buffered()
        return chunks

    def _is_late(self, arrival: Arrival, previous: Arrival) -> bool:
        """Return whether the delay has stepped up. A writer that is merely slow raises it gradually."""
        block_s = len(previous.content) / self._bytes_per_s
        tolerance_s = min(max(MAX_JITTER_S, block_s / 2), _MAX_BLOCK_JITTER_S)
        return arrival.offset_s > max(previous.offset_s, self._time_base.get_offset_range()[1]) + tolerance_s

    def _accept_arrival(self, arrival: Arrival) -> None:
        self._previous = arrival
        self._time_base.record_arrival(arrival.arrival_s - arrival.offset_s, arrival.arrival_s)

    def _release_buffered(self) -> list[Chunk]:
        buffered, self._buffered, self._catch_up = self._buffered, [], None
        return [Chunk(arrival.content) for arrival in buffered]

    def _confirm_loss(self) -> list[Chunk]:
        """Put a gap before the buffered chunks. Those after the least delayed may follow a second loss."""
        buffered, self._buffered, self._catch_up = self._buffered, [], None
        index, best = min(enumerate(buffered), key=lambda item: item[1].offset_s)
        lost_s = best.offset_s - self._time_base.get_offset_range()[0]
        self._end_s = best.arrival_s - best.offset_s + lost_s
        self._accept_arrival(Arrival(best.content, best.arrival_s, best.offset_s - lost_s))
        chunks = [Chunk(buffered[0].content, lost_s)]
        chunks += [Chunk(arrival.content) for arrival in buffered[1 : index + 1]]
        for arrival in buffered[index + 1 :]:
            chunks += self.add_chunk(arrival.content, arrival.arrival_s)
        return chunks
