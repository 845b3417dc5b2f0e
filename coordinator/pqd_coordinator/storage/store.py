"""The service's reads and writes. A model's file is synced before the row that refers to it is committed."""

import json
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from math import isfinite
from pathlib import Path

from pqd_coordinator.aggregation.aggregator import AggregatorState, RoundResult
from pqd_coordinator.aggregation.validation import ValidationMetrics
from pqd_coordinator.models import SignedModel
from pqd_coordinator.rounds.effects import AggregateRound
from pqd_coordinator.rounds.registry import Member, OpenInvite, Registry
from pqd_coordinator.rounds.schedule import Schedule
from pqd_coordinator.rounds.sessions import SiteStatus
from pqd_coordinator.storage.origins import ModelOrigin, OriginKind
from pqd_coordinator.storage.schema import DATABASE, MIGRATIONS, NEWEST_FIRST, ROUND_COLUMNS, SUMMARY_COLUMNS
from pqd_shared.arrays import Vector
from pqd_shared.errors import InputError
from pqd_shared.limits import COORDINATOR_MODEL_BYTES, EVENTS_PER_SITE, VERDICT_ROUNDS
from pqd_shared.model.registry import Network, load_network
from pqd_shared.protocol.keys import Identity
from pqd_shared.protocol.messages import Release
from pqd_shared.protocol.summaries import EventSummary
from pqd_shared.protocol.transfer import to_bytes
from pqd_shared.protocol.versions import Version
from pqd_shared.storage.database import Store
from pqd_shared.storage.weight_files import WeightFiles

_PRUNE_EVERY_ROUNDS = 50
_MEMORY_ROWS = "FROM state WHERE name LIKE 'memory of %'"
# Only an open event is updated, so a late or repeated summary cannot reopen a closed one.
_SAVE_EVENT = f"""
    INSERT INTO events (site, received_at, {", ".join(SUMMARY_COLUMNS)})
    VALUES (:site, :received_at, :{", :".join(SUMMARY_COLUMNS)})
    ON CONFLICT (site, at, event_id) DO UPDATE SET {", ".join(f"{n} = excluded.{n}" for n in SUMMARY_COLUMNS)}
    WHERE open AND NOT end_unknown
"""
_WITHDRAW_EVENT = "DELETE FROM events WHERE site = :site AND at = :at AND event_id = :event_id"
_SAVE_MODEL = """
    INSERT INTO models (epoch, counter, network, fingerprint, digest, trained, origin, published_at)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?)
"""
_SAVE_ROUND = f"INSERT INTO rounds ({ROUND_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_DROP_OLD_EVENTS = """
    DELETE FROM events WHERE site = ?1
    AND id <= (SELECT id FROM events WHERE site = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2)
