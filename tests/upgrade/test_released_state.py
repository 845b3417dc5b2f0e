"""State that commit 3b32f27 wrote, with `write_released_state.py`, opens with nothing lost."""

import io
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

from pqd_agent.storage.alarm_queue import AlarmQueue
from pqd_agent.storage.monitor_database import MonitorDatabase
from pqd_agent.storage.monitor_writer import MonitorWriter
from pqd_agent.storage.site_store import SiteStore
from pqd_coordinator.storage.store import CoordinatorStore
from pqd_shared.errors import PqdError
from pqd_shared.storage import migrations
from pqd_shared.synthesis.windows import generate_windows, make_balanced_labels
from pqd_shared.tables.window_files import write_data_directory
from support.machine import parse_json_lines, run_command

SITE, COORDINATOR = "sites/mg1", "coordinator"
STORES = {
    "sites/mg1/monitor.db": MonitorWriter,
    "sites/mg1/site.db": SiteStore,
    "sites/mg1/alarms.db": AlarmQueue,
    "coordinator/coordinator.db": CoordinatorStore,
}
# Opens one store repeatedly, each time in a child that gets SIGKILL one SQL statement later.
KILL_AT_EACH_STATEMENT = """
import importlib, itertools, os, pathlib, signal, sqlite3, sys

store_class, connect = getattr(importlib.import_module(sys.argv[1]), sys.argv[2]), sqlite3.connect
statement_numbers = itertools.count()

def on_statement(sql):
    if next(statement_numbers) == kill_number:
        print(" ".join(sql.split()), flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

def connect_traced(*arguments, **options):
    connection = connect(*arguments, **options)
    connection.execute("PRAGMA cache_size=1")  # Uncommitted pages then reach the disk.
    connection.set_trace_callback(on_statement)
    return connection

sqlite3.connect = connect_traced
for kill_number in itertools.count():
    if not os.fork():
        store_class(pathlib.Path(sys.argv[3])).close()
        sys.exit()
    if (status := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
        sys.exit(status)
"""


