"""Upgrades of a database's schema. `PRAGMA user_version` counts the migrations that were applied."""

import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from pqd_shared.errors import PqdError
from pqd_shared.storage.paths import try_lock_directory

# An SQL script, or a function that may also rewrite rows. It runs in a transaction and must not commit.
type Migration = str | Callable[[sqlite3.Connection], None]

_STARTUP_TIMEOUT_S = 3.0  # A service of this release begins its migrations this soon after taking its lock.


def migrate_database(connection: sqlite3.Connection, path: Path, migrations: Sequence[Migration]) -> None:
    """Apply the pending `migrations` in one transaction. `migrations[n]` upgrades version `n` to `n + 1`.

    An existing database is upgraded only under the service's lock, since an older service cannot use the
    new schema.
    """
    deadline = time.monotonic() + _STARTUP_TIMEOUT_S
    while (version := _read_version(connection)) < len(migrations):
        if version == 0:
            _apply_migrations(connection, migrations, version)
            continue
        with try_lock_directory(path.parent) as is_locked:
            if is_locked:
                _enable_auto_vacuum(connection)
                _apply_migrations(connection, migrations, version)
                continue
        connection.executescript("BEGIN IMMEDIATE; COMMIT")  # Waits for a migration that is in progress.
        if time.monotonic() > deadline and _read_version(connection) == version:
            raise PqdError(
                f"{path} has format {version}, expected {len(migrations)}, and a service of an older "
                "release is running on it. Restart that service, which upgrades it."
            )
        time.sleep(0.05)
    if version > len(migrations):
        raise PqdError(
            f"{path} was written by a newer release (format {version}). Upgrade this installation."
        )


def _apply_migrations(connection: sqlite3.Connection, migrations: Sequence[Migration], version: int) -> None:
    """Do nothing if another connection has upgraded the database from `version` meanwhile."""
    previous_mode, connection.autocommit = connection.autocommit, True  # Or `executescript` would commit.
    try:
        connection.execute("BEGIN IMMEDIATE")
        if _read_version(connection) == version:
            for migration in migrations[version:]:
                if isinstance(migration, str):
                    connection.executescript(migration)
                else:
                    migration(connection)
            connection.execute(f"PRAGMA user_version={len(migrations)}")
        connection.execute("COMMIT")
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")
        connection.autocommit = previous_mode


def _enable_auto_vacuum(connection: sqlite3.Connection) -> None:
    """Rebuild a file that cannot shrink. Without the space for that, its free pages are still reused."""
    if not connection.execute("PRAGMA auto_vacuum").fetchone()[0]:
        with suppress(sqlite3.OperationalError):
            connection.executescript("PRAGMA auto_vacuum=INCREMENTAL; VACUUM")
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()


def _read_version(connection: sqlite3.Connection) -> int:
    return int(connection.execute("PRAGMA user_version").fetchone()[0])
