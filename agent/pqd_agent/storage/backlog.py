"""A bounded memory buffer for monitor records that could not be written to disk."""

import logging
from datetime import datetime
from itertools import chain, islice
from typing import Any

from pqd_agent.monitor.events import Event
from pqd_agent.monitor.measurements.aggregation import Trend
from pqd_agent.monitor.records import CoverageInterval, EventProgress, MonitorOutput, UnfinishedTrend
from pqd_shared.limits import MAX_UNSTORED_RECORDS

log = logging.getLogger(__name__)

_BATCH_RECORDS = 200  # Of each type in one transaction, which must fit a nearly full disk.
_LOG_EVERY_EVENTS = 1_000


class Backlog:
    """The latest report of each event, trend and coverage interval, oldest first."""

    def __init__(self) -> None:
        self.events: dict[int, Event] = {}
        self.lost_event_count = 0
        self._trends: dict[tuple[int, datetime | None, float], Trend] = {}
        self._coverage: dict[datetime, CoverageInterval] = {}
        self._tables: tuple[dict[Any, Any], ...] = self.events, self._trends, self._coverage

    def __bool__(self) -> bool:
        return any(self._tables)

    def add_output(self, output: MonitorOutput) -> None:
        for event in list_event_reports(output):
            if not (event.id in self.events and self.events[event.id].is_final):
                self.events[event.id] = event
        for trend in list_trend_reports(output):
            self._trends[trend.circuit, trend.time, trend.start_s] = trend
        self._coverage.update({interval.start: interval for interval in output.coverage})
        self._count_lost_events(max(len(self.events) - MAX_UNSTORED_RECORDS, 0))
        for records in self._tables:
            _remove_oldest(records, len(records) - MAX_UNSTORED_RECORDS)

    def get_next_batch(self) -> MonitorOutput:
        batches = (islice(records.values(), _BATCH_RECORDS) for records in self._tables)
        return MonitorOutput(chain.from_iterable(batches))

    def remove_batch(self) -> None:
        for records in self._tables:
            _remove_oldest(records, _BATCH_RECORDS)

    def _count_lost_events(self, event_count: int) -> None:
        previous_count, self.lost_event_count = self.lost_event_count, self.lost_event_count + event_count
        if (self.lost_event_count - 1) // _LOG_EVERY_EVENTS > (previous_count - 1) // _LOG_EVERY_EVENTS:
            log.error(
                "The memory buffer of %d events is full, so the oldest are lost: %d so far. "
                "Free some disk space.",
                MAX_UNSTORED_RECORDS,
                self.lost_event_count,
            )


def list_event_reports(output: MonitorOutput) -> list[Event]:
    """Return the events of `output`, and then the progress reports of open events."""
    return output.events + [progress.event for progress in output.select_records(EventProgress)]


def list_trend_reports(output: MonitorOutput) -> list[Trend]:
    """Return the unfinished trends of `output`, and then the finished ones, which supersede them."""
    return [unfinished.trend for unfinished in output.select_records(UnfinishedTrend)] + output.trends


def _remove_oldest(records: dict[Any, Any], record_count: int) -> None:
    for key in list(islice(records, max(record_count, 0))):
        del records[key]
