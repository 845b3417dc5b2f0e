import shutil
from datetime import UTC, datetime

import numpy as np
import pytest

from pqd_agent.sources import directory
from pqd_agent.storage.monitor_writer import MonitorWriter
from pqd_lab.testing.recording_writers import encode_comtrade, save_record
from support.monitoring import run_monitoring
from support.recordings import make_three_phases


@pytest.fixture
def relay_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(directory, "_MIN_SCAN_INTERVAL_S", 0.02)
    monkeypatch.setattr(directory, "_DEBOUNCE_S", 0.05)
    monkeypatch.setattr(directory, "_RETRY_DELAY_S", 0.05)
    monkeypatch.setattr(directory, "_UNSIZED_DEBOUNCE_S", 0.05)
    (tmp_path / "drop").mkdir()
    return tmp_path / "drop"


@pytest.fixture
def wait_for_scans(monkeypatch):
    """Return a function that waits for more scans than the debounce time needs."""
    scans, compute_interval = [], directory.compute_scan_interval

    def count_scan(durations_s):
        scans.append(None)
        return compute_interval(durations_s)

    def wait(site):
        scans.clear()
        site.wait_until(lambda: len(scans) > 6)

    monkeypatch.setattr(directory, "compute_scan_interval", count_scan)
    return wait


def encode_record(residual_pu, encoding="BINARY"):
    return encode_comtrade(make_three_phases(0.5, sag=(0.2, 0.3, residual_pu)), encoding)


def watch_directory(relay_directory):
    return run_monitoring(f"watch:{relay_directory}", relay_directory.parent)


def list_magnitudes(site):
    return [round(event.magnitude_pu, 1) for event in site.announced]


