"""Rankings and aggregates of events. They run in SQLite, which releases the GIL for the monitor's thread."""

import json
from collections.abc import Collection
from dataclasses import dataclass

from pqd_agent import standards
from pqd_agent.monitor.events import Event
from pqd_agent.storage.events import EventFilter, EventRepository
from pqd_shared.storage.database import Store

_MAX_UNGROUPED_EVENTS = 400  # Above this count, events that overlap on the ITIC chart share a marker.
_ITIC_S, _ITIC_PU = "coalesce(overshoot_s, duration_s)", "coalesce(peak_pu, magnitude_pu)"


def _build_tolerance_sql(curve: standards.Curve) -> str:
    """Return SQL for the deviation from 1 pu that `curve` tolerates at an event's duration."""
    steps = (f"WHEN {_ITIC_S} <= {max_s} THEN {abs(1 - pu):g}" for max_s, pu in curve[:-1])
    return f"CASE {' '.join(steps)} ELSE {abs(1 - curve[-1][1]):g} END"


# By ITIC result, then interruptions by duration, then by the ratio of deviation to the curve's tolerance.
_SEVERITY_ORDER = f"""
    CASE itic WHEN 'outside' THEN 0 WHEN 'undecided' THEN 1 WHEN 'within' THEN 2 ELSE 3 + (kind = 'gap') END,
    (kind = 'interruption') * duration_s DESC,
    abs(1 - {_ITIC_PU}) / iif(
        {_ITIC_PU} < 1 AND kind != 'transient',
        {_build_tolerance_sql(standards.ITIC_LOWER)},
        {_build_tolerance_sql(standards.ITIC_UPPER_SLOPE + standards.ITIC_UPPER)}
    ) * (itic NOT NULL) DESC,
    duration_s DESC,
    id
"""


@dataclass(frozen=True)
class EventCounts:
    kind: str
    events: int
    outside_itic: int
    outside_semi_f47: int
    longest_s: float

    def to_json(self) -> dict[str, object]:
        return {
            "kind": self.kind,
            "events": self.events,
            "outside_itic": self.outside_itic,
            "outside_semi_f47": self.outside_semi_f47,
            "longest_s": self.longest_s,
        }


@dataclass(frozen=True)
class IticPoint:
    event_id: int  # The newest of the grouped events.
    kind: str
    duration_s: float
    voltage_pu: float
    verdict: str
    events: int  # Count of the grouped events.


class EventStatistics:
    def __init__(self, store: Store) -> None:
        self._store, self._events = store, EventRepository(store)

    def get_most_severe_events(self, event_filter: EventFilter, limit: int) -> list[Event]:
        condition, parameters = event_filter.to_sql()
        query = f"SELECT id FROM events WHERE {condition} ORDER BY {_SEVERITY_ORDER} LIMIT ?"
        rows = self._store.db.execute(query, [*parameters, limit]).fetchall()
        return [self._events.require_event(event_id) for (event_id,) in rows]

    def select_most_severe(self, event_ids: Collection[int], limit: int) -> list[int]:
        """Return up to `limit` of `event_ids`, most severe first."""
        query = f"""
            SELECT id FROM events WHERE id IN (SELECT value FROM json_each(?))
            ORDER BY {_SEVERITY_ORDER} LIMIT ?
        """
        return [row["id"] for row in self._store.db.execute(query, [json.dumps(list(event_ids)), limit])]

    def get_latest_timestamp(self, before_s: float) -> float:
        """Return the Unix time at which the last event or coverage before `before_s` ends, or 0."""
        query = """
            SELECT max(
                coalesce((SELECT max(at + duration_s) FROM events WHERE at + duration_s < ?1), 0),
                coalesce((SELECT end FROM coverage WHERE start < ?1 ORDER BY start DESC LIMIT 1), 0)
            )
        """
        return float(self._store.query_value(query, before_s))

    def get_event_rms_range(self, circuit: int, since_s: float, until_s: float) -> list[float | None]:
        """Return the lowest and highest RMS, in pu, of the events within `since_s` to `until_s`."""
        query = """
            SELECT min(magnitude_pu) FILTER (WHERE kind IN ('sag', 'interruption', 'undervoltage')),
                max(magnitude_pu) FILTER (WHERE kind IN ('swell', 'overvoltage'))
            FROM events WHERE at BETWEEN ?2 AND ?3 AND at + duration_s <= ?3 AND circuit = ?1
        """
        return list(self._store.db.execute(query, [circuit, since_s, until_s]).fetchone())

    def count_by_kind(self, event_filter: EventFilter) -> list[EventCounts]:
        """Return the counts of matching events, most frequent kind first."""
        condition, parameters = event_filter.to_sql()
        query = f"""
            SELECT kind, count(*), sum(itic IS 'outside'), sum(semi_f47 IS 'outside'), max(duration_s)
            FROM events WHERE {condition} GROUP BY {"+" * bool(event_filter.since)}kind ORDER BY 2 DESC
        """
        return [EventCounts(*row) for row in self._store.db.execute(query, parameters)]

    def get_itic_points(self, event_filter: EventFilter, event_count: int) -> list[IticPoint]:
        """Return markers for the matches that have an ITIC result. `event_count` counts all matches."""
        condition, parameters = event_filter.to_sql()
        is_grouped = event_count > _MAX_UNGROUPED_EVENTS
        index, key = ("INDEXED BY events_by_cell", "itic_cell") if is_grouped else ("", "+id")
        query = f"""
            WITH markers AS (
                SELECT max(id) AS id, count(*) AS size FROM events {index} WHERE {condition} GROUP BY {key}
            )
            SELECT id, kind, {_ITIC_S}, {_ITIC_PU}, itic, size FROM markers JOIN events USING (id)
            WHERE itic NOT NULL
        """
        return [IticPoint(*row) for row in self._store.db.execute(query, parameters)]
