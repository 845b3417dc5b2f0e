"""The queue of undelivered alarms, in `alarms.db`."""

import logging
from collections import deque
from contextlib import suppress
from itertools import islice
from pathlib import Path

from pqd_agent.monitor.events import Event
from pqd_shared.limits import MAX_QUEUED_ALARMS
from pqd_shared.storage.database import StorageUnavailableError, Store

log = logging.getLogger(__name__)

DATABASE = "alarms.db"
_MIGRATIONS = (Store.STATE_TABLE + "CREATE TABLE queue (number INTEGER PRIMARY KEY, payload TEXT NOT NULL)",)


class AlarmQueue(Store):
    """A queue in memory that `save_changes` mirrors to disk, so that a full disk delays no alarm."""

    def __init__(self, directory: Path, limit: int = MAX_QUEUED_ALARMS) -> None:
        super().__init__(directory / DATABASE, _MIGRATIONS)
        rows = self.db.execute("SELECT number, payload FROM queue ORDER BY number")
        self.pending_alarms: deque[tuple[int, str]] = deque(map(tuple, rows), limit)  # Sequence, payload.
        self.dropped_count: int = self.get("dropped", 0)
        self.last_event_id: int | None = self.get("last_event")  # None while alarms are disabled.
        self.open_event_ids = set(self.get("open_events", []))  # Their final alarm is not queued yet.
        self._sequence = self._saved_sequence = self.pending_alarms[-1][0] if self.pending_alarms else 0
        self._is_dirty = False

    def add_alarm(self, event: Event, payload: str | None) -> None:
        """Queue `payload` for `event`. If `payload` is None, only advance `last_event_id`."""
        self.last_event_id, self._is_dirty = max(self.last_event_id or 0, event.id), True
        if payload is None:
            return
        if len(self.pending_alarms) == self.pending_alarms.maxlen:
            if not self.dropped_count:
                log.warning("The alarm queue is full, so the oldest are dropped. `events` still has them.")
            self.dropped_count += 1
        (self.open_event_ids.discard if event.is_final else self.open_event_ids.add)(event.id)
        self._sequence += 1
        self.pending_alarms.append((self._sequence, payload))

    def acknowledge_alarms(self, sequence: int) -> None:
        """Remove all alarms up to `sequence`, since a broker acknowledges in order."""
        while self.pending_alarms and self.pending_alarms[0][0] <= sequence:
            self.pending_alarms.popleft()
        self._is_dirty = True

    def save_changes(self) -> None:
        """Write the queue to disk. On a full disk, which the monitor reports, the next call retries."""
        if not self._is_dirty:
            return
        first_sequence = self.pending_alarms[0][0] if self.pending_alarms else self._sequence + 1
        unsaved_alarms = islice(reversed(self.pending_alarms), self._sequence - self._saved_sequence)
        with suppress(StorageUnavailableError):
            with self.transaction():
                self.db.execute("DELETE FROM queue WHERE number < ?", (first_sequence,))
                self.db.executemany("INSERT INTO queue (number, payload) VALUES (?, ?)", unsaved_alarms)
                open_ids = sorted(self.open_event_ids)
                self.put(last_event=self.last_event_id, open_events=open_ids, dropped=self.dropped_count)
            self._saved_sequence, self._is_dirty = self._sequence, False

    def set_last_event_id(self, event_id: int | None) -> None:
        self.last_event_id = event_id
        self.try_put(last_event=event_id)
