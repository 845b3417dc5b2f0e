import os
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from pqd_agent.monitor.events import Event
from pqd_agent.monitor.records import (
    BaselineWindow,
    CoverageInterval,
    EventProgress,
    MonitorOutput,
    UnfinishedTrend,
)
from pqd_agent.storage.events import EventFilter
from pqd_agent.storage.monitor_database import MonitorDatabase
from pqd_agent.storage.monitor_writer import MonitorWriter
from pqd_shared.limits import MAX_HEALTHY_WINDOWS
from pqd_shared.storage.paths import get_site_directory, lock_state_directory
from support.machine import parse_json_lines, run_command
from support.waves import create_monitor, get_kinds, make_sine, run_monitor

NOON = datetime(2025, 3, 1, 12, tzinfo=UTC)
DAY = (NOON - timedelta(hours=12), NOON + timedelta(hours=12))


@pytest.fixture
def writer():
    with lock_state_directory(get_site_directory("mg3")), MonitorWriter(get_site_directory("mg3")) as writer:
        yield writer


def detect_three_events(**options):
    steps = [(1, 1.2, 0.5, "A"), (2, 2.1, 1.15, "BC"), (3, 4, 0.85, "C")]
    return run_monitor(make_sine(5, steps=steps), origin=NOON, **options)


def set_disk_full(writer, is_full):
    page_count = writer.db.execute("PRAGMA page_count").fetchone()[0]
    writer.db.execute(f"PRAGMA max_page_count={page_count if is_full else 2**30}")


def test_monitor_output_round_trips(writer):
    output = detect_three_events()

    writer.store_output(output)

    assert writer.events.list_events() == [event for event in output.events if event.is_final]
    assert writer.trends.list_trends(*DAY) == output.trends
    assert writer.coverage.list_coverage(*DAY) == output.coverage[-1:]
    expected_windows = [window.samples for window in output.select_records(BaselineWindow)]
    assert np.array_equal(writer.baseline.get_baseline_windows(), expected_windows)
    [capture] = writer.captures.get_captures(writer.events.get_event(1).id)
    assert (capture.channels, capture.nominal_v, capture.frequency_hz) == (("V1", "V2", "V3"), 230, 50)
    assert all(
        np.array_equal(*pair)
        for pair in zip(vars(capture).values(), vars(output.captures[0]).values(), strict=True)
    )


def test_resume_truncates_open_events_and_stores_downtime_as_gap(writer):
    monitor = create_monitor(origin=NOON, ids=writer.event_ids)
    writer.store_output(monitor.feed_block(make_sine(12, 1600, steps=[(1, 99, 0.5, "A")])))

    with MonitorWriter(get_site_directory("mg3")) as restarted:
        gaps = restarted.resume_monitoring(NOON + timedelta(seconds=100))
        sag, gap = restarted.events.list_events()

    assert (sag.open, sag.end_unknown, sag.duration_s) == (True, True, pytest.approx(9.5, abs=0.1))
    assert (gaps, gap.kind, gap.id) == ([gap], "gap", sag.id + 1)
    assert (gap.time - NOON).total_seconds() + gap.duration_s == pytest.approx(100)


def test_first_start_and_triggered_site_have_no_downtime(writer):
    assert writer.resume_monitoring(NOON) == []
    writer.store_output(detect_three_events(triggered=True))

    assert writer.resume_monitoring(DAY[1]) == []
    assert writer.coverage.list_coverage(*DAY)[0].triggered


def test_late_progress_report_does_not_reopen_event(writer):
    output = run_monitor(make_sine(2, steps=[(0.2, 1, 0.5, "A")]), origin=NOON)

    writer.store_output(output)

    assert [progress.event.open for progress in output.select_records(EventProgress)] == [True]
    assert [event.open for event in writer.events.list_events()] == [False]


def test_oldest_captures_are_evicted_and_their_events_remain(tmp_path):
    [capture] = run_monitor(make_sine(1, steps=[(0.4, 0.5, 0.5, "B")])).captures
    budget = 10 * len(capture.to_bytes())

    with MonitorWriter(tmp_path, budget) as writer:
        for event_id in range(1, 41):
            event = Event(event_id, "sag", 0, ("B",), 0.4, 0.1, NOON + timedelta(hours=event_id))
            writer.store_output(MonitorOutput([event, replace(capture, event_id=event_id)]))

        assert [
            event.id for event in writer.events.list_events() if writer.captures.get_captures(event.id)
        ] == list(range(31, 41))
        assert writer.events.count_events() == 40
    assert sum(path.stat().st_size for path in tmp_path.glob("monitor.db*")) < 1.3 * budget


