"""Labels and silences, through functions and through the CLI."""

from datetime import timedelta

import numpy as np
import pytest
import time_machine
from typer.testing import CliRunner

from pqd_agent.alarms.silences import add_silence, is_silenced
from pqd_agent.cli import app
from pqd_agent.learning.labels import add_label, delete_label, list_event_cycles
from pqd_agent.learning.training_data import DataSources, load_corrections
from pqd_agent.storage.monitor_writer import MonitorWriter
from pqd_agent.storage.site_store import SiteStore
from pqd_shared.errors import InputError
from pqd_shared.model.classes import CLASSES
from pqd_shared.tables.window_files import read_data_directory
from support.machine import parse_json_lines, run_command
from support.pages import record_site
from support.waves import make_sine


@pytest.fixture
def database(home):
    record_site(home / "sites" / "mg3")
    with MonitorWriter(home / "sites" / "mg3") as database:
        yield database


@pytest.fixture
def store(home, database):
    with SiteStore(home / "sites" / "mg3") as store:
        yield store


@pytest.fixture
def label_event(database, store):
    return lambda event_id, *arguments: add_label(
        store, database.events.get_event(event_id), database.captures.get_captures(event_id), *arguments
    )


def list_correction_classes(store):
    return [CLASSES[label] for label in load_corrections(store).labels]


@pytest.mark.parametrize("start_s", [0.5, 0.504, 0.509, 0.513, 0.517])
def test_by_default_a_label_goes_only_to_cycles_that_the_event_fills(home, start_s):
    record_site(home / "sites" / "mg3", make_sine(1, steps=[(start_s, start_s + 0.1, 0.5, "B")]))

    with MonitorWriter(home / "sites" / "mg3") as database:
        preselected = [
            cycle
            for cycle in list_event_cycles(database.events.get_event(1), database.captures.get_captures(1))
            if cycle.in_event
        ]

    assert len(preselected) >= 4
    assert {cycle.phase for cycle in preselected} == {"B"}
    assert max(np.sqrt(2 * np.mean(cycle.window**2)) for cycle in preselected) < 0.65


def test_a_later_label_owns_its_cycles_until_it_is_deleted(store, label_event):
    label_event(1, "Sag", ["7-10"])
    first = load_corrections(store).windows

    later = label_event(1, "notch", ["A9-10", "bc9"])
    assert list_correction_classes(store) == ["Sag"] * 2 + ["Notch"] * 4

    delete_label(store, later.id)
    assert list_correction_classes(store) == ["Sag"] * 4
    assert np.array_equal(load_corrections(store).windows, first)


def test_a_label_is_in_the_next_rounds_windows_even_once_its_waveform_is_evicted(
    database, store, label_event
):
    sources = DataSources(None)
    created = label_event(1, "Interruption")
    with database.db:
        database.db.execute("DELETE FROM captures")

    sources.reload_labels(store)

    windows = sources.current.sample_training_set(0)
    labelled_rows = {row.tobytes() for row in created.windows}
    is_labelled = np.array([row.tobytes() in labelled_rows for row in windows.windows])
    assert set(windows.labels[is_labelled]) == {CLASSES.index("Interruption")}
    assert {row.tobytes() for row in windows.windows[is_labelled]} == labelled_rows
    assert (is_labelled.mean(), len(set(windows.labels))) == (0.25, len(CLASSES))
    with pytest.raises(InputError, match="no stored waveform"):
        label_event(1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["Dip"], "Pure_Sinusoidal, Sag"),
        (["Sag", ["7", "99"]], "which has A0 to C"),
        (["Sag", ["9-7"]], "'9-7'"),
        (["Sag", None, "x" * 501], "500 characters"),
    ],
)
def test_a_bad_label_is_refused_and_stores_nothing(store, label_event, arguments, cause):
    with pytest.raises(InputError, match=cause):
        label_event(1, *arguments)

    assert list_correction_classes(store) == []


def test_a_silence_covers_later_events_of_its_kind_until_it_ends_by_itself(database, store):
    created = add_silence(store, "sag", None, timedelta(hours=1), after_event=1)

    assert [is_silenced(store, event) for event in database.events.list_events()] == [False, False, True]
    with time_machine.travel(created.until + 1):
        assert not is_silenced(store, database.events.get_event(3))


def test_cli_labels_lists_exports_undoes_and_silences(database, tmp_path):
    def run_agent(command, *arguments):
        result = CliRunner().invoke(app, [command, "--site", "mg3", *map(str, arguments)])
        assert result.exit_code == 0, result.exception
        return result.stdout

    [created] = parse_json_lines(
        run_agent("label", 1, "Notch", "--cycles", "7-9", "--note", "a\x1b[2Jb", "--json")
    )
    output = run_agent("label", 1)
    run_agent("label", "--export", tmp_path / "data")

    assert (created["cycles"], created["agreeing"]) == (["A7", "A8", "A9"], 0)
    assert all(text in output for text in ("Sag *", "on 0 of 3", r"a\x1b[2Jb"))
    assert read_data_directory(tmp_path / "data").labels.tolist() == [CLASSES.index("Notch")] * 3
    assert "(yours)" not in run_agent("events")
    run_agent("label", 1, "Notch")
    assert "Notch (yours)" in run_agent("events")
    assert (
        parse_json_lines(run_agent("label", "--id", created["id"], "--note", "drive", "--json"))[0]["note"]
        == "drive"
    )
    assert "No longer labelled: 3 cycles" in run_agent("label", "--id", created["id"], "--undo")
    assert "as Notch" in run_agent("label", 1, "--undo")
    run_agent("silence", "flicker", "--for", "8h")
    assert "flicker are silenced" in run_agent("silence", "flicker", "--off", "--circuit", 1)
    assert "flicker until" in run_agent("status")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([1, "Sag", "--undo"], "Give one"), (["--confirm"], "which event"), ([9, "--undo"], "no event 9")],
)
def test_the_label_command_reports_invalid_arguments(database, arguments, cause):
    failed = run_command("pqd-agent", "label", "--site", "mg3", *arguments)

    assert (failed.returncode, cause in failed.stderr, failed.stderr.count("\n")) == (2, True, 1)
