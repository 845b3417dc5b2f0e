"""Queries for the pages, the API and the CLI: sites, rounds, verdicts, versions and shared events."""

import json
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pqd_coordinator.storage.origins import ModelOrigin, OriginKind
from pqd_coordinator.storage.schema import DATABASE, MIGRATIONS, NEWEST_FIRST, ROUND_COLUMNS, SUMMARY_COLUMNS
from pqd_shared.formatting import format_iso_time
from pqd_shared.storage.database import Store

Row = dict[str, Any]

RECENT_ROUNDS = 20  # The number of rounds that the pages show, and after which an accusation expires.
_VERSION = "epoch || '.' || counter AS version"
_IN_LIST = "IN (SELECT value FROM json_each(?))"
_EVENT_COLUMNS = ", ".join(("id", "site", *SUMMARY_COLUMNS, "received_at"))


@dataclass(frozen=True)
class EventFilter:
    since: datetime | None = None
    until: datetime | None = None
    site: str | None = None
    kind: str | None = None
    itic: str | None = None

    def to_sql(self) -> tuple[str, list[object]]:
        """Return a WHERE condition and its parameters. An event that is still open matches any `since`."""
        conditions = {
            "(at >= ? OR open AND NOT end_unknown)": self.since and self.since.timestamp(),
            "at < ?": self.until and self.until.timestamp(),
            "site = ?": self.site,
            "kind = ?": self.kind,
            "itic = ?": self.itic,
        }
        active = {condition: value for condition, value in conditions.items() if value is not None}
        return " AND ".join(active) or "1", list(active.values())