"""


class CoordinatorStore(Store):
    """Call the methods that write inside `transaction()`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.identity = Identity.load_or_create(directory, directory / DATABASE)
        self.files = WeightFiles(directory)
        super().__init__(directory / DATABASE, MIGRATIONS)

    # Models

    def get_newest_version(self) -> Version | None:
        row = self.db.execute(f"SELECT epoch, counter FROM models {NEWEST_FIRST} LIMIT 1").fetchone()
        return Version(*row) if row else None

    def load_model(self, version: Version | None = None) -> SignedModel:
        version = version or self.get_newest_version() or Version(1, 0)
        query = "SELECT network, fingerprint, digest, trained FROM models WHERE epoch = ? AND counter = ?"
        row = self.db.execute(query, version).fetchone()
        if row is None:
            raise InputError(f"{self.directory} has no model {version}. See `pqd-coordinator versions`.")
        release = Release(
            version=version,
            network=row["network"],
            fingerprint=row["fingerprint"],
            digest=bytes.fromhex(row["digest"]),
            trained=bool(row["trained"]),
        )
        return SignedModel(release.with_signature(self.identity), self.files.read(row["digest"]))

    def publish_model(
        self,
        network: Network,
        weights: Vector,
        origin: ModelOrigin,
        trained: bool = True,
        epoch: int | None = None,
    ) -> Version:
        """Store `weights` as the next version, or as the first version of `epoch` if that is given."""
        newest = self.get_newest_version()
        version = Version(epoch or 1, 0) if epoch or not newest else Version(newest.epoch, newest.counter + 1)
        digest = self.files.write(to_bytes(weights))
        row = (*version, network.name, network.fingerprint, digest, trained, str(origin), time.time())
        self.db.execute(_SAVE_MODEL, row)
        return version

    def begin_epoch(self, after_epoch: int, origin: ModelOrigin) -> Version:
        """Republish the newest model in an epoch above `after_epoch`, so that no lost version is reused."""
        model = self.load_model()
        # Unix time separates independent restores of the same backup.
        epoch = max(after_epoch + 1, model.version.epoch + 1, int(time.time()))
        # Used invites are kept: they enrol no new key, and their sites sign repeated joins with them.
        self.db.execute("DELETE FROM invites WHERE used_by IS NULL")
        network = replace(load_network(model.release.network), fingerprint=model.release.fingerprint)
        return self.publish_model(network, model.weights, origin, model.release.trained, epoch)

    # Rounds

    def load_schedule(self) -> Schedule:
        stored = self.get("schedule")
        return Schedule.from_json(stored) if stored else Schedule()

    def load_aggregator_state(self, defense: str) -> AggregatorState:
        memory, best = self.get(f"memory of {defense}", {}), self.get("best")
        return AggregatorState(memory, best and ValidationMetrics.from_json(best))

    def add_round(
        self, request: AggregateRound, result: RoundResult, network: Network, defense: str, duration_s: float
    ) -> None:
        version = None
        if result.weights is not None:
            origin = ModelOrigin(OriginKind.ROUND, str(result.round))
            version = str(self.publish_model(network, result.weights, origin))
        counts = Counter(verdict.standing for verdict in result.verdicts.values())
        metrics = result.metrics and json.dumps(result.metrics.to_json())
        row = result.round, time.time(), duration_s, defense, len(request.round.participants)
        verdict_counts = counts["used"], counts["left_out"], counts["accused"]
        self.db.execute(_SAVE_ROUND, (*row, *verdict_counts, version, result.refusal, metrics))
        self.db.executemany(
            "INSERT INTO verdicts (round, site, standing, reason) VALUES (?, ?, ?, ?)",
            [(result.round, site, v.standing, v.reason) for site, v in result.verdicts.items()],
        )
        best = result.aggregator_state.best
        self.put(schedule=request.schedule.to_json(), best=best and best.to_json())
        self.put(**{f"memory of {defense}": result.aggregator_state.memory})

    def prune_history(self, newest_round: int, model_bytes: int) -> None:
        """Every `_PRUNE_EVERY_ROUNDS`, delete the model files and verdicts that exceed their limits."""
        if newest_round % _PRUNE_EVERY_ROUNDS:
            return
        query = f"SELECT digest FROM models {NEWEST_FIRST} LIMIT ?"
        model_count = max(COORDINATOR_MODEL_BYTES // model_bytes - _PRUNE_EVERY_ROUNDS, 2)
        self.files.prune_except({digest for (digest,) in self.db.execute(query, (model_count,))})
        self.db.execute("DELETE FROM verdicts WHERE round <= ?", (newest_round - VERDICT_ROUNDS,))

    # Sites

    def load_registry(self, local_key: bytes | None, now_s: float) -> Registry:
        """Load members and invites, with expiry times converted to the clock of `now_s`."""
        sites = self.db.execute("SELECT name, signing_key, revoked FROM sites")
        members = {name: Member(key, bool(revoked)) for name, key, revoked in sites}
        offset_s = now_s - time.time()
        invited = self.db.execute("SELECT site, signing_key, expires_at, used_by FROM invites")
        invites = {site: OpenInvite(key, expires + offset_s, used) for site, key, expires, used in invited}
        return Registry(members, invites, local_key)

    def add_invite(self, site: str, signing_key: bytes, expires_at: float) -> None:
        query = "INSERT OR REPLACE INTO invites (site, signing_key, expires_at) VALUES (?, ?, ?)"
        self.db.execute(query, (site, signing_key, expires_at))

    def delete_unused_invite(self, site: str) -> bytes | None:
        """Return the deleted invite's public key, or None if `site` has no unused invite."""
        query = "DELETE FROM invites WHERE site = ? AND used_by IS NULL RETURNING signing_key"
        rows = self.db.execute(query, (site,)).fetchall()
        return rows[0]["signing_key"] if rows else None

    def is_enrolled(self, site: str, signing_key: bytes) -> bool:
        query = "SELECT 1 FROM sites WHERE name = ? AND signing_key = ? AND NOT revoked"
        return self.db.execute(query, (site, signing_key)).fetchone() is not None

    def enrol_site(self, site: str, signing_key: bytes) -> None:
        """Enrol `signing_key` and consume the invite for `site`. An enrolled key keeps its history."""
        if not self.is_enrolled(site, signing_key):
            query = "INSERT OR REPLACE INTO sites (name, signing_key, enrolled_at) VALUES (?, ?, ?)"
            self.db.execute(query, (site, signing_key, time.time()))
            self.clear_site_evidence(site)
        self.db.execute("UPDATE invites SET used_by = ? WHERE site = ?", (signing_key, site))

    def revoke_site(self, site: str) -> bool:
        """Revoke the key of `site` and delete its invite. Return whether it had either."""
        members = self.db.execute("UPDATE sites SET revoked = 1, online = 0 WHERE name = ?", (site,))
        invites = self.db.execute("DELETE FROM invites WHERE site = ?", (site,))
        return bool(members.rowcount or invites.rowcount)

    def clear_site_evidence(self, site: str) -> None:
        """Delete every defense's state for `site`, and attribute its verdicts to an earlier enrolment."""
        query = "UPDATE sites SET enrolled_after_round = ? WHERE name = ?"
        self.db.execute(query, (self.load_schedule().completed_rounds, site))
        for name, text in self.db.execute(f"SELECT name, value {_MEMORY_ROWS}").fetchall():
            memory = json.loads(text)
            for by_site in memory.values():
                if isinstance(by_site, dict):
                    by_site.pop(site, None)
            self.put(**{name: memory})

    def clear_defense_state(self) -> None:
        self.db.execute(f"DELETE {_MEMORY_ROWS}")

    def load_site_statuses(self) -> dict[str, SiteStatus]:
        rows = self.db.execute("SELECT name, report FROM sites WHERE report NOT NULL AND NOT revoked")
        return {name: SiteStatus.from_json(json.loads(text)) for name, text in rows}

    def save_sites(self, sites: Mapping[str, tuple[SiteStatus, bool, float]], now_s: float) -> None:
        """Store each site's (status, is_online, last_seen_s).

        `last_seen_s` is on the clock of `now_s`, and -inf if no message has arrived since the service
        started.
        """
        offset_s = time.time() - now_s
        self.db.executemany(
            "UPDATE sites SET report = ?, online = ?, seen_at = coalesce(?, seen_at) "
            "WHERE name = ? AND NOT revoked",
            [
                (json.dumps(status.to_json()), online, seen_s + offset_s if isfinite(seen_s) else None, name)
                for name, (status, online, seen_s) in sites.items()
            ],
        )

    def add_events(self, site: str, summaries: Iterable[EventSummary]) -> None:
        source = {"site": site, "received_at": time.time()}
        for summary in summaries:
            self.db.execute(_WITHDRAW_EVENT if summary.withdrawn else _SAVE_EVENT, summary.to_json() | source)
        self.db.execute(_DROP_OLD_EVENTS, (site, EVENTS_PER_SITE))
