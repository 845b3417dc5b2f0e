"""The schema of coordinator.db. It imports no NumPy, so that `status` starts quickly."""

from pqd_shared.storage.database import Store

DATABASE = "coordinator.db"
NEWEST_FIRST = "ORDER BY epoch DESC, counter DESC"  # For `models`.
ROUND_COLUMNS = (
    "number, closed_at, seconds, defense, roster_size, used, left_out, accused, version, refusal, quality"
)
SUMMARY_COLUMNS = (  # The columns of `events` that come from an `EventSummary`.
    *("event_id", "at", "time", "kind", "circuit", "circuit_name", "phases", "duration_s", "open"),
    *("end_unknown", "magnitude_pu", "label", "itic"),
)

MIGRATIONS = (
    Store.STATE_TABLE
    + """
    CREATE TABLE sites (
        name TEXT PRIMARY KEY,
        signing_key BLOB NOT NULL,
        revoked INTEGER NOT NULL DEFAULT 0,
        enrolled_at REAL NOT NULL,
        report TEXT,  -- JSON: its latest hello
        seen_at REAL,
        online INTEGER NOT NULL DEFAULT 0
    );
    CREATE TABLE invites (
        site TEXT PRIMARY KEY,
        signing_key BLOB NOT NULL,
        expires_at REAL NOT NULL,
        used_by BLOB
    );
    CREATE TABLE models (
        epoch INTEGER NOT NULL,
        counter INTEGER NOT NULL,
        network TEXT NOT NULL,
        fingerprint TEXT NOT NULL,
        digest TEXT NOT NULL,
        trained INTEGER NOT NULL,
        origin TEXT NOT NULL,  -- in words, such as 'round 7'
        published_at REAL NOT NULL,
        PRIMARY KEY (epoch, counter)
    );
    CREATE TABLE rounds (
        number INTEGER PRIMARY KEY,
        closed_at REAL NOT NULL,
        seconds REAL NOT NULL,
        defense TEXT NOT NULL,
        roster_size INTEGER NOT NULL,
        used INTEGER NOT NULL,
        left_out INTEGER NOT NULL,
        accused INTEGER NOT NULL,
        version TEXT,  -- what it published
        refusal TEXT,  -- why it published nothing
        quality TEXT  -- JSON: accuracy and recall on generated windows
    );
    CREATE TABLE verdicts (
        round INTEGER NOT NULL REFERENCES rounds,
        site TEXT NOT NULL,
        standing TEXT NOT NULL,
        reason TEXT NOT NULL,
        PRIMARY KEY (round, site)
    ) WITHOUT ROWID;
    CREATE INDEX verdicts_by_site ON verdicts (site, round);
    CREATE INDEX accusations ON verdicts (site, round) WHERE standing = 'accused';
    CREATE TABLE events (  -- Summaries from the sites that share them. Every value is the site's own claim.
        id INTEGER PRIMARY KEY,  -- in order of arrival
        site TEXT NOT NULL,
        event_id INTEGER NOT NULL,  -- its id at the site
        at REAL NOT NULL,  -- its start as Unix time, by the site's clock
        kind TEXT NOT NULL,
        circuit INTEGER NOT NULL,
        phases TEXT NOT NULL,  -- such as 'AC'
        duration_s REAL NOT NULL,
        open INTEGER NOT NULL,
        end_unknown INTEGER NOT NULL,
        magnitude_pu REAL,
        label TEXT,
        itic TEXT,
        received_at REAL NOT NULL,
        UNIQUE (site, at, event_id)
    );
    CREATE INDEX events_by_time ON events (at);
    CREATE INDEX events_by_site ON events (site, id)
    """,
    """
    ALTER TABLE events ADD COLUMN time TEXT;  -- ISO 8601, with no offset where the zone is unknown
    ALTER TABLE events ADD COLUMN circuit_name TEXT;
    CREATE INDEX open_events ON events (at) WHERE open AND NOT end_unknown;
    -- Verdicts up to this round are on an earlier enrolment of the name.
    ALTER TABLE sites ADD COLUMN enrolled_after_round INTEGER NOT NULL DEFAULT 0;
    UPDATE sites SET enrolled_after_round =
        (SELECT coalesce(max(number), 0) FROM rounds WHERE closed_at < enrolled_at)
    """,
)
