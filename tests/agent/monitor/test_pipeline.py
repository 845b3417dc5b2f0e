"""The monitor of one circuit, from sample blocks to records."""

import subprocess
import sys
import tracemalloc
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pqd_agent.monitor.records import BaselineWindow
from pqd_lab.testing.stub_classifier import AlwaysHealthy
from pqd_shared.errors import InputError
from pqd_shared.model.classes import CLASSES
from pqd_shared.synthesis.stream.disturbances import Disturbance
from support.waves import (
    analyze_block,
    create_monitor,
    detect_events,
    get_classifier,
    get_kinds,
    make_sine,
    run_monitor,
    simulate_block,
)


def test_off_nominal_voltage_and_frequency_are_classified_as_healthy():
    output = run_monitor(make_sine(1, frequency_hz=49, steps=[(0, 1, 0.92, "ABC")]), windows=True)

    assert {window.label for window in output.windows} == {"Pure_Sinusoidal"}
    assert len(output.windows) == 49 * 3
    assert np.abs(output.windows[-1].samples).max() == pytest.approx(1, abs=0.005)


def test_classifier_can_be_replaced_between_blocks():
    models = [get_classifier()]
    monitor = create_monitor(classifier=lambda: models[-1], windows=True)
    before = monitor.feed_block(make_sine(0.2, steps=[(0, 1, 0.5, "ABC")]))
    models.append(AlwaysHealthy())
    after = monitor.feed_block(make_sine(0.2, start_s=0.2, steps=[(0, 1, 0.5, "ABC")]))

    assert (before.windows[-1].label, after.windows[0].label) == ("Sag", "Pure_Sinusoidal")


@pytest.mark.parametrize("label", CLASSES[1:])
def test_false_classifications_cause_no_event(label):
    class ConstantClassifier(AlwaysHealthy):
        def predict_probabilities(self, windows):
            return np.roll(super().predict_probabilities(windows), CLASSES.index(label), axis=1)

    assert detect_events(simulate_block(1), classifier=ConstantClassifier) == []


@given(
    st.lists(st.tuples(st.sampled_from([600, 1600, 1601, 6400, 25600]), st.floats(0.002, 0.08)), max_size=12)
)
def test_sample_rate_changes_cause_no_event(segments):
    blocks = [make_sine(0.1)]
    for rate_hz, seconds in segments:
        blocks.append(make_sine(seconds, rate_hz, start_s=blocks[-1].end_s))

    assert detect_events(*blocks) == []


@given(st.integers(0, 2**32), st.sampled_from([300, 1600, 6400, 12800]), st.integers(-8, 300))
def test_arbitrary_finite_samples_give_finite_events(seed, rate_hz, exponent):
    rng = np.random.default_rng(seed)
    monitor, start_s, events = create_monitor(), 0.0, []
    for _ in range(6):
        block = make_sine(rng.uniform(0, 0.15), rate_hz, rng.uniform(35, 70), start_s=start_s)
        block.values[rng.random(block.values.shape) < rng.choice([0, 0.01, 1])] *= 10.0**exponent
        events += monitor.feed_block(block).events
        start_s = block.end_s + rng.choice([0, 0, 0.01, 3, -1])
    events += monitor.finish().events

    assert all(0 <= event.duration_s < 20 and np.isfinite(event.magnitude_pu or 0) for event in events)
    assert sorted(event.id for event in events if event.is_final) == sorted({event.id for event in events})


def test_too_low_sample_rate_is_rejected():
    with pytest.raises(InputError, match="--rate"):
        run_monitor(make_sine(1, 50))


def test_event_time_is_correct_across_daylight_saving_change():
    origin = datetime(2027, 3, 28, 1, 59, 59, tzinfo=ZoneInfo("Europe/Paris"))

    [sag] = detect_events(make_sine(2, steps=[(1.5, 1.7, 0.5, "A")]), origin=origin)

    assert sag.to_json()["time"] == "2027-03-28T03:00:00.510+02:00"


def test_capture_includes_margins_and_cycle_labels():
    block = make_sine(1, steps=[(0.4, 0.5, 0.5, "B")])

    [capture] = run_monitor(block).captures

    assert capture.sample_s[0] <= 0.3 and capture.sample_s[-1] >= 0.6
    assert capture.volts == pytest.approx(
        block.values[np.rint(capture.sample_s * 6400).astype(int)], abs=1e-3
    )
    assert capture.rms_pu.min(axis=0) == pytest.approx([1, 0.5, 1], abs=0.001)
    is_in_sag = (capture.cycle_s > 0.39) & (capture.cycle_s < 0.49)
    assert capture.labels[:, 1].tolist() == (is_in_sag * CLASSES.index("Sag")).tolist()


def test_long_event_has_onset_and_end_captures():
    monitor, steps = create_monitor(), [(0.5, 9, 0.5, "A")]

    [onset] = monitor.feed_block(make_sine(3, steps=steps)).captures
    [end] = monitor.feed_block(make_sine(7, start_s=3, steps=steps)).captures

    assert onset.event_id == end.event_id
    assert onset.sample_s[0] < 0.5 < onset.sample_s[-1] < 2 and 8 < end.sample_s[0] < 9 < end.sample_s[-1]


@pytest.mark.parametrize(
    "disturbance",
    [
        Disturbance("harmonics", 0, 2, 0.1),
        Disturbance("notch", 0, 2, 0.2),
        Disturbance("flicker", 0, 2, 0.05, tone_hz=9),
        Disturbance("sag", 0, 2, 0.8),
    ],
    ids=lambda disturbance: disturbance.kind,
)
def test_baseline_windows_are_selected_independently_of_classifier(disturbance):
    assert len(run_monitor(simulate_block(1), classifier=AlwaysHealthy).select_records(BaselineWindow)) == 3
    assert (
        run_monitor(simulate_block(1, disturbance), classifier=AlwaysHealthy).select_records(BaselineWindow)
        == []
    )


def test_snapshot_has_latest_measurements():
    monitor = create_monitor()
    monitor.feed_block(make_sine(1, frequency_hz=49.5, steps=[(0.8, 1, 0.5, "C")]))

    snapshot = monitor.get_snapshot()

    assert snapshot.rms_v == pytest.approx([230, 230, 115], abs=0.3)
    assert snapshot.frequency_hz == pytest.approx(49.5, abs=0.01)
    assert (snapshot.labels[2], get_kinds(snapshot.open_events), snapshot.volts.shape) == (
        "Sag",
        ["sag"],
        (400, 3),
    )


def test_repeated_events_do_not_leak_memory():
    monitor, allocated_bytes = create_monitor(), []
    tracemalloc.start()
    for index in range(40):
        monitor.feed_block(make_sine(1, start_s=index, steps=[(index + 0.2, index + 0.4, 0.5, "A")]))
        allocated_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()

    assert max(allocated_bytes[30:]) < 1.1 * max(allocated_bytes[10:20])


def test_monitor_does_not_import_training_libraries():
    code = "import sys, pqd_agent.monitor.dsp.nominal, pqd_agent.storage.monitor_writer; print(*sys.modules)"

    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout

    assert not {"scipy", "torch", "sklearn"} & set(modules.split())


def test_recording_events_have_source_and_warnings(tmp_path):
    [sag] = analyze_block(make_sine(0.4, 800, steps=[(0.2, 0.3, 0.5, "A")]), tmp_path).events

    assert sag.source == str(tmp_path / "supply.npy")
    assert ["16 samples a cycle" in warning for warning in sag.warnings] == [True]
