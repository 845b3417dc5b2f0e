"""The `captures` table, and its eviction policy for a full budget or disk.

Events and labels are never evicted. A new capture evicts only captures of equal or lower priority,
lowest priority first and then oldest first.
"""

import json
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import suppress
from math import ceil, inf

from pqd_agent.monitor.captures import Capture
from pqd_agent.storage.site_store import DATABASE as SITE_DATABASE
from pqd_agent.storage.site_store import SiteStore
from pqd_shared.errors import PqdError
from pqd_shared.limits import CAPTURE_BUDGET_BYTES
from pqd_shared.storage.database import Store
from pqd_shared.storage.reserve import get_free_bytes, get_spare_bytes, refill_reserve

_HEADROOM_BYTES = 4_000_000  # Waveforms leave this much of the disk free, beside the reserve.
_MIN_WRITABLE_BYTES = 500_000  # Two long captures.
_VACUUM_PAGES = 32  # Moved in one transaction, which must fit the write-ahead log of a full disk.
_STORM_EVENTS, _STORM_WINDOW_S = 10, 60  # A fault with three reclosures gives up to eight events.

# 3: labelled. 2: severe. 1: ordinary, or severe within a storm. 0: the rest of a storm.
_PRIORITY = """
    CASE WHEN events.id IN (SELECT value FROM json_each(:labelled_ids)) THEN 3
    ELSE 1 + (itic IS 'outside' OR semi_f47 IS 'outside' OR kind = 'interruption') - in_storm END
"""
_EVICTION_ORDER = f"""
    SELECT captures.id, coalesce({_PRIORITY}, 0) AS priority
    FROM captures INDEXED BY captures_by_event LEFT JOIN events ON events.id = event_id
    ORDER BY priority, captures.id
"""
_SELECT_SIZE = "SELECT length(content) FROM captures WHERE id = ?"
_MARK_STORM = f"""
    UPDATE events SET in_storm = 1 WHERE id = ? AND EXISTS (
        SELECT 1 FROM events AS other INDEXED BY events_by_time
        WHERE other.at BETWEEN events.at - {_STORM_WINDOW_S} AND events.at AND other.id < events.id
        AND other.circuit = events.circuit LIMIT 1 OFFSET {_STORM_EVENTS - 1}
    )
"""


