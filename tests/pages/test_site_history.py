"""Time zones, event origins, RMS ranges, labels and silences on a site's pages."""

import csv
import json
import re
import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from pqd_agent.analysis import analyze_recording
from pqd_agent.cli.events import print_event
from pqd_agent.federation.status import FederationState
from pqd_agent.monitor.events import Event
from pqd_agent.monitor.measurements.aggregation import Trend
from pqd_agent.monitor.records import CoverageInterval, MonitorOutput, UnfinishedTrend
from pqd_agent.monitor.thresholds import Thresholds
from pqd_agent.reports import html as reports
from pqd_agent.reports.period import Period
from pqd_agent.signal_options import SignalOptions
from pqd_agent.storage.events import EventFilter, EventRepository
from pqd_agent.storage.monitor_database import MonitorDatabase
from pqd_agent.storage.monitor_writer import MonitorWriter
from support.live import wait_until
from support.machine import run_command
from support.pages import serve_site
from support.waves import get_classifier, make_sine

BERLIN = ZoneInfo("Europe/Berlin")
NOON = datetime(2026, 5, 1, 12, tzinfo=UTC)


@pytest.fixture
def empty_site(home):
    with serve_site(home / "sites" / "mg3") as site, MonitorWriter(site.directory) as site.writer:
        yield site


def build_sag(event_id, start, **fields):
    return replace(
        Event(event_id, "sag", 0, ("A",), 0, 0.2, start, magnitude_pu=0.4, itic="outside"), **fields
    )


def build_trend(start, low_pu=0.99, mean_pu=1.0, covered_s=600, circuit=0):
    return Trend(circuit, 0, start, covered_s, [low_pu], [mean_pu], [1.01], [0.02], None, 50, 50, 50)


def list_event_ids(site, query):
    return [event["id"] for event in site.json(f"/v1/events?{query}")["events"]]


def test_times_are_parsed_and_shown_with_the_summer_time_of_the_site(site):
    with MonitorWriter(site.directory) as writer:
        writer.set_timezone("Europe/Berlin")
        writer.store_output(MonitorOutput([build_sag(4, NOON), build_sag(5, NOON.replace(month=12))]))
    label = site.post("/v1/events/1/labels").json()
    silence = site.post("/v1/silences", json={"kind": "sag", "length": "1h"}).json()

    assert list_event_ids(site, "since=2026-05-01T13:59&until=2026-05-01T14:01") == [4]
    assert re.search(
        r"12-01 13:00:00.000 UTC\+01:00.*05-01 14:00:00.000 UTC\+02:00", site.get_text("/events")
    )
    for text in label["labelled_at"], silence["until"]:
        local = datetime.fromisoformat(text).astimezone(BERLIN)
        assert text == local.isoformat()
        assert f"{local:%H:%M:%S UTC%:z}" in site.get_text("/labels")
    assert site.json("/v1/trends?since=2026-03-29&until=2026-03-30")["length_s"] == 23 * 3600


def test_event_end_is_printed_right_across_the_change_to_summer_time(capsys):
    print_event(build_sag(1, datetime(2026, 3, 29, 1, 59, tzinfo=BERLIN), duration_s=120), as_json=False)

    assert capsys.readouterr().out.startswith("2026-03-29 03:01:00.000 UTC+02:00")


@pytest.mark.parametrize(
    ("lead", "expected"),
    [
        (timedelta(minutes=55), "Yes: 1 event outside the ITIC curve"),
        (timedelta(days=400), "Not counted: 1 event with a timestamp over a day ahead"),
    ],
)
def test_record_with_a_future_timestamp_is_in_the_overview_and_the_report(empty_site, lead, expected):
    start = datetime.now(UTC) + lead
    coverage = [CoverageInterval(start, start + timedelta(seconds=1), True)]
    empty_site.writer.store_output(MonitorOutput([build_sag(1, start), *coverage]))

    assert expected in empty_site.get_text("/")
    assert expected in empty_site.get_text("/report")


@pytest.mark.parametrize("query", ["since=0001-01-01T00:00", "until=9999-12-31T23:59-12:00", "since=99999w"])
def test_extreme_date_gives_400(empty_site, query):
    paths = "/trends", "/events", "/report", "/v1/trends", "/v1/events", "/v1/events.csv"

    assert {empty_site.get(f"{path}?{query}").status_code for path in paths} == {400}


