"""The `coverage` table: the intervals during which the site was recording."""

from collections.abc import Iterable
from datetime import UTC, datetime

import numpy as np

from pqd_agent.monitor.records import CoverageInterval
from pqd_shared.arrays import Floats
from pqd_shared.storage.database import Store

_SELECT_OVERLAPPING = "SELECT start, end, triggered FROM coverage WHERE end > ? AND start < ? ORDER BY start"


class CoverageRepository:
    def __init__(self, store: Store) -> None:
        self._db = store.db

    def save_coverage(self, intervals: Iterable[CoverageInterval]) -> None:
        rows = [(span.start.timestamp(), span.end.timestamp(), span.triggered) for span in intervals]
        self._db.executemany("REPLACE INTO coverage (start, end, triggered) VALUES (?, ?, ?)", rows)

    def list_coverage(self, since: datetime, until: datetime) -> list[CoverageInterval]:
        rows = self._db.execute(_SELECT_OVERLAPPING, [since.timestamp(), until.timestamp()])
        return [
            CoverageInterval(datetime.fromtimestamp(start, UTC), datetime.fromtimestamp(end, UTC), bool(flag))
            for start, end, flag in rows
        ]

    def get_coverage_gaps(self, since: datetime, until: datetime) -> Floats:
        """Return the start and end, in Unix time, of each interval with no data, as [gap_count, 2]."""
        since_s, until_s = bounds = since.timestamp(), until.timestamp()
        rows = self._db.execute(_SELECT_OVERLAPPING, bounds)
        covered = np.array([row[:2] for row in rows]).reshape(-1, 2).clip(*bounds)
        starts, ends = np.maximum.accumulate([since_s, *covered[:, 1]]), np.append(covered[:, 0], until_s)
        gaps: Floats = np.column_stack([starts, ends])[ends > starts]
        return gaps

    def is_triggered_only(self) -> bool:
        """Return whether the latest interval is from a triggered record rather than a continuous source."""
        row = self._db.execute("SELECT triggered FROM coverage ORDER BY start DESC LIMIT 1").fetchone()
        return bool(row and row["triggered"])

    def get_last_continuous_end(self) -> float:
        """Return the Unix time at which the last written interval ends, or 0 if it is triggered or absent."""
        # rowid is the write order. `start` is not, if the clock was set back.
        row = self._db.execute("SELECT end, triggered FROM coverage ORDER BY rowid DESC LIMIT 1").fetchone()
        return float(row["end"]) if row and not row["triggered"] else 0.0
