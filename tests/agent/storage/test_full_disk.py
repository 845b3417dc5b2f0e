"""The order of priority on disk: events, labels, severe or labelled waveforms, other waveforms."""

import os
import shutil
import subprocess
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from pqd_agent.monitor.events import Event
from pqd_agent.monitor.records import MonitorOutput
from pqd_agent.storage.monitor_database import MonitorDatabase
from pqd_agent.storage.monitor_writer import MonitorWriter
from pqd_agent.storage.site_store import SiteStore
from pqd_shared.limits import MAX_UNSTORED_RECORDS
from pqd_shared.storage.database import StorageUnavailableError
from pqd_shared.storage.paths import get_site_directory, lock_state_directory
from support.machine import parse_json_lines, run_command, skip_unless
from support.waves import make_sine, run_monitor

NOON = datetime(2025, 3, 1, 12, tzinfo=UTC)


@pytest.fixture
def disk(home):
    """$PQD_HOME on a file system of 30 MB."""
    home.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=30000000", "tmpfs", home]
    skip_unless(
        shutil.which("mount") and not subprocess.run(command, check=False).returncode, "cannot mount a tmpfs"
    )
    yield home
    subprocess.run(["umount", "--lazy", home], check=True)


@pytest.fixture(scope="module")
def capture():
    return run_monitor(make_sine(1, steps=[(0.4, 0.5, 0.5, "B")])).captures[0]


def fill_disk(disk):
    with suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))
    assert shutil.disk_usage(disk).free == 0


def make_sag(event_id, interval_s=3600, **fields):
    start = NOON + timedelta(seconds=event_id * interval_s)
    return Event(event_id, "sag", 0, ("A",), 0, 0.1, start, **fields)


def record_sag(writer, capture, event_id, **fields):
    return writer.store_output(
        MonitorOutput([make_sag(event_id, **fields), replace(capture, event_id=event_id)])
    )


def add_label(directory, event_id):
    with SiteStore(directory) as site, site.transaction():
        query = "INSERT INTO labels (event_id, label, windows, labelled_at) VALUES (?, 'Sag', ?, 0)"
        site.db.execute(query, (event_id, bytes(60_000)))


def get_captured_ids(writer):
    return [row[0] for row in writer.db.execute("SELECT event_id FROM captures ORDER BY event_id")]


def test_1200_sags_fit_30_mb_and_captures_are_evicted_for_another_writer(disk, capture):
    with lock_state_directory(directory := get_site_directory("mg3")), MonitorWriter(directory) as writer:
        assert record_sag(writer, capture, 1, itic="outside") and record_sag(writer, capture, 2)
        add_label(directory, 2)
        assert all(record_sag(writer, capture, event_id) for event_id in range(3, 1201))
        capture_count = len(get_captured_ids(writer))
        assert get_captured_ids(writer)[-1] == 1200

        for event_id in range(1201, 1501):  # The other writer takes every block that becomes free.
            fill_disk(disk)
            assert record_sag(writer, capture, event_id)
            if event_id % 30 == 0:
                fill_disk(disk)
                add_label(directory, 2)

        assert record_sag(writer, capture, 1501, itic="outside")

        assert (writer.events.count_events(), get_captured_ids(writer)[-1]) == (1501, 1501)
        assert get_captured_ids(writer)[:2] == [1, 2]
        assert capture_count / 2 < len(get_captured_ids(writer)) < capture_count


@pytest.mark.parametrize("event_count", [3, 12, 25])
def test_disk_that_fills_before_a_checkpoint_loses_no_event(disk, capture, event_count):
    with lock_state_directory(directory := get_site_directory("mg3")), MonitorWriter(directory) as writer:
        for event_id in range(1, event_count + 40):
            if event_id > event_count:
                fill_disk(disk)
            assert record_sag(writer, capture, event_id)