def test_baseline_windows_are_bounded_and_replaced(writer):
    writer.store_output(MonitorOutput(map(BaselineWindow, np.zeros((MAX_HEALTHY_WINDOWS, 100)))))
    writer.store_output(MonitorOutput(map(BaselineWindow, np.ones((1000, 100)))))

    windows = writer.baseline.get_baseline_windows()

    assert len(windows) == MAX_HEALTHY_WINDOWS
    assert 30 < windows[:, 0].sum() < 300


def test_full_disk_loses_no_event(writer, caplog):
    events = [Event(event_id, "sag", 0, ("A",), 0, 0.1, NOON) for event_id in range(1, 501)]
    set_disk_full(writer, True)

    assert not writer.store_output(MonitorOutput(events[:-1]))
    assert "Free some disk space" in caplog.text
    set_disk_full(writer, False)
    assert writer.store_output(MonitorOutput(events[-1:]))
    assert writer.events.list_events() == events


def test_file_hash_and_events_are_stored_atomically(writer):
    output = MonitorOutput([Event(event_id, "sag", 0, ("A",), 0, 0.1, NOON) for event_id in range(1, 501)])
    set_disk_full(writer, True)
    assert not writer.store_output(output, "abc")
    set_disk_full(writer, False)
    writer.store_output(MonitorOutput(), "other")
    assert (writer.has_seen("abc"), writer.events.count_events()) == (False, 0)

    writer.store_output(output, "abc")

    assert (writer.has_seen("abc"), writer.events.count_events()) == (True, 500)


@pytest.mark.parametrize(
    "event_filter",
    [EventFilter(), EventFilter(["sag", "swell"]), EventFilter(phase="B"), EventFilter(since=DAY[1])],
)
def test_listing_reads_the_time_index_without_sorting(writer, event_filter):
    queries = []
    writer.db.set_trace_callback(queries.append)
    writer.events.list_events(event_filter, limit=50)

    plan = " ".join(row["detail"] for row in writer.db.execute(f"EXPLAIN QUERY PLAN {queries[0]}"))

    assert "events_by_time" in plan and "TEMP B-TREE" not in plan


@pytest.mark.parametrize(
    ("event_filter", "expected_ids"),
    [
        (EventFilter(kinds=["swell", "gap"]), [2]),
        (EventFilter(phase="C"), [2, 3]),
        (EventFilter(label="Sag", min_duration_s=0.5), [3]),
        (EventFilter(since=NOON + timedelta(seconds=3.5)), [3]),
        (EventFilter(until=NOON + timedelta(seconds=2.5)), [1, 2]),
        (EventFilter(itic="outside"), [1]),
        (EventFilter(circuit=1), []),
        (EventFilter(open_only=True), []),
    ],
)
def test_events_can_be_filtered(writer, event_filter, expected_ids):
    writer.store_output(detect_three_events())

    assert [event.id for event in writer.events.list_events(event_filter)] == expected_ids


def test_events_command_reads_while_writer_is_open(writer):
    writer.store_output(detect_three_events())

    [sag] = parse_json_lines(
        run_command(
            "pqd-agent", "events", "--site", "mg3", "--kind", "Sag,gap", "--limit", 1, "--json"
        ).stdout
    )
    table = run_command(
        "pqd-agent", "events", "--site", "mg3", "--since", "2025-03-01T12:00Z"
    ).stdout.splitlines()

    assert {"circuit", "start_s", "duration_s", "open", "magnitude_pu", "label"} < sag.keys()
    assert (sag["type"], sag["phases"], sag["time"][:19]) == ("event", ["C"], "2025-03-01T12:00:03")
    assert [row.split()[4] for row in table[1:]] == get_kinds(writer.events.list_events())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--site", "mg3", "--kind", "dip"], "sag, swell"),
        (["--site", "mg3", "--since", "soon"], "12h"),
        (["--site", "mg4"], "no site mg4"),
    ],
)
def test_events_command_reports_invalid_arguments(writer, arguments, cause):
    result = run_command("pqd-agent", "events", *arguments)

    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


def test_circuit_keeps_its_number_across_restarts_and_renames(tmp_path):
    with MonitorWriter(tmp_path) as writer:
        assert [
            writer.resolve_circuit(key, key.upper(), index) for index, key in enumerate(["mu1", "mu2"])
        ] == [0, 1]

    with MonitorWriter(tmp_path) as writer:
        assert (writer.resolve_circuit("mu2", "Bus 2", 0), writer.resolve_circuit("mu0", "MU0", 1)) == (1, 2)
        assert writer.get_circuit_names() == {0: "MU1", 1: "Bus 2", 2: "MU0"}