@pytest.mark.parametrize("encoding", ["BINARY", "ASCII"])
def test_partially_copied_record_is_imported_once_complete(relay_directory, encoding):
    config, data = encode_record(0.5, encoding)
    with watch_directory(relay_directory) as site:
        save_record(relay_directory / "R1.CFG", config, data[: len(data) * 3 // 4])
        site.wait_until(lambda: site.status.notices)
        assert site.announced == []
        (relay_directory / "R1.dat").write_bytes(data)
        site.wait_until(lambda: site.announced)

    assert list_magnitudes(site) == [0.5]


def test_duplicate_content_is_skipped_under_any_name_and_after_a_restart(relay_directory, wait_for_scans):
    save_record(relay_directory / "a.cfg", *encode_record(0.5))
    with watch_directory(relay_directory) as first:
        first.wait_until(lambda: first.announced)
    save_record(relay_directory / "copy.cfg", *encode_record(0.5))
    save_record(relay_directory / "b.cfg", *encode_record(0.7))

    with watch_directory(relay_directory) as second:
        second.wait_until(lambda: second.announced)
        wait_for_scans(second)

    assert (list_magnitudes(first), list_magnitudes(second)) == ([0.5], [0.7])


@pytest.mark.parametrize("order", [(".cfg", ".dat"), (".dat", ".cfg")])
def test_reused_name_is_imported_once_both_files_are_replaced(relay_directory, order, wait_for_scans):
    config, data = encode_record(0.7)
    newer = {".cfg": config.replace("10:00", "11:00").encode(), ".dat": data}
    path = save_record(relay_directory / "latest.cfg", *encode_record(0.5))
    with watch_directory(relay_directory) as site:
        site.wait_until(lambda: site.announced)
        for suffix in order:
            path.with_suffix(suffix).write_bytes(newer[suffix])
            wait_for_scans(site)
        site.wait_until(lambda: len(site.announced) > 1)

    assert list(zip(list_magnitudes(site), [e.time.hour for e in site.announced], strict=True)) == [
        (0.5, 10),
        (0.7, 11),
    ]


@pytest.mark.parametrize("change", [("Quay", "North quay"), ("10:00", "11:00"), ("\r\n", "\n")])
def test_rewritten_config_is_not_a_new_record(relay_directory, change):
    config, data = encode_record(0.5)
    path = save_record(relay_directory / "a.cfg", config, data)
    with watch_directory(relay_directory) as first:
        first.wait_until(lambda: first.announced)
    path.write_bytes(config.replace(*change).encode())
    save_record(relay_directory / "b.cfg", *encode_record(0.7))

    with watch_directory(relay_directory) as second:
        second.wait_until(lambda: second.announced)

    assert list_magnitudes(second) == [0.7]


def test_duplicate_detection_ignores_line_endings_but_not_the_start_time(relay_directory):
    config, data = encode_record(0.5, "ASCII")
    save_record(relay_directory / "a.cfg", config, data)
    with watch_directory(relay_directory) as site:
        site.wait_until(lambda: site.announced)
        save_record(relay_directory / "copy.cfg", config.replace("\r", ""), data.replace(b"\r", b""))
        save_record(relay_directory / "later.cfg", config.replace("10:00", "11:00"), data)
        site.wait_until(lambda: site.announced[1:])

    assert [event.time.hour for event in site.announced] == [10, 11]


def test_invalid_record_does_not_block_the_others(relay_directory):
    save_record(relay_directory / "bad.cfg", "nonsense", b"\0")
    (relay_directory / "bay2").mkdir()
    save_record(relay_directory / "bay2" / "good.cfg", *encode_record(0.5))

    with watch_directory(relay_directory) as site:
        site.wait_until(lambda: site.announced and site.status.notices)

    assert (list_magnitudes(site), site.status.triggered) == ([0.5], True)
    assert "bad.cfg" in site.status.notices[0]


def test_import_is_retried_after_a_full_disk(relay_directory, monkeypatch):
    with watch_directory(relay_directory) as site:
        with monkeypatch.context() as full_disk:
            full_disk.setattr(MonitorWriter, "store_output", lambda *_: False)
            save_record(relay_directory / "a.cfg", *encode_record(0.5))
            site.wait_until(lambda: not site.status.storing)
            assert site.announced == []
        site.wait_until(lambda: site.announced)

    assert list_magnitudes(site) == [0.5]


def test_each_relay_is_a_named_circuit_with_the_same_number_after_a_restart(relay_directory):
    def save_station_record(station, residual_pu):
        config, data = encode_record(residual_pu)
        save_record(relay_directory / f"{station}{residual_pu}.cfg", config.replace("Quay", station), data)

    with watch_directory(relay_directory) as first:
        for event_count, (station, residual_pu) in enumerate([("North", 0.5), ("South", 0.6)], 1):
            save_station_record(station, residual_pu)
            first.wait_until(lambda count=event_count: len(first.announced) == count)
    save_station_record("South", 0.7)
    with watch_directory(relay_directory) as second:
        second.wait_until(lambda: second.announced)

    with MonitorWriter(relay_directory.parent) as store:
        events = sorted(store.events.list_events(), key=lambda event: event.id)
        trends = store.trends.list_trends(datetime(2000, 1, 1, tzinfo=UTC), datetime(2100, 1, 1, tzinfo=UTC))
    assert [(event.circuit, event.circuit_name[:5]) for event in events] == [
        (0, "North"),
        *[(1, "South")] * 2,
    ]
    assert events[2].source == str(relay_directory / "South0.7.cfg")
    assert {trend.circuit for trend in trends} == {0, 1}


def test_symlinked_directory_is_read_once_despite_loops(relay_directory):
    mount = relay_directory.parent / "share"
    mount.mkdir()
    save_record(mount / "a.cfg", *encode_record(0.5))
    for link, target in (
        (relay_directory / "bay", mount),
        (mount / "back", relay_directory),
        (relay_directory / "up", relay_directory.parent),
    ):
        link.symlink_to(target)

    with watch_directory(relay_directory) as site:
        site.wait_until(lambda: site.announced)

    assert ([event.source for event in site.announced], site.status.notices) == (
        [f"{relay_directory}/bay/a.cfg"],
        (),
    )


def test_growing_table_gives_each_event_once_and_other_files_give_a_warning(relay_directory):
    volts = np.concatenate(
        [make_three_phases(0.5, sag=(0.2, 0.3, residual_pu)) for residual_pu in (0.5, 0.7)]
    )
    rows = np.column_stack([np.arange(len(volts)) / 4000, volts])
    (relay_directory / "notes.txt").write_text("Relay replaced in May.\n")

    with watch_directory(relay_directory) as site:
        for event_count in (1, 2):
            table = rows[: 2000 * event_count]
            np.savetxt(relay_directory / "scope.csv", table, "%.5f", ",", header="time,Va,Vb,Vc", comments="")
            site.wait_until(lambda count=event_count: len(site.announced) >= count)

    assert list_magnitudes(site) == [0.5, 0.7]
    assert any("notes.txt" in warning for warning in site.status.notices)


@pytest.mark.parametrize("timestamp_unit", ["us", "ms"])
def test_growing_table_completes_an_event_that_was_truncated_and_replaces_its_trend(
    relay_directory, timestamp_unit
):
    volts = np.concatenate(
        [make_three_phases(0.5, sag=(0.2, 0.3, 0.6)), make_three_phases(1.5, sag=(0.2, 0.7, 0.7))]
    )
    volts[3800:4400] *= 0.5  # The sag deepens after the end of the first version.
    times = np.datetime64("2026-05-01T10:00:00") + np.arange(len(volts)) * np.timedelta64(250, "us")
    timestamps = np.datetime_as_string(times, timestamp_unit)
    lines = [
        f"{timestamp},{a:.3f},{b:.3f},{c:.3f}\n"
        for timestamp, (a, b, c) in zip(timestamps, volts, strict=True)
    ]

    with watch_directory(relay_directory) as site:
        for record_count, row_count in enumerate([3500, 6001, 8000], 1):
            (relay_directory / "logger.csv").write_text("time,Va,Vb,Vc\n" + "".join(lines[:row_count]))
            site.wait_until(lambda count=record_count: site.status.records == count)

    with MonitorWriter(relay_directory.parent) as store:
        first, second = store.events.list_events()
        (trend,) = store.trends.list_trends(
            datetime(2000, 1, 1, tzinfo=UTC), datetime(2100, 1, 1, tzinfo=UTC)
        )
        (capture,) = store.captures.get_captures(second.id)
    announced = [(event.id, event.end_unknown) for event in site.announced]
    assert announced == [(first.id, False), (second.id, True), (second.id, False)]
    assert not second.open
    assert (second.duration_s, second.magnitude_pu) == pytest.approx((0.5, 0.35), abs=0.03)
    assert capture.sample_s[-1] > 1.2
    assert trend.covered_s == pytest.approx(2, abs=0.03)


def test_warning_of_a_record_is_on_its_events_after_a_restart(relay_directory):
    volts = make_three_phases(0.5, sag=(0.2, 0.3, 0.5))[:, ::-1]
    save_record(relay_directory / "reversed.cfg", *encode_comtrade(volts, "BINARY"))
    with watch_directory(relay_directory) as first:
        first.wait_until(lambda: first.announced)

    with watch_directory(relay_directory) as second:
        second.wait_until(lambda: second.status.state == "watching")

    with MonitorWriter(relay_directory.parent) as store:
        (event,) = store.events.list_events()
    (warning,) = event.warnings
    assert "sequence" in warning
    assert first.status.notices == (f"{relay_directory / 'reversed.cfg'}: {warning}",)


def test_removed_directory_is_unhealthy_until_it_is_back(relay_directory):
    with watch_directory(relay_directory) as site:
        site.wait_until(lambda: site.status.state == "watching")
        shutil.rmtree(relay_directory)
        site.wait_until(lambda: not site.status.is_healthy)
        relay_directory.mkdir()
        site.wait_until(lambda: site.status.is_healthy)


@pytest.mark.parametrize(
    ("durations_s", "expected_s"), [([0.001, 0.001, 2], 0.25), ([0.04, 0.05, 0.04], 2), ([2, 2, 2], 5)]
)
def test_scan_interval_ignores_one_slow_scan_and_is_bounded(durations_s, expected_s):
    assert directory.compute_scan_interval(durations_s) == pytest.approx(expected_s)
