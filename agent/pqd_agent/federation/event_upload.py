"""Tracks the events that the coordinator has not acknowledged. `monitor.db` is the durable queue."""

import logging
from collections.abc import Iterable

from pydantic import ValidationError

from pqd_agent.monitor.events import Event
from pqd_agent.storage.monitor_database import MonitorDatabase
from pqd_agent.storage.site_store import SiteStore
from pqd_shared.limits import EVENTS_PER_HEARTBEAT
from pqd_shared.protocol.summaries import MAX_CIRCUIT_NAME_CHARACTERS, EventSummary, truncate_batch

log = logging.getLogger(__name__)

# Links are metered, so an open event is sent again when its duration has grown by a fraction, within bounds.
_PROGRESS_FRACTION = 0.25
_MIN_PROGRESS_S, _MAX_PROGRESS_S = 5.0, 600.0


class EventQueue:
    def __init__(self, store: SiteStore) -> None:
        self._store = store
        self._last_id: int
        self._last_id, open_ids = store.get("shared_events") or (0, [])
        sent = {row["event_id"]: EventSummary.model_validate(row) for row in store.get("shared_progress", [])}
        # The events that the coordinator holds as open, each with the summary that it last acknowledged.
        self._open_events: dict[int, EventSummary | None] = {
            event_id: sent.get(event_id) for event_id in open_ids
        }

    def get_next_batch(self, database: MonitorDatabase) -> list[EventSummary]:
        """Return the changes to open events that are due, then the new events, by ascending id."""
        batch = self._get_open_event_changes(database)
        new_events = database.events.list_events_after(self._last_id, EVENTS_PER_HEARTBEAT)
        batch += [summary for row in new_events if (summary := _summarize_event(*row))]
        if new_events and not batch:
            self._last_id = new_events[-1][1].id
            self._save_state()
        return truncate_batch(batch)

    def record_delivery(self, summaries: Iterable[EventSummary]) -> None:
        for summary in summaries:
            self._last_id = max(self._last_id, summary.event_id)
            self._open_events[summary.event_id] = summary
            if summary.is_final:
                del self._open_events[summary.event_id]
        self._save_state()

    def _get_open_event_changes(self, database: MonitorDatabase) -> list[EventSummary]:
        """Once one change is due, all are sent, so that concurrent events share their heartbeats."""
        changes, is_due = [], False
        for event_id, sent in sorted(self._open_events.items()):
            rows = database.events.list_events_after(event_id - 1, 1)
            rows = [row for row in rows if row[1].id == event_id]
            if not rows and sent:
                changes.append(sent.model_copy(update={"open": False, "withdrawn": True}))
                is_due = True
            elif not rows or (summary := _summarize_event(*rows[0])) is None:
                del self._open_events[event_id]
            elif summary != sent:
                changes.append(summary)
                is_due = is_due or sent is None or _is_significant_change(sent, summary)
        return changes if is_due else []

    def _save_state(self) -> None:
        self._store.try_put(  # If this write is lost, the events are sent again.
            shared_events=[self._last_id, sorted(self._open_events)],
            shared_progress=[summary.to_json() for summary in self._open_events.values() if summary],
        )


def _is_significant_change(sent: EventSummary, current: EventSummary) -> bool:
    if current.is_final or (current.kind, current.itic) != (sent.kind, sent.itic):
        return True
    interval_s = min(max(_PROGRESS_FRACTION * sent.duration_s, _MIN_PROGRESS_S), _MAX_PROGRESS_S)
    return current.duration_s - sent.duration_s >= interval_s


def _summarize_event(start_unix_s: float, event: Event) -> EventSummary | None:
    try:
        return EventSummary(
            event_id=event.id,
            at=max(start_unix_s, 0),
            time=event.time.isoformat() if event.time else None,
            kind=event.kind,
            circuit=event.circuit,
            circuit_name=event.circuit_name and event.circuit_name[:MAX_CIRCUIT_NAME_CHARACTERS],
            phases="".join(event.phases),
            duration_s=event.duration_s,
            open=event.open,
            end_unknown=event.end_unknown,
            magnitude_pu=event.magnitude_pu,
            label=event.label,
            itic=event.itic,
        )
    except ValidationError:
        log.warning("Event %d is not shared: its time or duration is out of range.", event.id)
        return None
