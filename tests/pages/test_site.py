"""A site's pages and API."""

import io
import re
from datetime import UTC, datetime, timedelta, timezone
from zipfile import ZipFile

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pqd_agent.monitor.events import Event
from pqd_agent.monitor.records import CoverageInterval, MonitorOutput
from pqd_agent.signals import SampleBlock
from pqd_agent.storage.monitor_writer import MonitorWriter
from pqd_shared.events import EventKind
from pqd_shared.synthesis.stream.disturbances import Disturbance
from pqd_shared.synthesis.stream.simulator import VoltageSimulator
from pqd_shared.tables.window_files import read_data_directory
from support.pages import record_site, serve_site
from support.waves import make_sine


def list_event_ids(site, query):
    return [event["id"] for event in site.json(f"/v1/events?{query}")["events"]]


def test_overview_summarizes_itic_compliance(site):
    text = site.get_text("/")

    assert "Yes: 1 event outside the ITIC curve, in the no-damage region" in text
    assert "Most severe: sag on V1, residual voltage 50.0 % (115.0 V) for 210 ms" in text
    assert "3 events in all: sag 2, swell 1." in text


@pytest.mark.parametrize(
    ("covered_h", "triggered", "expected"),
    [
        (0, False, "Not known: nothing was recorded"),
        (6, False, "Not while the site was recording"),
        (30, False, "No: nothing outside the ITIC curve"),
        (1, True, "Not in the relay’s records"),
    ],
)
def test_period_without_events_is_compliant_only_with_full_availability(home, covered_h, triggered, expected):
    now = datetime.now(UTC)
    with serve_site(home / "sites" / "mg3") as site, MonitorWriter(site.directory) as writer:
        coverage = [CoverageInterval(now - timedelta(hours=covered_h), now, triggered)] * bool(covered_h)
        writer.store_output(MonitorOutput(coverage))

        assert expected in site.get_text("/")
        assert expected in site.get_text("/report")


def test_period_is_undecided_if_a_sag_has_no_recorded_end(home):
    now = datetime.now(UTC)
    sags = [
        Event(1, "sag", 0, ("A",), 0, 0.4, now, magnitude_pu=0.71, itic="within"),
        Event(2, "sag", 0, ("A",), 0, 0.1, now, True, True, magnitude_pu=0.85, itic="undecided"),
    ]
    with serve_site(home / "sites" / "mg3") as site, MonitorWriter(site.directory) as writer:
        writer.store_output(MonitorOutput([*sags, CoverageInterval(now - timedelta(hours=30), now, False)]))

        text = site.get_text("/")
        assert "Undecided: the end of an event has not been recorded" in text
        assert "Most severe: sag on A, residual voltage 85.0 %" in text


def test_empty_pages_show_a_hint(home):
    hints = {
        "/": "pqd-agent start --site mg3 --source demo",
        "/events": "shows whether the site is recording",
        "/trends": "Choose a longer period",
        "/labels": "confirm or correct its class",
    }
    with serve_site(home / "sites" / "mg3") as site:
        assert [path for path, text in hints.items() if text not in site.get_text(path)] == []


def test_events_are_filtered_and_paged_alike_in_json_in_csv_and_on_the_page(site):
    expected = {"": [3, 2, 1], "kind=sag": [3, 1], "kind=sag&kind=swell&phase=b": [3, 2], "itic=outside": [1]}
    expected |= {"label=Swell": [2], "min-duration=0.15": [1], "since=30m": [], "until=2h": []}

    for query, expected_ids in expected.items():
        rows = site.get(f"/v1/events.csv?{query}").text.splitlines()[1:]
        text = site.get_text(f"/events?{query}")
        assert (
            list_event_ids(site, query) == expected_ids == [int(row.split(",")[0]) for row in reversed(rows)]
        )
        assert [number for number in (3, 2, 1) if f"#{number}" in text] == expected_ids
    assert (
        list_event_ids(site, "limit=2"),
        list_event_ids(site, "limit=2&page=2"),
        list_event_ids(site, "page=9"),
    ) == ([3, 2], [1], [])


