"""The `events` table. This module imports no NumPy, so that `pqd-agent events` starts fast."""

import json
import math
import sqlite3
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from itertools import repeat
from typing import Any

from pqd_agent.monitor.events import Event
from pqd_shared.errors import NotFoundError
from pqd_shared.storage.database import Store
from pqd_shared.timezones import get_local_timezone, parse_timezone

# Columns that store the `Event` field of the same name without conversion.
_PLAIN_COLUMNS = (
    *("id", "kind", "circuit", "start_s", "duration_s", "magnitude_pu", "label", "category"),
    *("itic", "semi_f47", "peak_pu", "overshoot_s"),
)
_CONVERTED_COLUMNS = ("phases", "time", "open", "end_unknown", "circuit_name", "source", "warnings")
_COLUMNS = (*_PLAIN_COLUMNS, *_CONVERTED_COLUMNS, "at", "itic_cell")
_MUTABLE_COLUMNS = [name for name in _COLUMNS if name not in ("id", "at")]
_SELECT = f"SELECT {', '.join(_COLUMNS)} FROM events"
_SELECT_BY_TIME = f"{_SELECT} INDEXED BY events_by_time"
# A progress report that is stored late must neither reopen the event nor shorten it.
# An event with `end_unknown` is replaced only by a final report, as when its recording file has grown.
_UPSERT = f"""
    INSERT INTO events ({", ".join(_COLUMNS)}) VALUES (:{", :".join(_COLUMNS)})
    ON CONFLICT (id) DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in _MUTABLE_COLUMNS)}
    WHERE open
    AND (NOT excluded.open OR excluded.end_unknown OR NOT end_unknown AND excluded.duration_s >= duration_s)
"""
_IS_OPEN = "id IN (SELECT id FROM events WHERE open AND NOT end_unknown)"
_PAGE_ROWS = 500


@dataclass(frozen=True)
class EventFilter:
    kinds: Sequence[str] = ()
    phase: str | None = None
    label: str | None = None
    circuit: int | None = None
    since: datetime | None = None  # Matches events that end at or after this time.
    until: datetime | None = None
    min_duration_s: float | None = None
    itic: str | None = None
    open_only: bool = False

    def to_sql(self) -> tuple[str, list[Any]]:
        # An open event lasts until now, whatever duration was last stored.
        or_open = f" OR {_IS_OPEN}" if self.since and self.since.timestamp() <= time.time() else ""
        conditions = {
            "instr(phases, ?)": self.phase,
            "label = ?": self.label,
            "circuit = ?": self.circuit,
            f"(at + duration_s >= ?{or_open})": self.since and self.since.timestamp(),
            "+at < ?": self.until and self.until.timestamp(),  # `+` disables the index on `at`.
            "duration_s >= ?": self.min_duration_s,
            "itic = ?": self.itic,
            "open AND end_unknown = ?": False if self.open_only else None,
        }
        active = {condition: value for condition, value in conditions.items() if value is not None}
        kinds = [f"kind IN ({', '.join('?' * len(self.kinds))})"] if self.kinds else []
        return " AND ".join([*kinds, *active]) or "1", [*self.kinds, *active.values()]


_ALL_EVENTS = EventFilter()


