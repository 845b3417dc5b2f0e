"""Direct access to the coordinator's database. Its store cannot backdate a row, or omit a weight file."""

import json
from collections.abc import Iterable, Mapping

from pqd_coordinator.storage.store import CoordinatorStore

_REASONS = {
    "used": "",
    "left_out": "its update was the furthest from the others'",
    "accused": "its update makes the model call sags healthy, round after round",
}


def get_published_rounds(store: CoordinatorStore) -> set[int]:
    return {number for (number,) in store.db.execute("SELECT number FROM rounds WHERE version NOT NULL")}


def get_digests_by_version(store: CoordinatorStore) -> dict[str, str]:
    return dict(store.db.execute("SELECT epoch || '.' || counter, digest FROM models").fetchall())


def backdate_models(store: CoordinatorStore, offset_s: float) -> None:
    store.db.execute("UPDATE models SET published_at = published_at - ?", (offset_s,))


def insert_round(
    store: CoordinatorStore, number: int, closed_at: float, standings: Mapping[str, str], metrics: object
) -> None:
    """Insert a round with a verdict for each site, and model 1.`number` with the weights of model 1.0."""
    counts = [list(standings.values()).count(standing) for standing in _REASONS]
    store.db.execute(
        """INSERT INTO rounds (number, closed_at, seconds, defense, roster_size, used, left_out, accused,
        version, quality) VALUES (?, ?, 5, 'sentry', ?, ?, ?, ?, ?, ?)""",
        (number, closed_at, len(standings), *counts, f"1.{number}", json.dumps(metrics)),
    )
    store.db.execute(
        """INSERT INTO models (epoch, counter, network, fingerprint, digest, trained, origin, published_at)
        SELECT 1, ?, network, fingerprint, digest, 1, ?, ? FROM models WHERE counter = 0""",
        (number, f"round {number}", closed_at),
    )
    rows = [(number, site, standing, _REASONS[standing]) for site, standing in standings.items()]
    store.db.executemany("INSERT INTO verdicts (round, site, standing, reason) VALUES (?, ?, ?, ?)", rows)


def insert_sags(store: CoordinatorStore, rows: Iterable[tuple[str, int, float, float]]) -> None:
    """Insert a 0.1 s sag for each of `rows`: (site, event ID, Unix time, residual voltage in pu)."""
    store.db.executemany(
        """INSERT INTO events (site, event_id, at, kind, circuit, phases, duration_s, open, end_unknown,
        magnitude_pu, label, itic, received_at)
        VALUES (?1, ?2, ?3, 'sag', 0, 'AB', 0.1, 0, 0, ?4, 'Sag', iif(?4 < 0.7, 'outside', 'within'), ?3)""",
        rows,
    )
