"""HTML reports, event ranking and trend series."""

import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from pqd_agent import standards
from pqd_agent.analysis import analyze_recording
from pqd_agent.learning.operator_labels import OperatorLabels
from pqd_agent.monitor.events import Event
from pqd_agent.monitor.measurements.aggregation import INTERVAL_S, Trend
from pqd_agent.monitor.records import MonitorOutput
from pqd_agent.monitor.thresholds import Thresholds
from pqd_agent.reports.html import RecordingsReport, render_site_report
from pqd_agent.reports.period import Extremes, Period
from pqd_agent.signal_options import SignalOptions
from pqd_agent.storage.events import EventFilter
from pqd_agent.storage.monitor_writer import MonitorWriter
from pqd_lab.testing.recording_writers import encode_comtrade, save_record
from pqd_shared.events import describe_magnitude
from pqd_shared.limits import MAX_REPORT_EVENTS
from pqd_shared.web.charts import build_time_axis
from support.machine import parse_json_lines, run_command
from support.pages import extract_text, record_site
from support.recordings import make_three_phases
from support.waves import get_classifier

START = datetime(2026, 1, 1, tzinfo=UTC)


def build_trend(number, phases=3, lowest_pu=0.99, thd=0.02):
    by_phase = [[1.0] * (phases - 1) + [value] for value in (lowest_pu, 1.0, 1.01)] + [[thd] * phases]
    start_s = number * INTERVAL_S
    return Trend(0, start_s, START + timedelta(seconds=start_s), INTERVAL_S, *by_phase, None, 49.9, 50, 50.1)


def assert_self_contained(html):
    assert not re.search(r"<script|token|\bsrc=|@import|href=\"(?!#|data:)|url\((?!#)", html)


def test_analyze_writes_one_report_that_lists_unreadable_recordings(tmp_path):
    sag = save_record(tmp_path / "feeder7.cfg", *encode_comtrade(make_three_phases(sag=(0.3, 0.5, 0.4))))
    quiet = save_record(tmp_path / "quiet.cfg", *encode_comtrade(make_three_phases()))

    result = run_command(
        "pqd-agent", "analyze", sag, "lost.cfg", quiet, "--report", tmp_path / "r.html", "--json"
    )

    html = (tmp_path / "r.html").read_text()
    assert (result.returncode, len(parse_json_lines(result.stdout, "event"))) == (2, 1)
    assert parse_json_lines(result.stdout)[-1] == {"type": "report", "path": str(tmp_path / "r.html")}
    assert re.search(
        "Not analysed: lost.cfg: No such.* in feeder7.cfg .* Yes: 1 event .* in quiet.cfg .* No: ",
        extract_text(html),
    )
    assert "The waveform of phase A around the sag" in html
    assert_self_contained(html)


def test_report_summary_marks_only_complete_recordings_as_compliant(tmp_path):
    report, gapped = RecordingsReport(), make_three_phases()
    gapped[1000:2000] = np.nan
    for name, volts in (
        ("truncated", make_three_phases(sag=(0.8, 1, 0.8))),
        ("gapped", gapped),
        ("complete", make_three_phases()),
    ):
        np.save(path := tmp_path / f"{name}.npy", volts)
        analysis = analyze_recording(path, get_classifier(), SignalOptions(rate=4000))
        report.add_recording(path.name, lambda _, analysis=analysis: analysis)

    summary = extract_text(report.render_html()).partition("Power quality in truncated.npy")[0]

    assert re.search("truncated.npy Undecided.* gapped.npy Not between.* complete.npy No: nothing", summary)


def test_severity_ranks_interruptions_first_then_distance_from_the_curve(tmp_path):
    ranked = [
        ("interruption", 0.05, 3600),
        ("interruption", 0, 0.5),
        ("sag", 0.2, 0.1),
        ("swell", 1.4, 0.1),
        ("sag", 0.85, 30),
        ("sag", 0.71, 0.4),
        ("sag", 0.3, 0.01),
        ("harmonics", 0.1, 9000),
        ("flicker", 0.01, 5),
    ]
    events = [
        Event(
            n, kind, 0, ("A",), 0, s, START, magnitude_pu=pu, itic=standards.evaluate_itic(kind, pu, s, False)
        )
        for n, (kind, pu, s) in enumerate(ranked[::-1], 1)
    ]
    with MonitorWriter(tmp_path) as writer:
        writer.store_output(MonitorOutput(events))

        assert writer.statistics.get_most_severe_events(EventFilter(), 20) == events[::-1]


