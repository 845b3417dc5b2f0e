"""SQLite connections with durable commits, concurrent readers, and writes on a nearly full disk."""

import json
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from pqd_shared.errors import PqdError
from pqd_shared.files import get_file_size
from pqd_shared.storage.migrations import Migration, migrate_database
from pqd_shared.storage.paths import has_lock
from pqd_shared.storage.reserve import (
    MIN_FREE_BYTES,
    RESERVE_BYTES,
    allocate_file,
    get_free_bytes,
    refill_reserve,
    release_reserve,
)

_BUSY_TIMEOUT_S = 30
_INDEX_BYTES = 32_768  # Of a write-ahead log.
_MIN_LOG_BYTES = 256_000  # For the existing pages that one transaction rewrites.
_NO_SPACE_HINT = "Free some space, or check the disk if it has some."
_ACCESS_HINT = "Check its owner, and that its disk has space and can be written."
_UNAVAILABLE_HINTS = {
    "SQLITE_FULL": _NO_SPACE_HINT,
    "SQLITE_IOERR": _NO_SPACE_HINT,  # A full disk gives this when it refuses the write-ahead log's index.
    "SQLITE_READONLY": _ACCESS_HINT,  # Linux remounts a disk read-only after an I/O error.
    "SQLITE_BUSY": "Another command is using it, so try again.",
}
_CORRUPT_HINT = "It is damaged, so restore a backup."
_PERMANENT_HINTS = {
    "SQLITE_CORRUPT": _CORRUPT_HINT,
    "SQLITE_NOTADB": _CORRUPT_HINT,
    "SQLITE_CANTOPEN": _ACCESS_HINT,
    "SQLITE_PERM": _ACCESS_HINT,
}
# The write-ahead log is checkpointed at 1 MB, and truncated to 2 MB after a larger transaction.
_PRAGMAS = """
    PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON;
    PRAGMA wal_autocheckpoint=250; PRAGMA journal_size_limit=2000000
"""


class StorageUnavailableError(PqdError):
    """The disk is full or failing, or the database is busy. The same write may succeed later."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code  # SQLite's primary result code, such as SQLITE_FULL.


def open_database(
    path: Path, migrations: Sequence[Migration], *, read_only: bool = False
) -> sqlite3.Connection:
    """Open `path` at the version that `migrations` lead to, creating or upgrading it if needed.

    Use the connection from one thread, and write inside `with connection:`. With `read_only`, writes fail.
    """
    with translate_errors(path), ExitStack() as on_error:
        connection = connect_database(path)
        on_error.callback(connection.close)
        connection.row_factory = sqlite3.Row
        connection.executescript(_PRAGMAS)
        migrate_database(connection, path, migrations)
        connection.execute(f"PRAGMA query_only={read_only}")
        on_error.pop_all()
    refill_reserve(path.parent)
    return connection


def connect_database(path: Path) -> sqlite3.Connection:
    """Connect to `path` at whatever version it has, also on a full disk."""
    if get_file_size(Path(f"{path}-shm")) < _INDEX_BYTES:  # Otherwise it is allocated already.
        release_reserve(path.parent, 4 * _INDEX_BYTES)
    try:
        return _connect_with_vfs(path, "unix")
    except sqlite3.OperationalError as error:
        if not error.sqlite_errorname.startswith("SQLITE_IOERR_SHM") or has_lock(path.parent):
            raise
    # This keeps the log's index in memory. It locks other processes out, so a service must not use it.
    return _connect_with_vfs(path, "unix-excl")


def _connect_with_vfs(path: Path, vfs: str) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?vfs={vfs}"
    connection = sqlite3.connect(
        uri, timeout=_BUSY_TIMEOUT_S, isolation_level="IMMEDIATE", check_same_thread=False, uri=True
    )
    try:
        if not path.stat().st_size:
            connection.execute("PRAGMA auto_vacuum=INCREMENTAL")  # It must precede the first page.
        _enable_write_ahead_log(connection)
    except BaseException:
        connection.close()
        raise
    return connection


@contextmanager
def translate_errors(path: Path) -> Iterator[None]:
    """Raise a failure of the disk or of the file at `path` as a `PqdError`. An error in a query is kept."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        code = "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
        if hint := _UNAVAILABLE_HINTS.get(code):
            raise StorageUnavailableError(f"{path} cannot be used: {error}. {hint}", code) from error
        if hint := _PERMANENT_HINTS.get(code):
            raise PqdError(f"{path} cannot be used: {error}. {hint}") from error
        raise


