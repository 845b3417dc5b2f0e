"""A label for a whole event goes only to the cycles that measure as its class."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pqd_agent.analysis import analyze_recording
from pqd_agent.learning.cycle_selection import select_matching_windows
from pqd_agent.learning.labels import add_label, list_event_cycles, list_event_labels
from pqd_agent.learning.model_selection import ModelSelector
from pqd_agent.learning.training_data import SiteData, load_corrections
from pqd_agent.storage.monitor_database import MonitorDatabase
from pqd_agent.storage.site_store import _MIGRATIONS, DATABASE, SiteStore
from pqd_shared.errors import InputError
from pqd_shared.model.classes import CLASSES, HEALTHY
from pqd_shared.storage.database import open_database
from support.pages import record_site
from support.waves import get_classifier, make_sine

ANGLE = np.arange(100) * 2 * np.pi / 100


def compute_rms(windows):
    return np.sqrt(2 * np.square(windows).mean(axis=1))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(level_pu=st.floats(0.92, 1.08), phase=st.floats(0, 7), thd=st.floats(0, 0.03))
def test_healthy_window_matches_no_disturbed_class(level_pu, phase, thd):
    window = level_pu * (np.sin(ANGLE + phase) + thd * np.sin(5 * ANGLE))

    assert [name for name in CLASSES if select_matching_windows(window[None], name)[0]] == ["Pure_Sinusoidal"]


@pytest.mark.parametrize(
    ("label", "window"),
    [
        ("Sag", np.sin(ANGLE) * np.where(np.pi > ANGLE, 0.85, 1)),
        ("Swell", 1.3 * np.sin(ANGLE)),
        ("Interruption", 0 * ANGLE),
        ("Transient", np.sin(ANGLE) + 0.3 * (np.arange(100) == 40)),
        ("Flicker", np.sin(ANGLE) * (1 + 0.03 * np.sin(ANGLE / 6))),
        ("Sag_with_Harmonics", 0.5 * np.sin(ANGLE) + 0.06 * np.sin(3 * ANGLE)),
    ],
)
def test_disturbed_window_matches_its_class(label, window):
    assert select_matching_windows(np.array([window, np.sin(ANGLE)]), label).tolist() == [True, False]


def test_label_skips_the_healthy_and_the_de_energized_cycles_of_a_fault_that_trips(home):
    directory = home / "sites" / "mg3"
    record_site(directory, make_sine(1.2, steps=[(0.3, 0.5, 0.4, "A"), (0.5, 0.8, 0, "AB")]))

    with MonitorDatabase(directory) as database, SiteStore(directory) as store:
        event, captures = database.events.get_event(1), database.captures.get_captures(1)
        sag, interruption = (add_label(store, event, captures, name) for name in ("Sag", "Interruption"))

    assert (event.kind, event.phases) == ("sag", ("A", "B"))
    assert np.median(compute_rms(sag.windows)) == pytest.approx(0.4, abs=0.02)
    assert 9 <= len(sag.cycles) <= 13
    assert compute_rms(sag.windows).min() >= 0.1 > compute_rms(interruption.windows).max()
    assert compute_rms(sag.windows).max() < 0.9


def confirm_first_event(directory, block, label):
    record_site(directory, block)
    with MonitorDatabase(directory) as database, SiteStore(directory) as store:
        event = replace(database.events.get_event(1), label=label)
        return add_label(store, event, database.captures.get_captures(1))


@pytest.mark.parametrize(("label", "level_pu"), [("Flicker_with_Sag", 0.29), ("Flicker_with_Swell", 1.4)])
def test_confirm_selects_the_edge_cycles_if_flicker_stops_during_the_event(tmp_path, label, level_pu):
    block = make_sine(1, steps=[(0.31, 0.39, level_pu, "A")])
    time_s = np.arange(len(block.values)) / block.rate_hz
    block.values[:, 0] *= 1 + 0.05 * np.sin(2 * np.pi * 10 * time_s) * ((time_s < 0.31) | (time_s >= 0.39))

    rms_pu = compute_rms(confirm_first_event(tmp_path, block, label).windows)

    assert rms_pu == pytest.approx([np.sqrt((1 + level_pu**2) / 2)] * 2, abs=0.05)


def test_confirm_selects_only_the_edge_cycle_that_has_ringing(tmp_path):
    block = make_sine(1, steps=[(0.307, 0.395, 0.8, "A")])
    age_s = np.arange(64) / block.rate_hz
    block.values[1965:2029, 0] += 120 * np.exp(-age_s / 0.005) * np.cos(2 * np.pi * 900 * age_s)

    [window] = confirm_first_event(tmp_path, block, "Sag_with_Oscillatory_Transient").windows

    assert np.abs(np.fft.rfft(window)[2:]).argmax() + 2 == 900 / 50


@pytest.mark.parametrize(
    ("label", "level_pu"),
    [
        ("Sag", 0),
        ("Flicker_with_Sag", 0),
        ("Sag_with_Harmonics", 0.5),
        ("Sag_with_Oscillatory_Transient", 0.5),
    ],
)
def test_confirm_does_not_select_edge_cycles_for_an_amplitude_step_alone(tmp_path, label, level_pu):
    with pytest.raises(InputError, match=f"No cycle of event 1 measures as {label}"):
        confirm_first_event(tmp_path, make_sine(1, steps=[(0.306, 0.394, level_pu, "A")]), label)


def test_confirm_is_refused_if_no_cycle_measures_as_the_class(home):
    directory = home / "sites" / "mg3"
    record_site(directory)

    with MonitorDatabase(directory) as database, SiteStore(directory) as store:
        event = replace(database.events.get_event(1), label="Notch")
        with pytest.raises(InputError, match="No cycle of event 1 measures as Notch"):
            add_label(store, event, database.captures.get_captures(1))


def test_relay_record_preselects_neither_healthy_nor_de_energized_cycles(field):
    analysis = analyze_recording(field / "relay-vendors" / "3.cfg", get_classifier(), captures=True)
    [event] = [event for event in analysis.events if event.id == 1]

    cycles = list_event_cycles(
        event, [capture for capture in analysis.output.captures if capture.event_id == 1]
    )

    rms_pu = compute_rms(np.array([cycle.window for cycle in cycles if cycle.in_event]))
    assert (event.label, len(rms_pu)) == ("Sag", 12)  # Of the 171 cycles that it spans.
    assert 0.1 <= rms_pu.min() <= rms_pu.max() < 0.9


def test_confirming_the_relay_record_leaves_healthy_cycles_healthy(field, tmp_path):
    analysis = analyze_recording(field / "relay-vendors" / "3.cfg", get_classifier(), captures=True)
    [event] = [event for event in analysis.events if event.id == 1]
    captures = [capture for capture in analysis.output.captures if capture.event_id == 1]
    rng = np.random.default_rng(0)
    healthy = np.sin(ANGLE + rng.uniform(0, 7, (600, 1))) + rng.normal(0, 0.002, (600, 100))

    with SiteStore(tmp_path) as store:
        add_label(store, event, captures)
        selector = ModelSelector(store)
        if job := selector.select_model(SiteData(corrections=load_corrections(store))):
            selector.on_fine_tuned(job())

    assert selector.status_message == ""
    assert np.sum(selector.get_classifier().predict_labels(healthy.astype(np.float32)) != HEALTHY) == 0


def test_label_of_the_first_release_is_stored_whole_and_trains_only_on_matching_cycles(home):
    directory = home / "sites" / "mg3"
    record_site(directory)
    windows = np.outer([1, 0.4, 0.4, 0, 0], np.sin(ANGLE)).astype("<f4")
    cycles = json.dumps([f"A{number}" for number in range(5)])
    with closing(open_database(directory / DATABASE, _MIGRATIONS[:1])) as connection, connection:
        connection.execute(
            "INSERT INTO labels (event_id, label, cycles, windows, labelled_at) VALUES (1, 'Sag', ?, ?, 0)",
            (cycles, windows.tobytes()),
        )

    with MonitorDatabase(directory) as database, SiteStore(directory) as store:
        assert np.array_equal(load_corrections(store).windows, windows[1:3])
        assert np.array_equal(list_event_labels(store, 1)[0].windows, windows)
        # A cycle that the operator chooses now is trained on, whatever it measures as.
        add_label(store, database.events.get_event(1), database.captures.get_captures(1), "Notch", ["A0"])
        assert [CLASSES[label] for label in load_corrections(store).labels] == ["Sag", "Sag", "Notch"]
