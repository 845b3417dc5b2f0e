"""The mapping from a live source's signal time to the wall clock."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, tzinfo

# A change of the arrival offset up to this size is jitter or drift. A larger one is a backlog or a loss.
MAX_JITTER_S = 0.1
_BUCKET_S = 0.5
_WINDOW_BUCKETS = 8
_MIN_BUCKETS = 4
# An ADC's relative rate error is below this. A faster change of the arrival offset comes from the transport.
MAX_CLOCK_ERROR = 0.01


@dataclass(frozen=True)
class Clocks:
    """The system's clocks, in seconds. Tests inject their own."""

    get_monotonic_s: Callable[[], float] = time.monotonic
    get_unix_s: Callable[[], float] = time.time


SYSTEM_CLOCKS = Clocks()


@dataclass
class _Bucket:
    start_s: float  # Monotonic time.
    min_offset_s: float


class TimeBase:
    """Tracks `origin_s`, the Unix time of signal time 0, through ADC drift and steps of the wall clock.

    A sample's arrival offset is its monotonic arrival time minus its signal time. Transport only adds delay,
    so the minimum offset of the last few seconds is the best estimate of the true one. While input arrives
    faster than real time, the estimate is held, so that times advance with signal time. It rises no faster
    than an ADC can drift, so that a transport that falls behind does not delay event times.
    """

    def __init__(self, zone: tzinfo, clocks: Clocks = SYSTEM_CLOCKS) -> None:
        self.clocks = clocks
        self.origin_s = clocks.get_unix_s()
        self._zone = zone
        self._offset_s = 0.0
        self._buckets: deque[_Bucket] = deque(maxlen=_WINDOW_BUCKETS)

    def record_arrival(self, end_s: float, arrival_s: float | None = None) -> None:
        """Record that the samples up to signal time `end_s` had arrived at monotonic time `arrival_s`."""
        arrival_s = self.clocks.get_monotonic_s() if arrival_s is None else arrival_s
        offset_s, buckets = arrival_s - end_s, self._buckets
        if not buckets:
            self._offset_s = offset_s
        elif offset_s < min(bucket.min_offset_s for bucket in buckets) - MAX_JITTER_S:
            buckets.clear()
        if buckets and arrival_s - buckets[-1].start_s < _BUCKET_S:
            buckets[-1].min_offset_s = min(buckets[-1].min_offset_s, offset_s)
        else:
            self._update_offset(arrival_s)
            buckets.append(_Bucket(arrival_s, offset_s))
        self.origin_s = self._offset_s + self.clocks.get_unix_s() - self.clocks.get_monotonic_s()

    def reduce_offset(self, offset_s: float) -> None:
        """Step the estimate down to `offset_s`. It takes effect at the next `record_arrival`."""
        self._offset_s = min(self._offset_s, offset_s)

    def get_delay_s(self) -> float:
        """Return the transport's current delay. Call `record_arrival` first."""
        return self._buckets[-1].min_offset_s - self._offset_s

    def get_origin(self) -> datetime:
        """Return `origin_s` in the site's zone."""
        return datetime.fromtimestamp(self.origin_s, self._zone)

    def get_offset_range(self) -> tuple[float, float]:
        """Return the lowest and highest recent arrival offset. Call `record_arrival` first."""
        offsets_s = [bucket.min_offset_s for bucket in self._buckets]
        return min(offsets_s), max(offsets_s)

    def _update_offset(self, arrival_s: float) -> None:
        if len(self._buckets) < _MIN_BUCKETS:
            return
        offsets_s = [bucket.min_offset_s for bucket in self._buckets]
        middle = len(offsets_s) // 2
        elapsed_s = self._buckets[middle].start_s - self._buckets[0].start_s
        if min(offsets_s[:middle]) - min(offsets_s[middle:]) <= MAX_CLOCK_ERROR * elapsed_s:
            max_rise_s = MAX_CLOCK_ERROR * (arrival_s - self._buckets[-1].start_s)
            self._offset_s = min(*offsets_s, self._offset_s + max_rise_s)
