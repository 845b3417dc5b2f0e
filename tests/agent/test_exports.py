"""Captures as COMTRADE, and events as CSV."""

import csv
import io
from dataclasses import replace
from datetime import datetime, timedelta, timezone

import comtrade
import numpy as np
import pytest

from pqd_agent.analysis import analyze_recording
from pqd_agent.formats.comtrade.writer import export_comtrade
from pqd_agent.reports.csv import COLUMNS, iter_csv_chunks
from pqd_agent.storage.monitor_writer import MonitorWriter
from support.machine import parse_json_lines, run_command
from support.pages import record_site
from support.waves import get_classifier, make_sine

ORIGIN = datetime(2026, 3, 4, 12, tzinfo=timezone(timedelta(hours=-3.5)))
FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r\n=1", "a;=1", 'a";"=1', "a\n=1"]


def export_event(directory, block, **options):
    record_site(directory, block, origin=ORIGIN, **options)
    with MonitorWriter(directory) as database:
        event, captures = database.events.get_event(1), database.captures.get_captures(1)
    for name, content in export_comtrade("mg3", event, captures).items():
        (directory / name).write_bytes(content)
    return event, captures, directory / "mg3-event-1.cfg"


@pytest.mark.parametrize(
    ("level_pu", "phases", "rate_hz", "frequency_hz"),
    [(0.5, 3, 6400, 50), (1.3, 3, 4000, 50), (0.7, 1, 15_360, 60), (0.02, 3, 1000, 60)],
)
def test_export_opens_in_the_comtrade_library_and_gives_the_same_event(
    tmp_path, level_pu, phases, rate_hz, frequency_hz
):
    block = make_sine(1.2, rate_hz, frequency_hz, phases, steps=[(0.5, 0.7, level_pu, "A")])
    event, [capture], path = export_event(tmp_path, block, frequency_hz=frequency_hz)

    record = comtrade.load(str(path))
    [reanalyzed] = analyze_recording(path, get_classifier()).events

    assert (record.frequency, record.cfg.sample_rates[0][0]) == (frequency_hz, pytest.approx(rate_hz))
    assert np.abs(np.transpose(record.analog) - capture.volts).max() < 0.02
    assert record.trigger_timestamp == event.time.replace(tzinfo=None)
    assert (reanalyzed.kind, reanalyzed.phases, reanalyzed.label, reanalyzed.itic) == (
        event.kind,
        ("A",),
        event.label,
        event.itic,
    )
    assert reanalyzed.magnitude_pu == pytest.approx(event.magnitude_pu, abs=0.005)
    assert reanalyzed.duration_s == pytest.approx(event.duration_s, abs=0.5 / frequency_hz)
    assert abs((reanalyzed.time - event.time).total_seconds()) <= 0.5 / frequency_hz


def test_export_is_analyzed_against_the_site_nominal(tmp_path):
    block = make_sine(1.2, steps=[(0, 0.5, 1.06, "ABC"), (0.5, 0.7, 1.13, "ABC")])
    event, _, path = export_event(tmp_path, block)

    [reanalyzed] = analyze_recording(path, get_classifier()).events

    assert (event.kind, reanalyzed.kind, reanalyzed.magnitude_pu) == (
        "swell",
        "swell",
        pytest.approx(1.13, abs=0.005),
    )


def test_long_event_is_exported_as_two_records(home, tmp_path):
    record_site(home / "sites" / "mg3", make_sine(4, steps=[(0.5, 3.5, 0.6, "C")]))

    exports = parse_json_lines(
        run_command("pqd-agent", "capture", 1, "--site", "mg3", "--out", tmp_path, "--json").stdout
    )
    paths = [line["path"] for line in exports]
    onset, end = parse_json_lines(run_command("pqd-agent", "analyze", *paths, "--json").stdout, "event")

    assert [(e["kind"], e["phases"], e["open"]) for e in (onset, end)] == [
        ("sag", ["C"], True),
        ("sag", ["C"], False),
    ]
    assert onset["magnitude_pu"] == end["magnitude_pu"] == pytest.approx(0.6, abs=0.005)


def test_channel_names_are_sanitized(tmp_path):
    names = ("=1+1,x\r\n2", "-2;@A1", "<b>Réseau</b>")
    *_, path = export_event(tmp_path, make_sine(1, steps=[(0.5, 0.7, 0.5, "A")]), channels=names)

    channels = comtrade.load(str(path), encoding="utf-8").cfg.analog_channels

    assert [channel.ccbm for channel in channels] == ["_1_1_x__2", "2__A1", "_b_Réseau_/b_"]


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_csv_text_is_never_a_formula_under_either_delimiter(delimiter):
    events = [dict.fromkeys(COLUMNS) | {"start_s": -1.5, "note": note} for note in FORMULAS]

    text = b"".join(iter_csv_chunks(events)).decode("utf-8-sig")

    rows = list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))
    cells = {cell.lstrip(' "') for row in rows for cell in row} - {"-1.5", ""}
    assert len(rows) == 1 + len(FORMULAS)
    assert [cell for cell in cells if cell[0] in "=+-@\t\r"] == []


def test_the_events_command_prints_every_event_as_csv(home):
    record_site(home / "sites" / "mg3")
    run_command("pqd-agent", "label", "--site", "mg3", 2, "--confirm", "--note", '=A1, "é"')

    text = run_command("pqd-agent", "events", "--site", "mg3", "--csv").stdout.removeprefix("\ufeff")

    assert [(row["kind"], row["phases"], row["note"]) for row in csv.DictReader(text.splitlines())] == [
        ("sag", "A", ""),
        ("swell", "B", '\'=A1, "é"'),
        ("sag", "BC", ""),
    ]


def test_export_marks_an_unknown_zone_as_not_applicable(tmp_path):
    event, captures, path = export_event(tmp_path, make_sine(1.2, steps=[(0.5, 0.7, 0.5, "A")]))

    files = export_comtrade("mg3", replace(event, time=event.time.replace(tzinfo=None)), captures)

    assert files[path.name].splitlines()[-2] == b"x,x"