def _enable_write_ahead_log(connection: sqlite3.Connection) -> None:
    """Retry on SQLITE_BUSY: the busy timeout does not cover two processes that create one database."""
    deadline = time.monotonic() + _BUSY_TIMEOUT_S
    while True:
        try:
            connection.execute("PRAGMA journal_mode=WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


class Store:
    """A database with a `state` table of named JSON values. Use it from one thread."""

    STATE_TABLE = "CREATE TABLE state (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;"
    RESERVE_FLOOR_BYTES = RESERVE_BYTES // 2  # The part of the reserve that only events may use.

    def __init__(self, path: Path, migrations: Sequence[Migration], *, read_only: bool = False) -> None:
        self.path, self.db = path, open_database(path, migrations, read_only=read_only)
        self._data_version = self.query_value("PRAGMA data_version")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.close()
        if isinstance(error, sqlite3.DatabaseError):
            with translate_errors(self.path.parent):  # It may come from another database in that directory.
                raise error

    def close(self) -> None:
        self.db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Hold the write lock, and commit on success. May raise `StorageUnavailableError`."""
        is_disk_full = get_free_bytes(self.path.parent) < MIN_FREE_BYTES
        with translate_errors(self.path), self.db:
            if is_disk_full:
                self.try_checkpoint()  # The log is then overwritten from its start.
            self.db.execute("BEGIN IMMEDIATE")
            used_bytes = self.get_used_bytes() if is_disk_full else 0
            yield
            if is_disk_full:
                self._allocate_log(max(self.get_used_bytes() - used_bytes, 0))
        if is_disk_full:
            self.try_checkpoint()

    def try_checkpoint(self) -> None:
        """Copy the log into the file, which may grow into the reserve."""
        with suppress(StorageUnavailableError, OSError), translate_errors(self.path):
            query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            growth_bytes = self.query_value(query) - self.path.stat().st_size
            release_reserve(self.path.parent, growth_bytes, self.RESERVE_FLOOR_BYTES)
            self.db.executescript("PRAGMA wal_checkpoint(PASSIVE)")

    def get_used_bytes(self) -> int:
        """Return the size of the pages that hold data, including those not yet checkpointed."""
        query = """
            SELECT (page_count - freelist_count) * page_size
            FROM pragma_page_count, pragma_freelist_count, pragma_page_size
        """
        return int(self.query_value(query))

    def _allocate_log(self, added_bytes: int) -> None:
        """Take from the reserve what the log needs for a transaction that adds `added_bytes`."""
        log_path, log_bytes = Path(f"{self.path}-wal"), _MIN_LOG_BYTES + added_bytes
        with suppress(OSError):  # The commit reports it.
            required_bytes = log_bytes - log_path.stat().st_size
            release_reserve(self.path.parent, required_bytes, self.RESERVE_FLOOR_BYTES)
            allocate_file(log_path, log_bytes)

    def query_value(self, query: str, *parameters: object) -> Any:
        """Return the first column of the first row of `query`."""
        return self.db.execute(query, parameters).fetchone()[0]

    def get(self, name: str, default: Any = None) -> Any:
        row = self.db.execute("SELECT value FROM state WHERE name = ?", (name,)).fetchone()
        return json.loads(row[0]) if row else default

    def put(self, **values: object) -> None:
        """Set entries of the `state` table. Call inside a transaction."""
        rows = [(name, json.dumps(value)) for name, value in values.items()]
        self.db.executemany("INSERT OR REPLACE INTO state (name, value) VALUES (?, ?)", rows)

    def try_put(self, **values: object) -> None:
        """Commit non-essential `values`, ignoring a full disk, which must not stop a service."""
        with suppress(StorageUnavailableError), self.transaction():
            self.put(**values)

    def has_external_changes(self) -> bool:
        """Return whether another connection has committed since the last call."""
        previous_version, self._data_version = self._data_version, self.query_value("PRAGMA data_version")
        return bool(previous_version != self._data_version)
