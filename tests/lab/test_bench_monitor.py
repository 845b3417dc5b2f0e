"""Short, seeded forms of `pqd-lab bench monitor`."""

from dataclasses import replace
from importlib.util import find_spec

import pytest

from pqd_lab.bench import monitor as bench
from pqd_lab.bench import monitor_endurance
from pqd_lab.testing.monitor_trials import draw_trial, score_disturbances
from pqd_shared.model.classes import HEALTHY
from support.machine import parse_json_lines, run_command, skip_unless
from support.waves import get_classifier


def test_pretrained_model_classifies_healthy_field_windows_as_healthy(field):
    labels = get_classifier().predict_labels(
        bench.load_healthy_field_windows(field / "rte", get_classifier(), by_shape=True)
    )

    assert len(labels) > 1500
    assert (labels != HEALTHY).mean() <= 0.001


def test_realistic_healthy_supply_gives_no_events():
    assert monitor_endurance.find_false_events(get_classifier(), 300) == []


def test_events_match_injected_disturbances_of_every_kind():
    score = score_disturbances(get_classifier(), 100)

    assert score.accuracy >= 0.99, score.misses


def test_list_mismatches_reports_missing_extra_and_incorrect_events():
    trial = draw_trial("Sag", 0)
    [sag] = trial.detect_events(get_classifier())
    changes = [{"start_s": sag.start_s + 0.05}, {"magnitude_pu": 0.89}, {"phases": ()}, {"label": "Notch"}]

    assert trial.list_mismatches([sag]) == []
    assert all(
        trial.list_mismatches(events)
        for events in ([], [sag, sag], *([replace(sag, **change)] for change in changes))
    )


def test_sags_with_phase_jump_are_measured_on_a_distorted_island():
    assert bench.score_island_sags(get_classifier(), 40).misses == []


def test_rms_events_are_detected_with_an_always_healthy_classifier():
    assert bench.score_without_a_model(45).misses == []


def test_the_events_do_not_depend_on_the_block_size():
    assert bench.score_block_sizes(get_classifier(), 10).misses == []


def test_events_are_announced_within_60_ms():
    assert max(bench.measure_announcement_delays_s(get_classifier(), 50)) <= 0.06


@pytest.mark.peers
def test_half_cycle_rms_agrees_with_pqopen():
    skip_unless(find_spec("pqopen"), "pqopen-lib is not installed: run `make test-peers`")

    from pqd_lab.bench.peers.monitor import measure_rms_disagreement

    assert 0 < measure_rms_disagreement(get_classifier(), seconds=4) <= 0.005


def test_endurance_run_resumes_from_its_progress_file(tmp_path, monkeypatch):
    seeds = []
    monkeypatch.setattr(
        monitor_endurance, "find_false_events", lambda _, __, seed: seeds.append(seed) or [{"s": seed}]
    )

    monitor_endurance.find_false_events_in_hours(None, 2, progress=tmp_path / "hours.json")
    events = monitor_endurance.find_false_events_in_hours(None, 3, progress=tmp_path / "hours.json")

    assert (seeds, len(events)) == ([0, 1, 2], 3)


def test_the_command_prints_each_measurement():
    result = run_command("pqd-lab", "bench", "monitor", "--trials", 5, "--hours", 0, "--json")

    measured = {line["name"]: line for line in parse_json_lines(result.stdout)}

    assert measured["disturbances"]["trials"] == 5
    assert measured["delay"]["worst_s"] == pytest.approx(0.03, abs=0.03)
    assert measured["speed"]["times_real_time"] > 0
    assert measured["memory"]["peak_mb"] > 20
