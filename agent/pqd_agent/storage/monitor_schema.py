"""The tables of `monitor.db`."""

from pqd_shared.storage.database import Store

DATABASE = "monitor.db"

# `at`, `start` and `end` are Unix times. A time with no zone is taken as this machine's local time.
MIGRATIONS = [
    """
    CREATE TABLE events (
        id INTEGER PRIMARY KEY, at REAL NOT NULL, kind TEXT NOT NULL, circuit INTEGER NOT NULL,
        phases TEXT NOT NULL, start_s REAL NOT NULL, duration_s REAL NOT NULL, time TEXT,
        open INTEGER NOT NULL, end_unknown INTEGER NOT NULL, magnitude_pu REAL, label TEXT, category TEXT,
        itic TEXT, semi_f47 TEXT, peak_pu REAL, overshoot_s REAL, itic_cell INTEGER
    );
    CREATE INDEX events_by_time ON events (at);
    CREATE INDEX events_by_end ON events (at + duration_s);
    CREATE INDEX events_by_kind ON events (kind, at);
    -- It holds what filters ask about, so the ITIC chart needs neither the table nor a sort.
    CREATE INDEX events_by_cell ON events (itic_cell, at, duration_s, kind, phases, circuit, label, itic);
    CREATE TABLE captures (id INTEGER PRIMARY KEY, event_id INTEGER NOT NULL, content BLOB NOT NULL);
    CREATE INDEX captures_by_event ON captures (event_id);
    CREATE TABLE trends (
        at REAL NOT NULL, phases INTEGER NOT NULL, circuit INTEGER NOT NULL, start_s REAL NOT NULL,
        time TEXT NOT NULL, covered_s REAL NOT NULL,
        min_a REAL, min_b REAL, min_c REAL, mean_a REAL, mean_b REAL, mean_c REAL,
        max_a REAL, max_b REAL, max_c REAL, thd_a REAL, thd_b REAL, thd_c REAL,
        unbalance REAL, min_hz REAL, mean_hz REAL, max_hz REAL
    );
    CREATE INDEX trends_by_time ON trends (circuit, at);
    CREATE TABLE coverage (start REAL PRIMARY KEY, end REAL NOT NULL, triggered INTEGER NOT NULL);
    CREATE TABLE healthy (slot INTEGER PRIMARY KEY, samples BLOB NOT NULL);
    CREATE TABLE seen (content_hash TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE totals (capture_bytes INTEGER NOT NULL);
    INSERT INTO totals VALUES (0)
    """,
    Store.STATE_TABLE
    + """
    ALTER TABLE events ADD COLUMN circuit_name TEXT;
    ALTER TABLE events ADD COLUMN source TEXT;
    ALTER TABLE events ADD COLUMN warnings TEXT;  -- JSON list, or NULL for none
    ALTER TABLE events ADD COLUMN in_storm INTEGER NOT NULL DEFAULT 0;  -- lowers its captures' priority
    CREATE INDEX open_events ON events (id) WHERE open AND NOT end_unknown;
    -- `key` and `name` are NULL for a circuit of format 1, until a source continues it.
    CREATE TABLE circuits (number INTEGER PRIMARY KEY, key TEXT UNIQUE, name TEXT);
    INSERT INTO circuits (number) SELECT circuit FROM events UNION SELECT circuit FROM trends
    """,
]
