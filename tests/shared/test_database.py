import resource
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from pqd_shared.errors import PqdError
from pqd_shared.storage.database import StorageUnavailableError, Store
from pqd_shared.storage.paths import LOCK, lock_state_directory
from support.machine import run_command

MIGRATIONS = (Store.STATE_TABLE,)


def test_write_to_full_disk_raises_error_with_remedy(tmp_path):
    with pytest.raises(PqdError, match="Free some space"), Store(tmp_path / "a.db", MIGRATIONS) as store:
        store.db.execute("PRAGMA max_page_count = 1")
        with store.transaction():
            store.put(large="x" * 9000)


def test_restore_is_advised_for_corruption_but_not_for_full_disk(home):
    def get_stderr(**options):
        return run_command("pqd-agent", "leave", "--site", "mg3", **options).stderr

    (directory := home / "sites" / "mg3").mkdir(parents=True)
    (directory / LOCK).touch()
    assert get_stderr() == ""

    message = get_stderr(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)))
    assert "Free some space" in message and "backup" not in message

    (directory / "site.db").write_bytes(b"damage" * 999)
    assert "restore a backup" in get_stderr()


def test_open_waits_for_concurrent_creation(tmp_path):
    with closing(sqlite3.connect(tmp_path / "new.db", check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        (commit_timer := threading.Timer(0.2, other.commit)).start()
        try:
            with Store(tmp_path / "new.db", [Store.STATE_TABLE]) as store:
                assert store.db.execute("PRAGMA journal_mode").fetchone()[0] == "wal"
        finally:
            commit_timer.join()


def test_concurrent_openers_apply_a_migration_once(tmp_path):
    Store(tmp_path / "a.db", MIGRATIONS).close()
    upgraded = [*MIGRATIONS, "CREATE TABLE IF NOT EXISTS runs (number); INSERT INTO runs VALUES (1)"]
    barrier = threading.Barrier(6)

    def count_runs(_):
        barrier.wait()
        with Store(tmp_path / "a.db", upgraded) as store:
            return store.db.execute("SELECT count(*) FROM runs").fetchone()[0]

    with lock_state_directory(tmp_path), ThreadPoolExecutor(6) as threads:
        assert list(threads.map(count_runs, range(6))) == [1] * 6


def test_failed_migration_changes_nothing(tmp_path):
    Store(tmp_path / "a.db", MIGRATIONS).close()

    def upgrade(connection):
        connection.executescript("DROP TABLE state; SELECT missing_column")

    with pytest.raises(sqlite3.OperationalError, match="no such column"):
        Store(tmp_path / "a.db", [*MIGRATIONS, upgrade])

    with Store(tmp_path / "a.db", MIGRATIONS) as store:
        assert store.get("name") is None


def test_error_in_a_query_is_not_reported_as_a_full_disk(tmp_path):
    with (
        pytest.raises(sqlite3.OperationalError) as error_info,
        Store(tmp_path / "a.db", MIGRATIONS) as store,
        store.transaction(),
    ):
        store.db.execute("SELECT missing_column FROM state")

    assert not isinstance(error_info.value, StorageUnavailableError)


def test_read_only_store_refuses_writes(tmp_path):
    with (
        Store(tmp_path / "a.db", MIGRATIONS, read_only=True) as store,
        pytest.raises(PqdError, match="readonly"),
        store.transaction(),
    ):
        store.put(name=1)
