"""The `trends` table: one row for each circuit and ten-minute interval."""

import math
import sqlite3
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import compress

import numpy as np

from pqd_agent.monitor.measurements.aggregation import INTERVAL_S, Trend
from pqd_agent.standards import PHASES
from pqd_shared.arrays import Floats
from pqd_shared.limits import MAX_STREAMS
from pqd_shared.storage.database import Store

_MAX_SERIES_STEPS = 200
_IN_PERIOD = "FROM trends WHERE at >= ? AND at < ?"
_DELETE = "DELETE FROM trends WHERE circuit = :circuit AND at = :at AND start_s = :start_s"
_COLUMNS = (
    *("at", "phases", "circuit", "start_s", "time", "covered_s", "unbalance", "min_hz", "mean_hz", "max_hz"),
    *(f"{quantity}_{phase}" for quantity in ("min", "mean", "max", "thd") for phase in "abc"),
)
_INSERT = f"INSERT INTO trends ({', '.join(_COLUMNS)}) VALUES (:{', :'.join(_COLUMNS)})"
# The rows of the interval that was written last, one for each circuit.
_LAST_MONITORED_CIRCUITS = f"""
    WITH recent AS (
        SELECT rowid AS number, circuit, min_a, min_b, min_c, at
        FROM trends ORDER BY rowid DESC LIMIT {MAX_STREAMS}
    )
    SELECT circuit, min_a, min_b, min_c FROM recent
    WHERE abs(at - (SELECT at FROM recent ORDER BY number DESC LIMIT 1)) < {INTERVAL_S / 2} ORDER BY number
"""


def _build_weighted_mean(expression: str) -> str:
    """Return SQL for the mean of `expression` over trends, each weighted by the time that it covers."""
    return f"total({expression} * covered_s) / total(({expression} NOT NULL) * covered_s)"


_AGGREGATE_STEP = f"""
    SELECT
        min(min(coalesce(min_a, min_b, min_c), coalesce(min_b, min_c, min_a), coalesce(min_c, min_a, min_b))),
        max(max(coalesce(max_a, 0), coalesce(max_b, 0), coalesce(max_c, 0))),
        min(min_hz), max(max_hz), {_build_weighted_mean("mean_hz")}, max(unbalance),
        {", ".join(_build_weighted_mean(f"mean_{phase} * mean_{phase}") for phase in "abc")},
        max(thd_a), max(thd_b), max(thd_c)
    FROM trends WHERE circuit = ? AND at >= ? AND at < ?
"""


@dataclass(frozen=True)
class TrendSeries:
    """One circuit's trends in equal steps, as [steps, 1] or [steps, phases]. NaN means no data."""

    middle_s: Floats  # [steps], in Unix time
    lowest_pu: Floats
    highest_pu: Floats
    lowest_hz: Floats
    highest_hz: Floats
    mean_hz: Floats
    unbalance: Floats  # The step's highest ten-minute mean, as is `thd`.
    mean_pu: Floats
    thd: Floats
    phases: str  # The letters of the columns of `mean_pu` and `thd`.


