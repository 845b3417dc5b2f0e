"""Direct access to a site's `site.db` and `monitor.db`."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

from pqd_agent.storage.site_store import SiteStore
from pqd_shared.arrays import Windows


def insert_label(store: SiteStore, label: str, windows: Windows, note: str) -> None:
    """Insert a label that belongs to no event."""
    query = "INSERT INTO labels (label, windows, note, labelled_at) VALUES (?, ?, ?, ?)"
    store.db.execute(query, (label, windows.astype("<f4").tobytes(), note, time.time()))


def get_label_notes(store: SiteStore) -> set[str]:
    return {note for (note,) in store.db.execute("SELECT note FROM labels")}


def get_captures_size_mb(site_directory: Path) -> float:
    with closing(sqlite3.connect(site_directory / "monitor.db")) as connection:
        return float(connection.execute("SELECT total(length(content)) FROM captures").fetchone()[0]) / 1e6
