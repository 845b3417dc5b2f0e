"""Transients, harmonics, notching and flicker."""

import pytest

from pqd_lab.testing.stub_classifier import AlwaysHealthy
from pqd_shared.synthesis.stream.disturbances import Disturbance
from support.waves import (
    PEAK_V,
    detect_events,
    get_kinds,
    make_sine,
    simulate_block,
)


def test_impulse_is_detected_at_source_rate_without_classifier():
    block = make_sine(0.2, 100_000)
    block.values[10_500, 0] += 0.9 * PEAK_V

    [event] = detect_events(block, classifier=AlwaysHealthy)

    assert (event.kind, event.phases, event.label) == ("transient", ("A",), "Transient")
    assert (event.start_s, event.magnitude_pu, event.peak_pu) == pytest.approx((0.105, 0.9, 1.9), abs=0.01)


def test_transient_is_detected_during_harmonics_and_notching():
    for sustained in Disturbance("harmonics", 0.2, 2, 0.12), Disturbance("notch", 0.2, 2, 0.15):
        block = simulate_block(3, sustained, Disturbance("transient", 1.0, 0.001, 0.8))

        assert get_kinds(detect_events(block)) == [sustained.kind, "transient"]


def test_slow_flicker_is_one_event():
    assert get_kinds(detect_events(simulate_block(8, Disturbance("flicker", 1, 5, 0.075, tone_hz=6)))) == [
        "flicker"
    ]


@pytest.mark.parametrize("seed", range(5))
def test_distortion_step_within_limits_is_no_event(seed):
    distortion = Disturbance("harmonics", 0.3 + seed / 300, 1, 0.06)

    assert detect_events(simulate_block(1, distortion, seed=seed, thd=(0, 0), snr_db=40)) == []