def test_start_events_and_backup_work_after_a_stop_on_a_full_disk(disk, tmp_path):
    times_s = np.arange(3200) / 1600
    gain = np.where((times_s >= 1) & (times_s < 1.2), 0.5, 1)
    (325 * gain * np.sin(2 * np.pi * 50 * times_s)).astype("<f4").tofile(tmp_path / "samples")

    def run_agent(*arguments):
        with (tmp_path / "samples").open("rb") as samples:
            environment = os.environ | {"PQD_PASSPHRASE": "test passphrase"}
            result = run_command(
                "pqd-agent", *arguments, "--site", "mg3", "--json", stdin=samples, env=environment
            )
        assert result.returncode == 0, result.stderr
        fill_disk(disk)
        return parse_json_lines(result.stdout)

    for _ in range(2):
        run_agent("start", "--source", "-", "--rate", 1600, "--nominal", 230, "--frequency", 50)
    assert len(run_agent("events", "--kind", "sag")) == 2
    (get_site_directory("mg3") / "reserve").unlink()
    fill_disk(disk)
    assert len(run_agent("events", "--kind", "sag")) == 2
    run_agent("backup", tmp_path / "mg3.backup")

    assert (tmp_path / "mg3.backup").stat().st_size > (
        get_site_directory("mg3") / "monitor.db"
    ).stat().st_size


def test_lost_events_fail_the_run_and_their_ids_are_not_reused(disk):
    (directory := disk / "site").mkdir()  # Without the service's lock there is no reserve.
    writer = MonitorWriter(directory)
    writer.resume_monitoring(NOON)
    fill_disk(disk)
    writer.store_output(MonitorOutput([make_sag(next(writer.event_ids)) for _ in range(3000)]))

    with pytest.raises(StorageUnavailableError, match="Events were lost"):
        writer.close()

    (disk / "filler").unlink()
    with MonitorWriter(directory) as restarted:
        assert restarted.events.count_events() < 3000
        assert next(restarted.event_ids) == 3001


def test_memory_buffer_holds_its_limit_of_events_and_logs_the_overflow(tmp_path, caplog):
    writer = MonitorWriter(tmp_path)
    writer.db.execute("PRAGMA max_page_count=1")
    events = [make_sag(event_id) for event_id in range(1, MAX_UNSTORED_RECORDS + 4)]
    reports = [report for event in events for report in (replace(event, open=True), event)]

    assert not writer.store_output(MonitorOutput(reports[:-6]))
    assert "are lost" not in caplog.text
    assert not writer.store_output(MonitorOutput(reports[-6:]))
    assert "are lost: 3 so far" in caplog.text
    writer.db.execute("PRAGMA max_page_count=1000000")
    with pytest.raises(StorageUnavailableError, match="lost: 3 could not"):
        writer.close()

    with MonitorDatabase(tmp_path) as database:
        assert database.events.list_events() == events[3:]


@pytest.mark.parametrize("storm_verdict", ["within", "outside"])
def test_storm_does_not_displace_severe_or_labelled_waveforms(tmp_path, capture, storm_verdict):
    with MonitorWriter(tmp_path, 14 * len(capture.to_bytes())) as writer:
        record_sag(writer, capture, 1, interval_s=-3600, itic="outside")
        record_sag(writer, capture, 2, interval_s=-3600, itic="within")
        add_label(tmp_path, 2)

        for event_id in range(3, 60):
            record_sag(writer, capture, event_id, interval_s=0.1, itic=storm_verdict)

        assert get_captured_ids(writer) == [*range(1, 13), 58, 59]


def test_ordinary_capture_does_not_evict_severe_captures(tmp_path, capture):
    with MonitorWriter(tmp_path, 2 * len(capture.to_bytes())) as writer:
        for event_id, itic_result in enumerate(["outside", "within", "outside", "within"], 1):
            record_sag(writer, capture, event_id, itic=itic_result)

        assert (get_captured_ids(writer), writer.events.count_events()) == ([1, 3], 4)
