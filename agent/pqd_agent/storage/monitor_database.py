"""A connection to a site's `monitor.db`, with one repository for each table."""

import os
from contextlib import suppress
from datetime import timezone, tzinfo
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pqd_agent.storage.event_statistics import EventStatistics
from pqd_agent.storage.events import EventRepository
from pqd_agent.storage.monitor_schema import DATABASE, MIGRATIONS
from pqd_shared.storage.database import Store
from pqd_shared.timezones import get_local_timezone

if TYPE_CHECKING:  # These load NumPy or pydantic, which `status` and `events` must not wait for.
    from pqd_agent.monitor.thresholds import Thresholds
    from pqd_agent.storage.baseline_windows import BaselineWindowRepository
    from pqd_agent.storage.captures import CaptureRepository
    from pqd_agent.storage.coverage import CoverageRepository
    from pqd_agent.storage.trends import TrendRepository


class MonitorDatabase(Store):
    """Read-only access for one thread. Any number of these may be open beside the `MonitorWriter`."""

    def __init__(self, directory: Path, *, read_only: bool = True) -> None:
        super().__init__(directory / DATABASE, MIGRATIONS, read_only=read_only)
        self.db.execute("PRAGMA cache_size=-256")  # In kB. A site has several connections, and the OS caches.
        self.events, self.statistics = EventRepository(self), EventStatistics(self)
        self._last_id_file = LastIdFile(directory)

    @cached_property
    def captures(self) -> CaptureRepository:
        from pqd_agent.storage.captures import CaptureRepository

        return CaptureRepository(self)

    @cached_property
    def trends(self) -> TrendRepository:
        from pqd_agent.storage.trends import TrendRepository

        return TrendRepository(self)

    @cached_property
    def coverage(self) -> CoverageRepository:
        from pqd_agent.storage.coverage import CoverageRepository

        return CoverageRepository(self)

    @cached_property
    def baseline(self) -> BaselineWindowRepository:
        from pqd_agent.storage.baseline_windows import BaselineWindowRepository

        return BaselineWindowRepository(self)

    def get_last_issued_event_id(self) -> int:
        """Return the highest event id in use, including events that a full disk kept from being stored."""
        return max(self.events.get_last_event_id(), self._last_id_file.read_id())

    def get_circuit_names(self) -> dict[int, str]:
        """Return the current name of each circuit that has one, by number."""
        rows = self.db.execute("SELECT number, name FROM circuits WHERE name != '' ORDER BY number")
        return {row["number"]: row["name"] for row in rows}

    def get_timezone(self) -> tzinfo:
        """Return the site's time zone: the --timezone of its last start, or else this machine's."""
        if zone := self.events.get_configured_timezone():
            return zone
        for event in self.events.list_events(limit=1):  # An upgraded site has only offsets until it starts.
            offset = event.time.utcoffset() if event.time else None
            if event.time and offset is not None and offset != event.time.astimezone().utcoffset():
                return timezone(offset)
        return get_local_timezone()

    def get_thresholds(self) -> Thresholds:
        from pqd_agent.monitor.thresholds import Thresholds

        return Thresholds.model_validate(self.get("thresholds", {}))


class LastIdFile:
    """The highest id of an event that was not stored. Overwriting it in place needs no new space."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / "last-event-id"

    def read_id(self) -> int:
        try:
            return int(self._path.read_bytes())
        except OSError, ValueError:
            return 0

    def write_id(self, event_id: int) -> None:
        """Store `event_id` if it is higher than the stored one, creating the file if needed."""
        with suppress(OSError):  # The database's error is already reported.
            if event_id > (stored_id := self.read_id()) or not stored_id:
                self._path.touch(0o600)
                with self._path.open("r+b", buffering=0) as file:
                    file.write(b"%020d\n" % event_id)
                    os.fsync(file.fileno())