class HistoryQueries(Store):
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        super().__init__(directory / DATABASE, MIGRATIONS)

    def list_sites(self) -> list[Row]:
        """Return every site, with the latest verdict since its enrolment."""
        return self._fetch_rows("""
            SELECT name, revoked, online, seen_at, report, enrolled_after_round, round, standing, reason
            FROM sites LEFT JOIN verdicts ON site = name
            AND round = (SELECT max(round) FROM verdicts WHERE site = name AND round > enrolled_after_round)
            ORDER BY name
        """)

    def count_rows(self, table: Literal["rounds", "models"]) -> int:
        return int(self.query_value(f"SELECT count(*) FROM {table}"))

    def get_last_round(self) -> int:
        return int(self.query_value("SELECT coalesce(max(number), 0) FROM rounds"))

    def list_rounds(self, limit: int, offset: int = 0) -> list[Row]:
        """Newest first."""
        query = f"SELECT {ROUND_COLUMNS} FROM rounds ORDER BY number DESC LIMIT ? OFFSET ?"
        rows = self._fetch_rows(query, limit, offset)
        for row in rows:
            row["closed_at"] = format_iso_time(row["closed_at"])
            row["quality"] = json.loads(row["quality"] or "null")
        return rows

    def list_accuracies(self) -> list[Row]:
        """Return the validation accuracy of each round that has one, oldest first."""
        return self._fetch_rows("""
            SELECT number, version, json_extract(quality, '$.accuracy') AS accuracy FROM rounds
            WHERE quality NOT NULL ORDER BY number
        """)

    def list_round_verdicts(self, number: int) -> list[Row]:
        query = "SELECT site, standing, reason FROM verdicts WHERE round = ? ORDER BY site"
        return self._fetch_rows(query, number)

    def count_site_verdicts(self, site: str) -> int:
        return int(self.query_value("SELECT count(*) FROM verdicts WHERE site = ?", site))

    def list_site_verdicts(self, site: str, limit: int, offset: int = 0) -> list[Row]:
        """Newest first."""
        query = "SELECT round, standing, reason FROM verdicts WHERE site = ? ORDER BY round DESC"
        return self._fetch_rows(f"{query} LIMIT ? OFFSET ?", site, limit, offset)

    def get_verdict_matrix(self, sites: Sequence[str], rounds: Sequence[int]) -> dict[tuple[str, int], Row]:
        query = (
            f"SELECT round, site, standing, reason FROM verdicts WHERE round {_IN_LIST} AND site {_IN_LIST}"
        )
        rows = self._fetch_rows(query, json.dumps(rounds), json.dumps(sites))
        return {(row["site"], row["round"]): row for row in rows}

    def count_verdicts(self, site: str) -> dict[str, Row]:
        """Return, for each standing of `site`, the number of rounds and the first and last of them."""
        query = """
            SELECT standing, count(*) AS rounds, min(round) AS first, max(round) AS last
            FROM verdicts WHERE site = ? GROUP BY standing
        """
        return {row["standing"]: row for row in self._fetch_rows(query, site)}

    def get_rounds_using_site(self, site: str) -> set[int]:
        query = "SELECT round FROM verdicts WHERE site = ? AND standing = 'used'"
        return {number for (number,) in self.db.execute(query, (site,))}

    def list_accused_sites(self) -> list[Row]:
        """Return the sites accused in the last `RECENT_ROUNDS`, with the latest reason. Revoked are last."""
        query = """
            SELECT site, revoked, count(*) AS rounds, max(round) AS round, reason
            FROM verdicts NOT INDEXED JOIN sites ON name = site
            WHERE round > ? AND round > enrolled_after_round AND standing = 'accused'
            GROUP BY +site ORDER BY revoked, rounds DESC, site
        """
        rows = self._fetch_rows(query, self.get_last_round() - RECENT_ROUNDS)
        return [row | {"revoked": bool(row["revoked"])} for row in rows]

    def get_newest_model(self) -> Row | None:
        rows = self._fetch_rows(f"SELECT {_VERSION}, network, origin FROM models {NEWEST_FIRST} LIMIT 1")
        return rows[0] if rows else None

    def list_versions(self, limit: int, offset: int = 0) -> list[Row]:
        """Newest first. `doubted` names the sites, now accused or revoked, whose updates its round used."""
        revoked = {name for (name,) in self.db.execute("SELECT name FROM sites WHERE revoked")}
        suspects = revoked | {row["site"] for row in self.list_accused_sites()}
        rounds = {row["version"]: row for row in (*self.list_accuracies(), self.get("start")) if row}
        query = f"SELECT {_VERSION}, origin FROM models WHERE origin LIKE ? ORDER BY epoch, counter"
        for version, origin in self.db.execute(query, (f"{OriginKind.ROLLBACK}%",)):
            rounds[version] = rounds.get(ModelOrigin.parse(origin).restored_version, {})
        query = f"SELECT {_VERSION}, network, digest, origin, published_at FROM models {NEWEST_FIRST}"
        rows = self._fetch_rows(f"{query} LIMIT ? OFFSET ?", limit, offset)
        return [self._describe_version(row, rounds.get(row["version"], {}), suspects) for row in rows]

    def get_model_lineage(self) -> list[Row]:
        """Return the newest model and its ancestors, newest first, each with the `round` that made it."""
        round_numbers = dict(map(tuple, self.db.execute("SELECT version, number FROM rounds")))
        lineage, restored_version = [], None
        for row in self._fetch_rows(f"SELECT {_VERSION}, origin, digest FROM models {NEWEST_FIRST}"):
            if restored_version in (None, row["version"]):  # Skip the versions that a rollback discarded.
                lineage.append(row | {"round": round_numbers.get(row["version"])})
                if (origin := ModelOrigin.parse(row["origin"])).is_initial:
                    break
                restored_version = origin.restored_version
        return lineage

    def has_weights(self, model: Row) -> bool:
        return (self.directory / "models" / f"{model['digest']}.weights").exists()

    def _describe_version(self, row: Row, source_round: Row, suspects: Collection[str]) -> Row:
        query = "SELECT site FROM verdicts WHERE round = ? AND standing = 'used'"
        used = self.db.execute(query, (source_round.get("number"),)) if suspects else ()
        return {
            "version": row["version"],
            "network": row["network"],
            "origin": row["origin"],
            "published_at": format_iso_time(row["published_at"]),
            "accuracy": source_round.get("accuracy"),
            "doubted": [site for (site,) in used if site in suspects],
            "kept": self.has_weights(row),
        }

    def list_open_invites(self) -> list[Row]:
        query = "SELECT site, expires_at FROM invites WHERE used_by IS NULL AND expires_at > ? ORDER BY site"
        rows = self.db.execute(query, (time.time(),))
        return [{"site": site, "expires": format_iso_time(expires_at)} for site, expires_at in rows]

    def get_event_sites(self) -> list[str]:
        """Return the sorted names of the sites that have shared an event."""
        query = "SELECT name FROM sites WHERE EXISTS (SELECT 1 FROM events WHERE site = name) ORDER BY name"
        return [name for (name,) in self.db.execute(query)]

    def count_events(self, event_filter: EventFilter) -> int:
        condition, parameters = event_filter.to_sql()
        return int(self.query_value(f"SELECT count(*) FROM events WHERE {condition}", *parameters))

    def list_events(self, event_filter: EventFilter, limit: int, offset: int = 0) -> list[Row]:
        """Newest first."""
        condition, parameters = event_filter.to_sql()
        query = f"SELECT {_EVENT_COLUMNS} FROM events WHERE {condition} ORDER BY at DESC LIMIT ? OFFSET ?"
        rows = self._fetch_rows(query, *parameters, limit, offset)
        for row in rows:
            row.update(open=bool(row["open"]), end_unknown=bool(row["end_unknown"]))
            row["time"] = row["time"] or format_iso_time(row["at"], precision="milliseconds")
        return rows

    def _fetch_rows(self, query: str, *values: object) -> list[Row]:
        return list(map(dict, self.db.execute(query, values)))