@pytest.mark.parametrize(
    ("days", "names"),
    [(1, "1 Jan|03:00|06:00"), (90, "1 Jan|15 Jan|29 Jan"), (365, "2026|Mar|May"), (5000, "2026|2028|2030")],
)
def test_a_time_axis_is_marked_at_round_times(days, names):
    ticks = build_time_axis(START, START + timedelta(days=days)).ticks

    assert ("|".join(name for _, name in ticks[:3]), len(ticks) <= 9) == (names, True)


@pytest.mark.parametrize(
    ("kind", "magnitude_pu", "quantity", "without_nominal", "with_nominal"),
    [
        ("sag", 0.3, "residual voltage", "30.0 %", "30.0 % (69.0 V)"),
        ("swell", 1.2, "maximum voltage", "120.0 %", "120.0 % (276.0 V)"),
        ("transient", 0.3, "peak deviation", "30.0 %", "30.0 % (97.6 V)"),
        ("notch", 0.2, "notch depth", "20.0 %", "20.0 % (65.1 V)"),
        ("frequency", 0.94, "frequency", "94.0 % of nominal", "47.00 Hz"),
        ("harmonics", 0.12, "THD", "12.0 %", "12.0 %"),
    ],
)
def test_magnitude_has_its_quantity_and_unit(kind, magnitude_pu, quantity, without_nominal, with_nominal):
    assert describe_magnitude(kind, magnitude_pu) == (quantity, without_nominal)
    assert describe_magnitude(kind, magnitude_pu, 230, 50) == (quantity, with_nominal)


def test_a_report_never_replaces_a_recording(tmp_path):
    record = save_record(tmp_path / "a.cfg", *encode_comtrade(make_three_phases()))
    before = record.read_bytes()

    result = run_command("pqd-agent", "analyze", "--report", record, record)

    assert (result.returncode, ".html" in result.stderr, record.read_bytes()) == (2, True, before)


def test_long_recording_has_trend_charts_and_reports_progress(tmp_path):
    read_s, report = [], RecordingsReport()
    record = save_record(tmp_path / "a.cfg", *encode_comtrade(make_three_phases()))
    analysis = analyze_recording(record, get_classifier(), on_progress=read_s.append)
    trends = [build_trend(0), build_trend(1, lowest_pu=0.7), build_trend(2)]

    output = MonitorOutput([*analysis.output.exclude_records(Trend), *trends])

    report.add_recording("a.cfg", lambda _: replace(analysis, output=output))

    assert read_s[-1] == pytest.approx(1)
    assert re.search("0.700 to 1.010 pu.*Minutes from the first sample", extract_text(report.render_html()))


def test_site_report_contains_only_its_period(home, tmp_path):
    record_site(home / "sites" / "mg3", origin=START)
    period = "--since", "2026-01-01T00:00:01Z", "--until", "2026-01-01T00:00:05Z"

    run_command("pqd-agent", "report", tmp_path / "r.html", "--site", "mg3", *period)

    html = (tmp_path / "r.html").read_text()
    assert re.findall(r"(?:Sag|Swell) #\d", html) == ["Swell #2", "Sag #3"]
    assert re.search(r"available for (49\.\d|50\.0) % of the 4.00 s", extract_text(html))
    assert_self_contained(html)


def test_report_over_the_event_limit_keeps_the_most_severe(tmp_path):
    events = [
        Event(n, "sag", 0, ("A",), n, 0.1, START, magnitude_pu=0.8, itic=("within", "outside")[n == 555])
        for n in range(1, 601)
    ]
    with MonitorWriter(tmp_path) as writer:
        writer.store_output(MonitorOutput(events))
        html = render_site_report(
            "mg3", Period(writer, START, START + timedelta(days=1)), OperatorLabels(), Thresholds()
        )

    assert (html.count("Sag #"), "Sag #555" in html) == (MAX_REPORT_EVENTS, True)
    assert "the 500 most severe of 600" in html


def test_downsampled_trends_keep_extremes_and_gaps(tmp_path):
    trends = [
        build_trend(number, phases=1 if number < 500 else 3) for number in range(4000) if number // 500 != 4
    ]
    trends[777], trends[-1] = build_trend(777, lowest_pu=0.3), build_trend(3999, thd=0.09)
    with MonitorWriter(tmp_path) as writer:
        writer.store_output(MonitorOutput(trends))

        series = Period(writer, START, START + timedelta(days=30)).get_trend_series(0)
        assert writer.trends.list_trends(START, START + timedelta(days=30)) == trends

    assert (len(series.middle_s) <= 200, series.mean_pu.shape[1]) == (True, 3)
    assert Extremes.from_series(series) == Extremes(0.3, 49.9, 1.01, 50.1, 0.09, None)
    assert np.isnan(series.mean_pu[:, 0]).mean() == pytest.approx(1 / 8, abs=0.01)
