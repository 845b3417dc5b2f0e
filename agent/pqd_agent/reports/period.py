"""A site's event counts, data availability and trends between two times."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

import numpy as np

from pqd_agent.monitor.measurements.aggregation import INTERVAL_S
from pqd_agent.monitor.thresholds import Thresholds
from pqd_agent.reports import charts
from pqd_agent.storage.event_statistics import EventCounts
from pqd_agent.storage.events import EventFilter
from pqd_agent.storage.monitor_database import MonitorDatabase
from pqd_agent.storage.trends import TrendSeries
from pqd_shared.arrays import Floats
from pqd_shared.errors import InputError
from pqd_shared.formatting import add_seconds
from pqd_shared.web.charts import Chart, build_time_axis

_COVERAGE_SAVE_INTERVAL_S = 15  # A recording site stores its coverage slightly more often than this.
_MAX_CLOCK_LEAD_S = 26 * 3600  # A relay set to the wrong zone is ahead by at most this: UTC+14 at UTC-12.
_DAY_S = 86_400


@dataclass(frozen=True)
class Period:
    database: MonitorDatabase
    since: datetime
    until: datetime
    is_open_ended: bool = False  # It ends at the newest data, so `until` splits no ten-minute interval.

    @classmethod
    def from_filter(cls, database: MonitorDatabase, event_filter: EventFilter) -> Period:
        """Default to the last 24 hours. The end is at most now, or the newest record if that is later."""
        now_s = time.time()
        limit_s = event_filter.until.timestamp() if event_filter.until else now_s + _MAX_CLOCK_LEAD_S
        newest_s = max(now_s, database.statistics.get_latest_timestamp(limit_s) + 0.001)
        until_s = min(limit_s, newest_s)
        since_s = event_filter.since.timestamp() if event_filter.since else min(until_s, now_s) - _DAY_S
        if since_s >= until_s:
            raise InputError("The period must begin before it ends, and before now.")
        zone = database.get_timezone()
        since, until = datetime.fromtimestamp(since_s, zone), datetime.fromtimestamp(until_s, zone)
        return cls(database, since, until, is_open_ended=newest_s < limit_s)

    @cached_property
    def future_event_count(self) -> int:
        """The count of events after an open-ended period, whose timestamps are too far in the future."""
        limit = datetime.fromtimestamp(max(time.time() + _MAX_CLOCK_LEAD_S, self.until.timestamp()), UTC)
        return self.database.events.count_events(EventFilter(since=limit)) if self.is_open_ended else 0

    @property
    def event_filter(self) -> EventFilter:
        return EventFilter(since=self.since, until=self.until)

    @property
    def is_triggered_only(self) -> bool:
        return self.database.coverage.is_triggered_only()

    @property
    def duration_s(self) -> float:
        return round(self.until.timestamp() - self.since.timestamp(), 3)

    @cached_property
    def event_counts(self) -> list[EventCounts]:
        return self.database.statistics.count_by_kind(self.event_filter)

    @cached_property
    def coverage_gaps(self) -> Floats:
        """(start, end) Unix times with no data, without a last gap whose coverage may not be stored yet."""
        gaps = self.database.coverage.get_coverage_gaps(self.since, self.until)
        unsaved_since_s = max(time.time() - _COVERAGE_SAVE_INTERVAL_S, self.since.timestamp())
        is_unsaved = len(gaps) and gaps[-1, 0] > unsaved_since_s and gaps[-1, 1] == self.until.timestamp()
        return gaps[:-1] if is_unsaved else gaps

    @property
    def covered_s(self) -> float:
        return max(round(self.duration_s - float(np.diff(self.coverage_gaps).sum()), 3), 0)

    @property
    def trend_span(self) -> tuple[datetime, datetime]:
        """The range of trend start times, including the interval that contains `since`."""
        return add_seconds(self.since, 1 - INTERVAL_S), self.until

    @cached_property
    def circuits(self) -> dict[int, int]:
        """The count of trends in the period, by circuit."""
        return self.database.trends.count_trends_by_circuit(*self.trend_span)

    @cached_property
    def partial_edges(self) -> tuple[bool, bool]:
        """Whether its first and its last ten-minute interval hold samples from outside it."""
        since_s, until_s = self.since.timestamp(), self.until.timestamp()
        return (
            self._has_coverage(since_s - since_s % INTERVAL_S, since_s),
            not self.is_open_ended and self._has_coverage(until_s, until_s + -until_s % INTERVAL_S),
        )

    def get_trend_series(self, circuit: int) -> TrendSeries | None:
        """Return the trends of the intervals whose samples are all in the period."""
        is_first_partial, is_last_partial = self.partial_edges
        first_index = self.since.timestamp() // INTERVAL_S + is_first_partial
        end_index = -(-self.until.timestamp() // INTERVAL_S) - is_last_partial
        # A second early, for the rounding of stored times.
        span = (datetime.fromtimestamp(index * INTERVAL_S - 1, UTC) for index in (first_index, end_index))
        return self.database.trends.get_trend_series(circuit, *span)

    def get_extremes(self, circuit: int, series: TrendSeries | None) -> Extremes:
        """Return the extremes of `series`, widened by the events in the intervals that the period cuts."""
        span_s = self.since.timestamp(), self.until.timestamp()
        return Extremes.from_series(series, *self.database.statistics.get_event_rms_range(circuit, *span_s))

    def _has_coverage(self, since_s: float, until_s: float) -> bool:
        span = datetime.fromtimestamp(since_s, UTC), datetime.fromtimestamp(until_s, UTC)
        return since_s < until_s and bool(self.database.coverage.list_coverage(*span))

    def build_availability_chart(self) -> Chart:
        return charts.build_availability_chart(build_time_axis(self.since, self.until), self.coverage_gaps)

    def build_trend_charts(self, series: TrendSeries, thresholds: Thresholds) -> list[Chart]:
        time_axis = build_time_axis(self.since, self.until)
        return charts.build_trend_charts(series, time_axis, self.coverage_gaps, thresholds)


@dataclass(frozen=True)
class Extremes:
    """The extreme values of one circuit, over all its phases."""

    lowest_pu: float | None
    lowest_hz: float | None
    highest_pu: float | None
    highest_hz: float | None
    thd: float | None  # The highest ten-minute mean, like `unbalance`.
    unbalance: float | None

    @classmethod
    def from_series(
        cls, series: TrendSeries | None, event_low_pu: float | None = None, event_high_pu: float | None = None
    ) -> Extremes:
        if series is None:
            return cls(event_low_pu, None, event_high_pu, None, None, None)
        lows = np.append(series.lowest_pu, np.array(event_low_pu, float)), series.lowest_hz
        highs = np.append(series.highest_pu, np.array(event_high_pu, float)), series.highest_hz
        lowest = [np.fmin.reduce(values, None) for values in lows]
        highest = [np.fmax.reduce(values, None) for values in (*highs, series.thd, series.unbalance)]
        return cls(*(None if np.isnan(value) else float(value) for value in lowest + highest))
