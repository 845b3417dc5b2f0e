"""`site.db`: models, federation state and labels. It imports no NumPy, so that `status` starts fast."""

import time
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

from pqd_shared.limits import SITE_MODELS
from pqd_shared.storage.database import Store
from pqd_shared.storage.weight_files import WeightFiles

DATABASE = "site.db"

_MIGRATIONS = (
    Store.STATE_TABLE
    + """
    CREATE TABLE models (
        id INTEGER PRIMARY KEY,
        version TEXT NOT NULL UNIQUE,
        network TEXT NOT NULL,
        fingerprint TEXT NOT NULL,
        digest TEXT NOT NULL,
        release BLOB NOT NULL,  -- msgpack, as the coordinator signed it
        arrived_at REAL NOT NULL
    );
    CREATE TABLE sealed_update (
        only INTEGER PRIMARY KEY CHECK (only = 1),
        round INTEGER NOT NULL,
        base_epoch INTEGER NOT NULL,
        base_counter INTEGER NOT NULL,
        samples INTEGER NOT NULL,
        content BLOB NOT NULL
    );
    CREATE TABLE labels (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        event_id INTEGER,
        label TEXT NOT NULL,
        cycles TEXT NOT NULL DEFAULT '[]',  -- JSON: which of the event's cycles
        windows BLOB NOT NULL,  -- float32 [n, 100]: a copy, since captures are evicted and labels never are
        note TEXT NOT NULL DEFAULT '',
        labelled_at REAL NOT NULL
    );
    CREATE INDEX labels_by_event ON labels (event_id)
    """,
    """
    -- 0 for a label on a few of the event's cycles, which does not rename the event.
    ALTER TABLE labels ADD COLUMN whole_event INTEGER NOT NULL DEFAULT 1;
    UPDATE labels SET whole_event = 0
    WHERE json_array_length(cycles) > 0 AND 2 * json_array_length(cycles) <= (
        SELECT max(json_array_length(cycles)) FROM labels AS other WHERE other.event_id = labels.event_id
    );
    -- 1 if its cycles were chosen unmeasured: only those that measure as its class are trained on.
    ALTER TABLE labels ADD COLUMN needs_selection INTEGER NOT NULL DEFAULT 0;
    UPDATE labels SET needs_selection = 1
    """,
)


@dataclass(frozen=True)
class StoredModel:
    version: str  # "shipped" for the pretrained weights
    network: str
    fingerprint: str
    digest: str | None = None  # None for the pretrained weights
    fine_tuned: bool = False  # True for the site's personalized model, derived from `version`.

    def to_json(self) -> dict[str, Any]:
        return {
            "version": self.version,
            "network": self.network,
            "fingerprint": self.fingerprint,
            "digest": self.digest,
            "fine_tuned": self.fine_tuned,
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(*itemgetter("version", "network", "fingerprint", "digest", "fine_tuned")(fields))

    def __str__(self) -> str:
        return self.version + (", fine-tuned here" if self.fine_tuned else "")


class SiteStore(Store):
    """Call the methods that write inside `transaction()`."""

    def __init__(self, directory: Path, *, read_only: bool = False) -> None:
        self.directory = directory
        self.files = WeightFiles(directory)
        super().__init__(directory / DATABASE, _MIGRATIONS, read_only=read_only)

    def list_models(self) -> list[StoredModel]:
        """Return the stored global models, newest first."""
        rows = self.db.execute("SELECT version, network, fingerprint, digest FROM models ORDER BY id DESC")
        return [StoredModel(*row) for row in rows]

    def get_newest_release(self) -> bytes | None:
        row = self.db.execute("SELECT release FROM models ORDER BY id DESC LIMIT 1").fetchone()
        return row[0] if row else None

    def add_model(self, version: str, network: str, fingerprint: str, release: bytes, content: bytes) -> None:
        row = (version, network, fingerprint, self.files.write(content), release, time.time())
        self.db.execute(
            "REPLACE INTO models (version, network, fingerprint, digest, release, arrived_at) "
            "VALUES (?, ?, ?, ?, ?, ?)",
            row,
        )
        self.db.execute("DELETE FROM models WHERE id <= (SELECT max(id) FROM models) - ?", (SITE_MODELS,))

    def get_model_by_role(self, role: str) -> StoredModel | None:
        """`role` is `in_use`, `pinned`, or `accepted`: the newest model that passed local validation."""
        fields = self.get(role)
        return StoredModel.from_json(fields) if fields else None

    def set_model_roles(self, **roles: StoredModel | None) -> None:
        self.put(**{role: model and model.to_json() for role, model in roles.items()})

    def prune_files(self) -> None:
        models = [*self.list_models(), *map(self.get_model_by_role, ("in_use", "accepted", "pinned"))]
        self.files.prune_except({model.digest for model in models if model and model.digest})

    def clear_federation_state(self) -> None:
        """Delete the state that is specific to one federation. The `in_use` model is retained."""
        self.db.execute("DELETE FROM models")
        self.db.execute("DELETE FROM sealed_update")
        self.put(invite=None, shared_events=None)

    def get_labelled_event_ids(self) -> list[int]:
        rows = self.db.execute("SELECT DISTINCT event_id FROM labels WHERE event_id NOT NULL")
        return [row["event_id"] for row in rows]

    def get_labels_revision(self) -> str:
        """Return a value that changes whenever a label is added or removed."""
        return "{}-{}".format(*self.db.execute("SELECT count(*), total(id) FROM labels").fetchone())
