"""The repository of the operator's labels."""

import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pqd_agent.storage.site_store import SiteStore

_COLUMNS = "id, event_id, label, cycles, windows, note, labelled_at, whole_event, needs_selection"


@dataclass(frozen=True)
class StoredLabel:
    id: int
    event_id: int
    label: str
    cycles: list[str]
    window_bytes: bytes  # Little-endian float32 [n, 100], of the cycles that no later label names.
    note: str
    labelled_at: float
    whole_event: bool  # False for a label on a minority of the cycles, which does not rename the event.
    needs_selection: bool  # Its cycles were chosen unmeasured, so they may be healthy or de-energized.


class LabelRepository[T: StoredLabel]:
    """Reads rows as `label_type`, newest first. Call the methods that write inside a transaction."""

    def __init__(self, store: SiteStore, label_type: type[T]) -> None:
        self._db, self._label_type = store.db, label_type

    def find_label(self, label_id: int) -> T | None:
        return next(iter(self._select_labels("id = ?", [label_id])), None) if 0 <= label_id < 2**63 else None

    def list_event_labels(self, event_id: int) -> list[T]:
        return self._select_labels("event_id = ?", [event_id])

    def list_labels(self, limit: int, offset: int) -> list[T]:
        return self._select_labels("true", [], limit, offset)

    def insert_label(
        self, event_id: int, label: str, cycles: list[str], note: str, whole_event: bool
    ) -> None:
        """Insert a label with no windows. `set_windows` adds them."""
        self._db.execute(
            "INSERT INTO labels (event_id, label, cycles, windows, note, labelled_at, whole_event) "
            "VALUES (?, ?, ?, x'', ?, ?, ?)",
            (event_id, label, json.dumps(cycles), note, time.time(), whole_event),
        )

    def delete_label(self, label_id: int) -> None:
        self._db.execute("DELETE FROM labels WHERE id = ?", (label_id,))

    def set_note(self, label_id: int, note: str) -> None:
        self._db.execute("UPDATE labels SET note = ? WHERE id = ?", (note, label_id))

    def set_windows(self, label_id: int, window_bytes: bytes) -> None:
        self._db.execute("UPDATE labels SET windows = ? WHERE id = ?", (window_bytes, label_id))

    def _select_labels(
        self, condition: str, values: Sequence[int], limit: int = -1, offset: int = 0
    ) -> list[T]:
        query = f"SELECT {_COLUMNS} FROM labels WHERE {condition} ORDER BY id DESC LIMIT ? OFFSET ?"
        return [
            self._label_type(
                id=row["id"],
                event_id=row["event_id"],
                label=row["label"],
                cycles=json.loads(row["cycles"]),
                window_bytes=row["windows"],
                note=row["note"],
                labelled_at=row["labelled_at"],
                whole_event=bool(row["whole_event"]),
                needs_selection=bool(row["needs_selection"]),
            )
            for row in self._db.execute(query, [*values, limit, offset])
        ]


def count_labels(store: SiteStore) -> int:
    return int(store.query_value("SELECT count(*) FROM labels"))


def iter_annotations(store: SiteStore) -> Iterator[tuple[int, str, str, bool]]:
    """Yield (event_id, label, note, whole_event) of each label, oldest first, without reading windows."""
    return store.db.execute("SELECT event_id, label, note, whole_event FROM labels ORDER BY id")