def test_event_keeps_its_circuit_name_source_and_warnings(writer):
    origin = {"circuit_name": "Bay 7", "source": "caf\udce9.cfg", "warnings": ("The record ended early.",)}
    writer.store_output(MonitorOutput([event := Event(1, "sag", 0, ("A",), 0, 0.1, NOON, **origin)]))

    assert writer.events.list_events() == [replace(event, source="caf\\udce9.cfg")]


@pytest.mark.parametrize("setting", ["Europe/Berlin", None])
def test_site_zone_follows_daylight_saving_time(writer, monkeypatch, setting):
    monkeypatch.setenv("TZ", "UTC" if setting else "Europe/Berlin")
    writer.set_timezone(setting)
    starts = ["2025-01-10T12:00+01:00", "2025-05-10T12:00+01:00"]
    writer.store_output(
        MonitorOutput(
            [
                Event(index, "sag", 0, ("A",), 0, 0.1, datetime.fromisoformat(start))
                for index, start in enumerate(starts)
            ]
        )
    )

    assert [event.time.isoformat("T", "minutes") for event in writer.events.list_events()] == [
        starts[0],
        "2025-05-10T13:00+02:00",
    ]
    assert datetime(2025, 5, 10, tzinfo=writer.get_timezone()).utcoffset() == timedelta(hours=2)


@pytest.mark.parametrize(
    ("span_starts", "expected_gaps_s"),
    [
        ([datetime(1970, 1, 2, tzinfo=UTC)], []),
        ([datetime(1970, 1, 2, tzinfo=UTC), NOON], [90]),
        ([NOON + timedelta(days=3), NOON], [90]),
    ],
)
def test_downtime_is_measured_from_the_corrected_clock(writer, span_starts, expected_gaps_s):
    for event_id, start in enumerate(span_starts, 1):
        sag = Event(event_id, "sag", 0, ("A",), 0, 0.1, start)
        writer.store_output(
            MonitorOutput([sag, CoverageInterval(start, start + timedelta(seconds=10), False)])
        )

    assert [
        gap.duration_s for gap in writer.resume_monitoring(NOON + timedelta(seconds=100))
    ] == expected_gaps_s


def test_since_finds_an_event_that_is_still_open(writer):
    gaps = [
        Event(index, "gap", 0, ("A",), 0, 1, NOON, open=index > 1, end_unknown=index == 2)
        for index in (1, 2, 3)
    ]
    writer.store_output(MonitorOutput(gaps))

    assert writer.events.list_events(EventFilter(since=DAY[1])) == gaps[2:]


def test_final_report_may_shorten_an_event_and_a_withdrawn_id_is_not_reused(writer):
    gaps = [Event(index, "gap", 0, ("A",), 0, 5, NOON, open=True) for index in (1, 2)]
    writer.store_output(MonitorOutput(gaps))
    ended = replace(gaps[0], open=False, duration_s=3)

    writer.store_output(MonitorOutput([ended, replace(gaps[1], open=False, duration_s=0, withdrawn=True)]))

    with MonitorWriter(get_site_directory("mg3")) as restarted:
        assert (restarted.events.list_events(), next(restarted.event_ids)) == ([ended], 3)


def test_finished_trend_replaces_the_unfinished_one(writer):
    [trend] = detect_three_events().trends
    writer.store_output(MonitorOutput([UnfinishedTrend(unfinished := replace(trend, covered_s=1))]))
    assert writer.trends.list_trends(*DAY) == [unfinished]

    writer.store_output(MonitorOutput([trend]))

    assert writer.trends.list_trends(*DAY) == [trend]


def test_paused_iteration_does_not_grow_the_write_ahead_log(writer):
    events = [Event(index, "sag", 0, ("A",), 0, 0.1, NOON) for index in range(1, 1201)]
    writer.store_output(MonitorOutput(events))

    with MonitorDatabase(get_site_directory("mg3")) as database:
        first_event = next(iterator := database.events.iter_events(EventFilter()))
        for _ in range(40):
            with writer.transaction():
                writer.put(padding=os.urandom(100_000).hex())

        assert (get_site_directory("mg3") / "monitor.db-wal").stat().st_size <= 2_000_000
        assert [first_event, *iterator] == events


def test_downtime_is_a_gap_on_each_circuit_that_was_monitored(writer):
    output = detect_three_events()
    [trend] = output.trends
    two_phase_trend = replace(trend, circuit=2, thd=trend.thd[:2])
    retired_trend = replace(trend, circuit=1, time=NOON - timedelta(days=1))
    writer.store_output(MonitorOutput([retired_trend, trend, two_phase_trend, *output.coverage]))
    writer.resolve_circuit("mu0", "MU0")

    gaps = writer.resume_monitoring(DAY[1])

    assert [(gap.circuit, "".join(gap.phases), gap.circuit_name) for gap in gaps] == [
        (0, "ABC", "MU0"),
        (2, "AB", None),
    ]