class EventRepository:
    def __init__(self, store: Store) -> None:
        self._store = store

    def list_events(
        self, event_filter: EventFilter = _ALL_EVENTS, limit: int | None = None, offset: int = 0
    ) -> list[Event]:
        """Return matching events, oldest first. `limit` and `offset` count from the newest."""
        condition, parameters = event_filter.to_sql()
        query = f"{_SELECT_BY_TIME} WHERE {condition} ORDER BY at DESC, id DESC LIMIT ? OFFSET ?"
        return self._query_events(query, *parameters, limit or -1, offset)[::-1]

    def iter_events(self, event_filter: EventFilter) -> Iterator[Event]:
        """Yield matching events, oldest first. Pagination keeps a paused iterator out of a transaction."""
        condition, parameters = event_filter.to_sql()
        query = f"{_SELECT_BY_TIME} WHERE (at, id) > (?, ?) AND {condition} ORDER BY at, id LIMIT ?"
        cursor = (-math.inf, 0)
        while rows := self._store.db.execute(query, [*cursor, *parameters, _PAGE_ROWS]).fetchall():
            yield from map(_parse_row, rows, repeat(self.get_configured_timezone()))
            cursor = rows[-1]["at"], rows[-1]["id"]

    def count_events(self, event_filter: EventFilter = _ALL_EVENTS) -> int:
        condition, parameters = event_filter.to_sql()
        return int(self._store.query_value(f"SELECT count(*) FROM events WHERE {condition}", *parameters))

    def get_event(self, event_id: int) -> Event | None:
        return next(iter(self._query_events(f"{_SELECT} WHERE id = ?", event_id)), None)

    def get_source_events(self, source: str) -> list[Event]:
        return self._query_events(f"{_SELECT} WHERE source = ?", escape_surrogates(source))

    def require_event(self, event_id: int) -> Event:
        if not (0 <= event_id < 2**63 and (event := self.get_event(event_id))):
            raise NotFoundError(f"There is no event {event_id}. `pqd-agent events` lists them.")
        return event

    def list_events_after(self, event_id: int, limit: int) -> list[tuple[float, Event]]:
        """Return (Unix time, event) of the first `limit` events after `event_id`, by ascending id."""
        rows = self._store.db.execute(f"{_SELECT} WHERE id > ? ORDER BY id LIMIT ?", [event_id, limit])
        return [(row["at"], _parse_row(row, None)) for row in rows]

    def get_last_event_id(self) -> int:
        """Return the highest id ever stored, including those of withdrawn events."""
        max_id = self._store.query_value("SELECT coalesce(max(id), 0) FROM events")
        return int(max(max_id, self._store.get("last_event_id", 0)))

    def get_configured_timezone(self) -> tzinfo | None:
        """Return the zone in which times are presented, or None if the agent has not stored one yet."""
        if not (setting := self._store.get("timezone")):
            return None
        return parse_timezone(setting["name"]) if setting["name"] else get_local_timezone()

    def get_adjacent_ids(self, event_id: int) -> tuple[int | None, int | None]:
        """Return the ids of the events that start immediately before and after event `event_id`."""
        query = """
            SELECT (
                SELECT id FROM events WHERE (at, id) {0} (SELECT at, id FROM events WHERE id = ?)
                ORDER BY at {1}, id {1} LIMIT 1
            )
        """
        previous_id = self._store.query_value(query.format("<", "DESC"), event_id)
        return previous_id, self._store.query_value(query.format(">", "ASC"), event_id)

    def get_latest_end(self, until_s: float) -> float:
        """Return the Unix time of the last event end at or before `until_s`, or 0."""
        query = "SELECT coalesce(max(at + duration_s), 0) FROM events WHERE at + duration_s <= ?"
        return float(self._store.query_value(query, until_s))

    def save_events(self, events: Sequence[Event]) -> None:
        """Insert or update `events`, and delete the withdrawn ones. Call inside a transaction."""
        self._store.db.executemany(_UPSERT, map(_build_row, events))
        if withdrawn_ids := [event.id for event in events if event.withdrawn]:
            self._store.put(last_event_id=self.get_last_event_id())
            self._store.db.executemany("DELETE FROM events WHERE id = ?", zip(withdrawn_ids))

    def _query_events(self, query: str, *parameters: object) -> list[Event]:
        rows = self._store.db.execute(query, parameters).fetchall()
        return list(map(_parse_row, rows, repeat(self.get_configured_timezone())))


def _build_row(event: Event) -> dict[str, object]:
    return {name: getattr(event, name) for name in _PLAIN_COLUMNS} | {
        "at": (event.time or datetime.now(UTC)).timestamp(),
        "phases": "".join(event.phases),
        "time": event.time and event.time.isoformat(),
        "open": event.open,
        "end_unknown": event.end_unknown,
        "itic_cell": _compute_itic_cell(event),
        "circuit_name": event.circuit_name and escape_surrogates(event.circuit_name),
        "source": event.source and escape_surrogates(event.source),
        "warnings": json.dumps(event.warnings) if event.warnings else None,
    }


def escape_surrogates(text: str) -> str:
    """Return `text` as SQLite accepts it: a file name that is not UTF-8 contains lone surrogates."""
    return text.encode(errors="backslashreplace").decode()


def _compute_itic_cell(event: Event) -> int | None:
    """Return a key shared by events with the same ITIC result whose markers would overlap on the chart."""
    if event.itic is None:
        return None
    duration_s = event.duration_s if event.overshoot_s is None else event.overshoot_s
    column = int(4 * math.log(min(max(duration_s, 1e-4), 1e3) * 1e4))
    row = int(20 * min(event.peak_pu or event.magnitude_pu or 0, 5))
    return (column * 101 + row) * 3 + ("within", "undecided", "outside").index(event.itic)


def _parse_row(values: sqlite3.Row, zone: tzinfo | None) -> Event:
    row = dict(zip(_COLUMNS, values, strict=True))  # A `Row` searches its names at each access.
    start = datetime.fromisoformat(row["time"]) if row["time"] else None
    if zone and start and start.tzinfo:
        # A fixed offset, since arithmetic on a time with a `ZoneInfo` ignores daylight saving changes.
        start = start.astimezone(timezone(start.astimezone(zone).utcoffset() or timedelta()))
    return Event(
        **{name: row[name] for name in _PLAIN_COLUMNS},
        phases=tuple(row["phases"]),
        time=start,
        open=bool(row["open"]),
        end_unknown=bool(row["end_unknown"]),
        circuit_name=row["circuit_name"],
        source=row["source"],
        warnings=tuple(json.loads(row["warnings"])) if row["warnings"] else (),
    )