def test_rms_range_excludes_values_from_outside_the_period(empty_site):
    starts = [NOON + timedelta(minutes=minutes) for minutes in (0, 10, 20)]
    trends = [build_trend(start, low_pu) for start, low_pu in zip(starts, (0.4, 0.98, 0.3), strict=True)]
    sags = [
        build_sag(index, NOON + timedelta(minutes=minutes), magnitude_pu=residual_pu)
        for index, (minutes, residual_pu) in enumerate([(1, 0.4), (7, 0.8), (28, 0.3)], 1)
    ]
    coverage = [CoverageInterval(NOON, NOON + timedelta(minutes=30), False)]
    empty_site.writer.store_output(MonitorOutput([*sags, *trends, *coverage]))

    for since, until, expected in [
        ("11:55", "12:35", "0.300 to 1.010 pu"),
        ("12:05", "12:25", "0.800 to 1.010 pu"),
        ("12:10", "12:20", "0.980 to 1.010 pu"),
        ("12:05", "12:08", "Lowest one-cycle RMS 0.800 pu"),
    ]:
        assert expected in empty_site.get_text(f"/report?since=2026-05-01T{since}Z&until=2026-05-01T{until}Z")


def test_rms_range_includes_the_unfinished_ten_minutes(empty_site):
    now = datetime.now(UTC)
    start = datetime.fromtimestamp((now.timestamp() - 1) // 600 * 600, UTC)
    empty_site.writer.store_output(
        MonitorOutput([UnfinishedTrend(build_trend(start, 0.93)), CoverageInterval(start, now, False)])
    )

    assert "0.930 to 1.010 pu" in empty_site.get_text("/report")


def test_trend_step_is_the_rms_of_its_intervals_weighted_by_their_coverage(empty_site):
    trends = [build_trend(NOON), build_trend(NOON + timedelta(minutes=10), mean_pu=0.5, covered_s=200)]
    empty_site.writer.store_output(MonitorOutput(trends))

    period = Period.from_filter(empty_site.writer, EventFilter(since=NOON, until=NOON + timedelta(days=30)))

    assert period.get_trend_series(0).mean_pu.tolist() == [[pytest.approx(np.sqrt((600 + 200 * 0.25) / 800))]]


def test_charts_draw_the_configured_thresholds(site, tmp_path):
    site.monitor.thresholds = Thresholds(sag_pu=0.85, swell_pu=1.125)
    with MonitorWriter(site.directory) as writer:
        writer.set_thresholds(site.monitor.thresholds)

    run_command("pqd-agent", "report", tmp_path / "r.html", "--site", "mg3")

    pages = [site.get(path).text for path in ("/", "/events/1", "/trends", "/report")]
    for html in *pages, (tmp_path / "r.html").read_text():
        assert ("0.85 and 1.125 pu" in html, "0.90 and 1.10 pu" in html) == (True, False)


def test_every_list_names_the_circuit_the_source_and_the_warnings(empty_site):
    writer, start = empty_site.writer, datetime.now(UTC) - timedelta(hours=1)
    for index, name in enumerate(["North 11 kV", "South 132 kV"]):
        circuit = writer.resolve_circuit(name, name)
        origin = {"circuit_name": name, "source": f"/relays/r{index}.cfg", "warnings": (f"=Clipped {index}",)}
        sag = build_sag(index + 1, start, circuit=circuit, **origin)
        writer.store_output(MonitorOutput([sag, build_trend(start, circuit=circuit)]))

    texts = [empty_site.get_text(path) for path in ("/", "/events", "/events/2", "/report", "/v1/events.csv")]

    for text in *texts, run_command("pqd-agent", "events", "--site", "mg3").stdout:
        assert [part for part in ("South 132 kV", "r1.cfg", "Clipped 1") if part not in text] == []
    assert re.search("Trends of North 11 kV.*Trends of South 132 kV", empty_site.get_text("/report"))
    assert "'=Clipped 0" in texts[-1]


def test_earlier_and_later_follow_the_time(empty_site):
    hours = {1: 2, 2: 0, 3: 3, 4: 1}
    empty_site.writer.store_output(
        MonitorOutput([build_sag(key, NOON + timedelta(hours=hours[key])) for key in hours])
    )

    links = [
        re.findall(r'/(\d)\?[^"]*">(Earlier|Later)', empty_site.get(f"/events/{key}").text)
        for key in (1, 2, 3)
    ]

    assert links == [[("4", "Earlier"), ("3", "Later")], [("4", "Later")], [("1", "Earlier")]]


def test_summary_without_events_separates_its_sentences(empty_site):
    now = datetime.now(UTC)
    empty_site.writer.store_output(MonitorOutput([CoverageInterval(now - timedelta(days=2), now, False)]))

    assert "No events. Recording" in empty_site.get_text("/")


def test_paused_csv_download_holds_no_read_transaction(empty_site):
    empty_site.writer.store_output(
        MonitorOutput([build_sag(key, NOON, source="x" * 4000) for key in range(1, 5001)])
    )

    with empty_site.stream("GET", "/v1/events.csv") as response:
        chunks = response.iter_bytes(4096)
        next(chunks)
        empty_site.writer.store_output(MonitorOutput([build_sag(5001, NOON)]))
        with closing(sqlite3.connect(empty_site.directory / "monitor.db", timeout=10)) as database:
            assert database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone() == (0, 0, 0)


def test_cancelled_csv_download_closes_its_database_connection(empty_site, monkeypatch):
    empty_site.writer.store_output(
        MonitorOutput([build_sag(key, NOON, source="x" * 4000) for key in range(1, 5001)])
    )
    readers, closed, exported_ids = [], [], []
    iter_events, close = EventRepository.iter_events, MonitorDatabase.close

    def record_events(repository, event_filter):
        readers.append(repository)
        for event in iter_events(repository, event_filter):
            exported_ids.append(event.id)
            yield event

    monkeypatch.setattr(EventRepository, "iter_events", record_events)
    monkeypatch.setattr(MonitorDatabase, "close", lambda self: (close(self), closed.append(self.events)))

    with empty_site.stream("GET", "/v1/events.csv") as response:
        next(response.iter_bytes(4096))

    wait_until(lambda: readers[0] in closed)
    assert len(exported_ids) < 5000


def test_withdrawn_gap_is_printed_as_withdrawn_and_not_as_ended(capsys):
    gap = Event(7, "gap", 0, ("A",), 5, 0, None, withdrawn=True)

    print_event(gap, as_json=False)
    print_event(gap, as_json=True)

    text, json_line = capsys.readouterr().out.splitlines()
    assert text == "5.000 s  #7 gap was withdrawn: the samples were late, not lost"
    assert json.loads(json_line)["withdrawn"] is True


def test_label_on_one_cycle_keeps_the_class_and_the_note_of_the_event(site):
    site.post("/v1/events/1/labels", json={"note": "motor start"})
    site.post("/v1/events/1/labels", json={"label": "Notch", "cycles": ["A8"], "note": "one notch"})

    row = next(csv.DictReader(site.get("/v1/events.csv").text.splitlines()))

    assert (row["operator_label"], row["note"]) == ("Sag", "motor start | one notch")
    assert "Sag confirmed Note: motor start | one notch" in site.get_text("/report")
    assert "Your label Sag" in site.get_text("/events/1")


def test_undo_deletes_its_own_label_once(site):
    first, second = (site.post("/v1/events/1/labels", json={"note": note}).json() for note in "ab")

    responses = [site.delete(f"/v1/labels/{first['id']}").json()["deleted"] for _ in range(2)]

    assert responses == [True, False]
    assert site.json("/v1/labels")["labels"] == [{key: second[key] for key in second if key != "message"}]
    assert site.patch(f"/v1/labels/{first['id']}", json={"note": "c"}).status_code == 404
    assert site.delete("/v1/events/1/labels").json()["id"] == second["id"]


def test_ending_the_silence_of_one_circuit_leaves_the_others(empty_site):
    for circuit in None, 0, 1, 2:
        empty_site.post("/v1/silences", json={"kind": "sag", "length": "1h", "circuit": circuit})

    for query, expected in ("circuit=0", [None, 1, 2]), ("circuit=null", [1, 2]), ("", []):
        empty_site.delete(f"/v1/silences/sag?{query}")
        assert [silence["circuit"] for silence in empty_site.json("/v1/silences")["silences"]] == expected


def test_recordings_report_holds_few_captures_and_keeps_the_most_severe(tmp_path, monkeypatch):
    monkeypatch.setattr(reports, "MAX_REPORT_WAVEFORMS", 2)
    steps = [(start_s, start_s + 0.1, {2: 0.2, 11: 0.3}.get(start_s, 0.8), "A") for start_s in range(1, 21)]
    np.save(tmp_path / "a.npy", make_sine(21, rate_hz=3200, phases=1, steps=steps).values)
    report, capture_counts = reports.RecordingsReport(), []

    def analyze(on_output):
        def count_captures(output):
            on_output(output)
            capture_counts.append(len(on_output.__self__.captures))

        options = SignalOptions(rate=3200)
        return analyze_recording(
            tmp_path / "a.npy", get_classifier(), options, captures=True, on_output=count_captures
        )

    report.add_recording("a.npy", analyze)

    assert (list(report.recordings[0].data.captures), max(capture_counts) <= 5) == ([2, 11], True)


def test_pages_say_that_updates_are_left_out_or_that_the_personalized_model_was_rejected(site):
    site.post("/v1/events/1/labels")
    client = replace(
        site.status.client, can_train=True, state=FederationState.JOINED, note="", exclusion=None
    )
    site.status = replace(site.status, client=client)
    assert "next round trains on your labels" in site.get_text("/labels")

    client = replace(client, exclusion="Its updates are left out.", note="Its copy was rejected.")
    site.status = replace(site.status, client=client)

    for text in map(site.get_text, ("/", "/labels", "/events/1")):
        assert ("updates are left out" in text, "copy was rejected" in text) == (True, True)
        assert ("trains on your labels" in text, "fine-tunes a local copy" in text) == (False, False)