class CaptureRepository:
    def __init__(self, store: Store) -> None:
        self._store, self._db, self._directory = store, store.db, store.path.parent
        self.budget_bytes = CAPTURE_BUDGET_BYTES
        self._labelled_ids = "[]"  # JSON
        self._site_store: SiteStore | None = None  # Kept open, since opening needs disk space.

    def close(self) -> None:
        if self._site_store:
            self._site_store.close()

    def get_captures(self, event_id: int) -> list[Capture]:
        """Return the captures of event `event_id` that were not evicted, oldest first."""
        rows = self._db.execute("SELECT content FROM captures WHERE event_id = ? ORDER BY id", [event_id])
        return [Capture.from_bytes(content) for (content,) in rows]

    def add_captures(self, captures: Sequence[Capture]) -> None:
        """Store those of `captures` that fit. Call in the transaction that stores their events."""
        # Each is written to the log and then to the file. On a full disk, the log reuses its space.
        writable_bytes = max(get_free_bytes(self._directory) // 2, _MIN_WRITABLE_BYTES)
        for capture in captures:
            content = capture.to_bytes()
            self._db.execute(_MARK_STORM, [capture.event_id])
            if len(content) <= writable_bytes and self._try_free_space(capture.event_id, len(content)):
                query = "INSERT INTO captures (event_id, content) VALUES (?, ?)"
                self._db.execute(query, [capture.event_id, content])
                self._db.execute("UPDATE totals SET capture_bytes = capture_bytes + ?", [len(content)])
                writable_bytes -= len(content)

    def delete_event_captures(self, event_ids: Iterable[int]) -> None:
        query = "SELECT id, length(content) FROM captures WHERE event_id IN (SELECT value FROM json_each(?))"
        self._delete_captures(dict(self._db.execute(query, [json.dumps(list(event_ids))]).fetchall()))

    def free_disk_space(self, min_bytes: int = 0) -> None:
        """Evict waveforms until the budget is met and the disk has its reserve, and at least `min_bytes`."""
        total_bytes = self._get_total_bytes()
        excess_bytes = max(min_bytes, -self._get_available_bytes(), total_bytes - self.budget_bytes)
        if excess_bytes > 0 and total_bytes:
            with self._store.transaction():
                self._delete_captures(self._select_evictions(excess_bytes, inf))
        if (missing_bytes := -get_spare_bytes(self._directory)) > 0:
            self._move_pages_to_reserve(missing_bytes)
        refill_reserve(self._directory)

    def _try_free_space(self, event_id: int, size_bytes: int) -> bool:
        """Evict captures so that `size_bytes` fit. If that is impossible, evict none and return False."""
        disk_bytes = max(self._get_available_bytes() - _HEADROOM_BYTES, 0)
        missing_bytes = size_bytes - min(disk_bytes, self.budget_bytes - self._get_total_bytes())
        if missing_bytes <= 0:
            return True
        query = f"SELECT coalesce(max({_PRIORITY}), 0) FROM events WHERE id = :id"
        [priority] = self._db.execute(query, {"id": event_id, "labelled_ids": self._labelled_ids}).fetchone()
        evictions = self._select_evictions(missing_bytes, priority)
        if sum(evictions.values()) < missing_bytes:
            return False
        self._delete_captures(evictions)
        return True

    def _select_evictions(self, required_bytes: int, max_priority: float) -> dict[int, int]:
        """Return sizes by id of captures up to `max_priority`, until they total `required_bytes`."""
        self._load_labelled_ids()
        evictions: dict[int, int] = {}
        for row in self._db.execute(_EVICTION_ORDER, {"labelled_ids": self._labelled_ids}).fetchall():
            if required_bytes <= 0 or row["priority"] > max_priority:
                break
            evictions[row["id"]] = self._store.query_value(_SELECT_SIZE, row["id"])
            required_bytes -= evictions[row["id"]]
        return evictions

    def _delete_captures(self, sizes_by_id: dict[int, int]) -> None:
        self._db.executemany("DELETE FROM captures WHERE id = ?", zip(sizes_by_id))
        self._db.execute("UPDATE totals SET capture_bytes = capture_bytes - ?", [sum(sizes_by_id.values())])

    def _load_labelled_ids(self) -> None:
        """Keep the previous ids if `site.db` cannot be read: events must still be stored."""
        with suppress(PqdError, sqlite3.DatabaseError):
            if not self._site_store and (self._directory / SITE_DATABASE).exists():
                self._site_store = SiteStore(self._directory, read_only=True)
            if self._site_store:
                self._labelled_ids = json.dumps(self._site_store.get_labelled_event_ids())

    def _move_pages_to_reserve(self, size_bytes: int) -> None:
        """Move `size_bytes` of free pages. The rest stay in the file, safe from other writers."""
        required_pages = ceil(size_bytes / self._store.query_value("PRAGMA page_size"))
        page_count = min(self._store.query_value("PRAGMA freelist_count"), required_pages)
        for moved_count in range(0, page_count, _VACUUM_PAGES):
            with self._store.transaction():
                for _ in range(min(page_count - moved_count, _VACUUM_PAGES)):
                    self._db.execute("PRAGMA incremental_vacuum(1)").fetchall()
            self._store.try_checkpoint()
            refill_reserve(self._directory, min_free_bytes=0)

    def _get_available_bytes(self) -> int:
        """Return the disk's spare bytes plus the file's unused bytes, less what awaits a checkpoint."""
        unused_bytes = self._store.path.stat().st_size - self._store.get_used_bytes()
        return get_spare_bytes(self._directory) + unused_bytes

    def _get_total_bytes(self) -> int:
        return int(self._store.query_value("SELECT capture_bytes FROM totals"))