def test_invalid_request_gets_a_message_with_the_cause(site):
    cases = [
        (site.get("/v1/events?kind=dip"), 400, "sag, swell"),
        (site.get("/v1/events?since=soon"), 400, "12h"),
        (site.get("/v1/events?since=99999999w"), 400, "not a time"),
        (site.get("/v1/events?limit=1001"), 400, "1,000"),
        (site.get("/v1/events?circuit=nan"), 400, "circuit"),
        (site.get("/v1/events?circuit=1.5"), 400, "whole number"),
        (site.get("/v1/trends?since=1h&until=2h"), 400, "begin before it ends"),
        (site.get("/trends?until=0001-01-03"), 400, "year"),
        (site.get(f"/v1/events/{10**30}"), 404, "no event"),
        (site.get("/nowhere"), 404, "/nowhere"),
        (site.post("/v1/events/1/labels", content="{"), 400, "JSON"),
        (site.post("/v1/events/1/labels", json={"class": "Sag"}), 400, "class"),
        (site.post("/v1/events/1/labels", json={"cycles": []}), 400, "No cycle is chosen"),
        (site.delete("/v1/events/1/labels"), 404, "no label"),
        (site.post("/v1/silences", json={"kind": "sag", "length": "32d"}), 400, "31 days"),
        (site.post("/v1/classify", json=[[1, 2]]), 400, "100"),
    ]

    for response, status, cause in cases:
        assert (response.status_code, cause in response.json()["error"]) == (status, True), response.text


def test_a_correction_shows_wherever_its_event_does_and_exports_as_a_data_directory(site, tmp_path):
    label = site.post("/v1/events/1/labels", json={"label": "Interruption", "cycles": ["7-9"]}).json()
    site.post("/v1/events/2/labels")

    assert (label["cycles"], label["agreeing"]) == (["A7", "A8", "A9"], 0)
    assert "agrees on 0 of 3" in site.get_text("/labels")
    site.post("/v1/events/1/labels", json={"label": "Interruption"})
    assert site.json("/v1/events/1")["operator_label"] == "Interruption"
    assert "Interruption corrected" in site.get_text("/events")
    assert "Swell confirmed" in site.get_text("/events")
    ZipFile(io.BytesIO(site.get("/v1/labels.zip").content)).extractall(tmp_path / "data")
    assert sorted(path.name for path in (tmp_path / "data").iterdir()) == ["Interruption.csv", "Swell.csv"]
    assert len(read_data_directory(tmp_path / "data")) == sum(
        row["windows"] for row in site.json("/v1/labels")["labels"]
    )


@pytest.mark.parametrize("phases", [1, 3])
def test_every_event_kind_has_a_page_and_all_but_gaps_accept_labels(home, phases):
    directory, simulator = home / "sites" / "mg3", VoltageSimulator(phases=phases)
    all_phases = tuple(range(phases))
    disturbances = [
        Disturbance("interruption", 1, 0.2, 0, all_phases),
        Disturbance("transient", 2, 0.001, 0.8, all_phases),
        Disturbance("harmonics", 3, 1.5, 0.2, all_phases),
        Disturbance("frequency", 6, 3, 1.1, all_phases),
        Disturbance("swell", 10.8, 5, 1.3, all_phases),
    ]
    monitor = record_site(
        directory, SampleBlock(simulator.generate_samples(11, disturbances), simulator.rate_hz, 0)
    )
    with serve_site(directory, monitor) as site, MonitorWriter(directory) as writer:
        writer.resume_monitoring(datetime.now(UTC), phases)
        events = site.json("/v1/events")["events"]

        assert {"gap", *(item.kind for item in disturbances)} <= {event["kind"] for event in events}
        for event in events:
            text = site.get_text(f"/events/{event['id']}")
            assert "None" not in text
            assert ("No samples arrived" if event["kind"] == "gap" else "Is the class right?") in text
            response = site.post(f"/v1/events/{event['id']}/labels", json={"label": "Notch"})
            assert response.status_code == (400 if event["kind"] == "gap" else 201), (event, response.text)
        assert all("None" not in site.get_text(path) for path in ("/", "/events", "/trends", "/report"))