@pytest.fixture
def released_directory(tmp_path, home):
    """Unpacks the state into $PQD_HOME, and returns the directory of an unmodified copy."""
    with tarfile.open(Path(__file__).with_name("released-3b32f27.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="tar")
        archive.extractall(tmp_path / "released", filter="tar")
    for port_file in home.rglob("http-port"):
        port_file.unlink()
    return tmp_path / "released"


def query_rows(path, query):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(query).fetchall()


def assert_rows_kept(released_path, upgraded_path):
    """Every released column of every released row has its value."""
    tables = query_rows(released_path, "SELECT name FROM sqlite_schema WHERE type = 'table'")
    assert tables
    for (table,) in tables:
        columns = query_rows(released_path, f"SELECT name FROM pragma_table_info('{table}')")
        query = f"SELECT {', '.join(name for (name,) in columns)} FROM {table}"
        assert sorted(query_rows(upgraded_path, query), key=repr) == sorted(
            query_rows(released_path, query), key=repr
        ), table
    assert query_rows(upgraded_path, "PRAGMA integrity_check") == [("ok",)]


def assert_files_kept(released_directory, directory):
    for pattern in "identity.key", "settings.toml", "models/*":
        paths = list(released_directory.glob(pattern))
        assert paths
        for path in paths:
            assert (directory / path.relative_to(released_directory)).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("database", STORES)
def test_database_keeps_every_row_when_killed_at_each_statement_of_its_migration(
    released_directory, home, database
):
    store_class, path = STORES[database], home / database
    arguments = [store_class.__module__, store_class.__name__, path.parent]

    result = subprocess.run(
        [sys.executable, "-c", KILL_AT_EACH_STATEMENT, *arguments],
        capture_output=True,
        text=True,
        check=False,
    )

    assert result.returncode == 0, result.stderr
    assert_rows_kept(released_directory / "home" / database, path)
    [(version,)] = query_rows(path, "PRAGMA user_version")
    assert version == 1 or f"PRAGMA user_version={version}" in result.stdout.splitlines()


def test_events_captures_trends_and_labels_read_as_released(released_directory, home):
    expected_events = parse_json_lines((released_directory / "events.jsonl").read_text())
    blobs = query_rows(
        released_directory / "home" / SITE / "monitor.db",
        "SELECT content FROM captures ORDER BY event_id, id",
    )

    events = parse_json_lines(run_command("pqd-agent", "events", "--site", "mg1", "--json").stdout)
    with MonitorDatabase(home / SITE) as database, SiteStore(home / SITE) as site:
        captures = [capture for event in events for capture in database.captures.get_captures(event["id"])]
        [trend] = database.trends.list_trends(
            datetime(2020, 1, 1, tzinfo=UTC), datetime(2100, 1, 1, tzinfo=UTC)
        )
        whole_event_flags = [row[0] for row in site.db.execute("SELECT whole_event FROM labels ORDER BY id")]
        assert site.files.read(site.get_model_by_role("in_use").digest)

    # The released listing let the label on one cycle of event 1 rename it, and hide its note.
    del expected_events[0]["operator_label"], expected_events[0]["note"]
    assert len(events) == len(captures) == 5
    for event, expected in zip(events, expected_events, strict=True):
        assert {name: event[name] for name in expected} == expected
    for capture, (blob,) in zip(captures, blobs, strict=True):
        with np.load(io.BytesIO(blob)) as expected, np.load(io.BytesIO(capture.to_bytes())) as actual:
            assert all(np.array_equal(actual[name], expected[name]) for name in expected)
    assert trend.rms_max_pu == pytest.approx([1, 1.15, 1], abs=0.01)
    assert whole_event_flags == [1, 0, 1]


def test_first_source_continues_the_released_circuit(released_directory, home):
    with MonitorWriter(home / SITE) as store:
        assert [store.resolve_circuit(key, key) for key in ("pipe", "demo", "pipe")] == [0, 1, 0]
        assert next(store.event_ids) == 6
        assert store.db.execute("PRAGMA auto_vacuum").fetchone()[0] == 2


def test_command_does_not_migrate_under_an_older_service(released_directory, home, monkeypatch):
    monkeypatch.setattr(migrations, "_STARTUP_TIMEOUT_S", 0)

    with FileLock(home / SITE / "lock"), pytest.raises(PqdError, match="Restart that service"):
        MonitorWriter(home / SITE)

    assert query_rows(home / SITE / "monitor.db", "PRAGMA user_version") == [(1,)]


def test_site_backup_opens_from_the_cp1252_file_that_made_it(released_directory, home):
    options = "--site", "mg1", "--replace", "--passphrase-file", released_directory / "passphrase-cp1252"

    result = run_command("pqd-agent", "restore", released_directory / "mg1.backup", *options)

    assert result.returncode == 0, result.stderr
    assert_files_kept(released_directory / "home" / SITE, home / SITE)
    for database, store_class in STORES.items():
        if database.startswith(SITE):
            store_class(home / SITE).close()
            assert_rows_kept(released_directory / "home" / database, home / database)


def test_coordinator_backup_restores_its_history(released_directory, home):
    options = "--replace", "--passphrase-file", released_directory / "passphrase-utf8"

    result = run_command("pqd-coordinator", "restore", released_directory / "coordinator.backup", *options)

    assert result.returncode == 0, result.stderr
    assert_files_kept(released_directory / "home" / COORDINATOR, home / COORDINATOR)
    with closing(sqlite3.connect(path := home / COORDINATOR / "coordinator.db")) as connection, connection:
        assert connection.execute("DELETE FROM models WHERE epoch > 1").rowcount == 1  # The restore's epoch.
    assert_rows_kept(released_directory / "home" / COORDINATOR / "coordinator.db", path)


def test_released_federation_resumes_its_rounds(released_directory, process_group, tmp_path):
    write_data_directory(
        tmp_path / "data", generate_windows(make_balanced_labels(10), np.random.default_rng(0))
    )
    coordinator = process_group.start_coordinator("--rounds", 3)
    coordinator.read_line("listening")

    process_group.start_agent("mg1", "--data", tmp_path / "data")
    round_line = coordinator.read_line("round")

    assert (round_line["round"], round_line["used"]) == (3, ["mg1"])
    assert query_rows(
        process_group.home / COORDINATOR / "coordinator.db", "SELECT DISTINCT network FROM models"
    ) == [("compact",)]
