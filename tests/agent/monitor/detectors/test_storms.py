"""Irregular events merge into a storm, and regular ones never do."""

import numpy as np
import pytest

from pqd_agent.signals import SampleBlock
from support.waves import (
    create_monitor,
    detect_events,
    get_kinds,
    make_sine,
    run_monitor,
)

RATE_HZ = 1600


def make_noise(shape, level_pu):
    return np.random.default_rng(0).normal(0, 230 * level_pu, shape)


def select_kind(events, kind):
    return [event for event in events if event.kind == kind]


@pytest.mark.parametrize("phases", [1, 3])
@pytest.mark.parametrize(("hum_pu", "noise_pu"), [(0, 0.1), (0, 1), (0.9, 0.15), (0.85, 0.3)])
def test_floating_input_is_one_storm_that_ends_on_recovery(hum_pu, noise_pu, phases):
    block = make_sine(12, RATE_HZ, phases=phases, steps=[(1, 9, hum_pu, "ABC"[:phases])])
    block.values[RATE_HZ : 9 * RATE_HZ] += make_noise((8 * RATE_HZ, phases), noise_pu)
    monitor = create_monitor(phases)

    events = [event for event in monitor.feed_block(block).events if event.is_final]

    [storm] = select_kind(events, "storm")
    assert storm.start_s + storm.duration_s == pytest.approx(9, abs=0.3)
    assert len(events) < 20
    assert monitor.get_snapshot().open_events == []


def test_subharmonic_ferroresonance_gives_storm_and_warning():
    block = make_sine(4, RATE_HZ)
    block.values[RATE_HZ : 3 * RATE_HZ] += 0.5 * make_sine(2, RATE_HZ, 50 / 3, phases=1).values

    output = run_monitor(block)

    events = [event for event in output.events if event.is_final]
    [storm] = select_kind(events, "storm")
    assert (storm.start_s, storm.duration_s) == pytest.approx((1, 2), abs=0.3)
    assert not storm.open
    assert len(events) < 15
    assert ["ferroresonance" in warning for warning in output.warnings] == [True, False]


@pytest.mark.parametrize(("level_pu", "period_s"), [(0.5, 0.1), (0.88, 0.133), (0, 0.21), (1.2, 0.117)])
def test_frequent_regular_events_are_not_merged(level_pu, period_s):
    starts_s = 0.2 + period_s * np.arange(60)
    block = make_sine(starts_s[-1] + 0.2, RATE_HZ, steps=[(s, s + 0.06, level_pu, "ABC") for s in starts_s])

    events = detect_events(SampleBlock(block.values + make_noise(block.values.shape, 0.01), RATE_HZ, 0.0))

    expected = ["swell"] if level_pu > 1 else ["sag"] if level_pu else ["sag", "interruption"]
    assert get_kinds(event for event in events if event.kind != "flicker") == expected * 60


@pytest.mark.parametrize("noise_pu", [0.9, 1.1])
def test_floating_phase_does_not_mask_sag_on_energized_phase(noise_pu):
    starts_s = [3, 3.3, 4.5]
    block = make_sine(5, RATE_HZ, steps=[(start_s, start_s + 0.1, 0.6, "A") for start_s in starts_s])
    block.values[RATE_HZ:, 2] = make_noise(4 * RATE_HZ, noise_pu)

    events = detect_events(block)

    assert [storm.phases for storm in select_kind(events, "storm")] == [("C",)]
    assert [(e.kind, e.phases, e.start_s, e.duration_s, e.magnitude_pu) for e in events if e.start_s > 2] == [
        ("sag", ("A",), pytest.approx(start_s, abs=0.021), *(pytest.approx(v, abs=0.021) for v in (0.1, 0.6)))
        for start_s in starts_s
    ]


def test_impulse_storm_masks_neither_outage_nor_larger_impulse():
    block = make_sine(12, 3200, phases=1, steps=[(9.05, 9.15, 0, "A")])
    block.values[656::640] += 0.4 * 325
    block.values[656 + 640 * 52] += 0.6 * 325

    events = detect_events(block)

    assert get_kinds(event for event in events if event.start_s > 8) == ["sag", "interruption", "transient"]
    assert len(select_kind(events, "storm")) == 1
    assert events[-1].magnitude_pu == pytest.approx(1, abs=0.1)


def test_shallow_sags_on_noisy_distorted_supply_are_not_merged():
    steps = [(start_s, start_s + 0.06, 0.85, "A") for start_s in 0.3 + 0.141 * np.arange(40)]
    volts = (
        make_sine(6.2, RATE_HZ, 49.3, 1, steps=steps).values
        + 0.06 * make_sine(6.2, RATE_HZ, 5 * 49.3, 1).values
    )

    events = detect_events(SampleBlock(volts + make_noise(volts.shape, 0.02), RATE_HZ, 0.0))

    assert (len(select_kind(events, "sag")), select_kind(events, "storm")) == (40, [])


@pytest.mark.parametrize("supply_pu", [0, 1])
def test_noise_bursts_are_rate_limited(supply_pu):
    block = make_sine(25, RATE_HZ, phases=1, steps=[(0.2, 25, supply_pu, "A")])
    is_burst = np.arange(len(block.values))[:, None] % (RATE_HZ // 4) > RATE_HZ // 5

    events = detect_events(
        SampleBlock(block.values + is_burst * make_noise(is_burst.shape, 0.7), RATE_HZ, 0.0)
    )

    assert len(select_kind(events, "storm")) == 1
    assert len(events) < 40  # Of 100 bursts.