def test_times_are_formatted_and_parsed_in_the_site_timezone(home):
    directory, origin = (
        home / "sites" / "mg3",
        datetime(2026, 3, 1, 12, tzinfo=timezone(timedelta(hours=5.75))),
    )
    record_site(directory, make_sine(1, steps=[(0.5, 0.7, 0.5, "A")]), origin=origin)

    with serve_site(directory) as site:
        assert "2026-03-01 12:00:00.510 UTC+05:45" in site.get_text("/events")
        assert (
            list_event_ids(site, "since=2026-03-01T11:59"),
            list_event_ids(site, "since=2026-03-01T12:01"),
        ) == ([1], [])
        assert list_event_ids(site, "since=2026-03-01T07:14+01:00&until=2026-03-01T07:16+01:00") == [1]
        assert 'value="2026-03-01T11:45"' in site.get("/events?since=2026-03-01T06:00Z").text


def test_the_itic_chart_of_many_events_stays_small_and_counts_every_one(home):
    now = datetime.now(UTC)
    sags = [
        Event(
            n, "sag", 0, ("A",), 0, 0.1 + n / 1e5, now, magnitude_pu=0.7, itic=("within", "outside")[n == 7]
        )
        for n in range(1, 2001)
    ]
    with serve_site(home / "sites" / "mg3") as site, MonitorWriter(site.directory) as writer:
        writer.store_output(MonitorOutput(sags))

        for html in site.get("/events").text, site.get("/events?kind=sag").text:
            assert "1 of 2,000 events outside" in html
            assert "<title>Event 7: sag, 70 % of nominal for 100 ms</title>" in html
            assert html.count("<title>Event") < 5


def test_live_readings_trends_and_metrics_give_what_was_measured(site):
    site.post("/v1/silences", json={"kind": "flicker", "length": "1h"})

    [now], trends = site.json("/v1/live")["circuits"], site.json("/v1/trends")
    metrics = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(site.get("/metrics").text)
        for sample in family.samples
    }

    assert now["rms_v"] == pytest.approx([230] * 3, abs=0.5)
    assert min(trend["rms_min_pu"][0] for trend in trends["trends"]) == pytest.approx(0.5, abs=0.01)
    assert (trends["heard_s"], trends["length_s"]) == (pytest.approx(3, abs=0.1), 86_400)
    assert [metrics["pqd_events_total", kind] for kind in EventKind] == [2, 1] + [0] * (len(EventKind) - 2)
    assert metrics["pqd_events_outside_itic_total", "sag"] == metrics["pqd_silenced", "flicker"] == 1
    assert metrics["pqd_rms_pu", "0", "B"] == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("changes", [{"state": "silent"}, {"storing": False}])
def test_healthz_fails_on_source_timeout_or_storage_error(site, changes):
    vars(site.monitor).update(changes)

    assert (site.get("/healthz").status_code, site.get("/healthz").json()) == (503, {"ok": False})


def test_period_with_a_storm_is_undecided_and_the_storm_page_gives_causes(home):
    now = datetime.now(UTC)
    storm = Event(1, "storm", 0, ("A",), 0, 2, now - timedelta(hours=1), magnitude_pu=1.5)

    with serve_site(home / "sites" / "mg3") as site, MonitorWriter(site.directory) as writer:
        writer.store_output(MonitorOutput([storm, CoverageInterval(now - timedelta(days=2), now, False)]))

        assert "Undecided: the events in a storm were not assessed" in site.get_text("/")
        assert "floating or loose input" in site.get_text("/events/1")


def test_events_show_channel_names_volts_hertz_and_the_itic_region(home):
    directory, simulator = home / "sites" / "mg3", VoltageSimulator(phases=3)
    disturbances = [Disturbance("swell", 1, 0.2, 1.5, (0,)), Disturbance("frequency", 2, 3, 0.94, (0, 1, 2))]
    block = SampleBlock(simulator.generate_samples(6, disturbances), simulator.rate_hz, 0)
    record_site(directory, block, channels=("UAB", "UBC", "UCA"))

    with serve_site(directory) as site:
        assert "outside the ITIC curve, in the prohibited region" in site.get_text("/")
        for text in map(site.get_text, ("/", "/events", "/report")):
            assert re.search(
                r"UAB \d+ ms maximum voltage 1[45]\d\.\d % \(34\d\.\d V\) prohibited region", text
            )
            assert re.search(r"UAB, UBC, UCA [\d.]+ s frequency (46\.9|47\.0)\d Hz", text)