class TrendRepository:
    def __init__(self, store: Store) -> None:
        self._db = store.db

    def save_trends(self, trends: Iterable[Trend]) -> None:
        """Store those of `trends` that have a clock time, replacing earlier rows of the same interval."""
        for row in (_build_row(trend, trend.time) for trend in trends if trend.time):
            self._db.execute(_DELETE, row)
            self._db.execute(_INSERT, row)

    def get_last_monitored_phases(self) -> dict[int, str]:
        """Return the phase letters, by circuit, of the interval that was written last."""
        return {row["circuit"]: _get_phases(row) for row in self._db.execute(_LAST_MONITORED_CIRCUITS)}

    def list_trends(self, since: datetime, until: datetime, limit: int = -1, offset: int = 0) -> list[Trend]:
        """Return the trends that start from `since` to `until`, ordered by circuit and time."""
        query = f"SELECT {', '.join(_COLUMNS)} {_IN_PERIOD} ORDER BY circuit, at LIMIT ? OFFSET ?"
        rows = self._db.execute(query, [since.timestamp(), until.timestamp(), limit, offset])
        return [_parse_row(row) for row in rows]

    def count_trends_by_circuit(self, since: datetime, until: datetime) -> dict[int, int]:
        query = f"SELECT circuit, count(*) {_IN_PERIOD} GROUP BY circuit"
        return dict(self._db.execute(query, [since.timestamp(), until.timestamp()]).fetchall())

    def get_trend_series(self, circuit: int, since: datetime, until: datetime) -> TrendSeries | None:
        """Downsample the trends that start from `since` to `until`. Return None if there are none."""
        period_sql = f"{_IN_PERIOD} AND circuit = ?"
        query = f"SELECT (SELECT min(at) {period_sql}), (SELECT max(at) {period_sql})"
        since_s, until_s = since.timestamp(), until.timestamp()
        first_s, last_s = self._db.execute(query, 2 * [since_s, until_s, circuit]).fetchone()
        if first_s is None:
            return None
        step_s = INTERVAL_S * math.ceil((until_s - since_s) / _MAX_SERIES_STEPS / INTERVAL_S)
        starts_s = np.arange(first_s - 1, last_s, step_s)  # A second early, for the rounding of stored times.
        steps = [(circuit, start_s, min(start_s + step_s, last_s + 1)) for start_s in starts_s.tolist()]
        table = np.array([tuple(self._db.execute(_AGGREGATE_STEP, step).fetchone()) for step in steps], float)
        lowest_pu, highest_pu, lowest_hz, highest_hz, mean_hz, unbalance, mean_square, thd = np.split(
            table, [1, 2, 3, 4, 5, 6, 9], axis=1
        )
        is_present = np.isfinite(mean_square).any(axis=0)
        return TrendSeries(
            *(starts_s + step_s / 2, lowest_pu, highest_pu, lowest_hz, highest_hz, mean_hz, unbalance),
            np.sqrt(mean_square[:, is_present]),
            thd[:, is_present],
            "".join(compress(PHASES, is_present)),
        )


def _build_row(trend: Trend, time: datetime) -> dict[str, object]:
    by_phase: dict[str, Sequence[float | None]] = {
        "min": trend.rms_min_pu,
        "mean": trend.rms_mean_pu,
        "max": trend.rms_max_pu,
        "thd": trend.thd,
    }
    return {
        "at": time.timestamp(),
        "phases": len(trend.thd),
        "circuit": trend.circuit,
        "start_s": trend.start_s,
        "time": time.isoformat(),
        "covered_s": trend.covered_s,
        "unbalance": trend.unbalance,
        "min_hz": trend.frequency_min_hz,
        "mean_hz": trend.frequency_mean_hz,
        "max_hz": trend.frequency_max_hz,
    } | {
        f"{quantity}_{phase.lower()}": values[trend.phases.index(phase)] if phase in trend.phases else None
        for quantity, values in by_phase.items()
        for phase in PHASES
    }


def _parse_row(row: sqlite3.Row) -> Trend:
    phases = _get_phases(row).lower()
    return Trend(
        circuit=row["circuit"],
        start_s=row["start_s"],
        time=datetime.fromisoformat(row["time"]),
        covered_s=row["covered_s"],
        rms_min_pu=[row[f"min_{phase}"] for phase in phases],
        rms_mean_pu=[row[f"mean_{phase}"] for phase in phases],
        rms_max_pu=[row[f"max_{phase}"] for phase in phases],
        thd=[row[f"thd_{phase}"] for phase in phases],
        unbalance=row["unbalance"],
        frequency_min_hz=row["min_hz"],
        frequency_mean_hz=row["mean_hz"],
        frequency_max_hz=row["max_hz"],
        stated_phases="" if "abc".startswith(phases) else phases.upper(),
    )


def _get_phases(row: sqlite3.Row) -> str:
    return "".join(phase for phase in PHASES if row[f"min_{phase.lower()}"] is not None)
