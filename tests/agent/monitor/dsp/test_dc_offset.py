"""An ADC's offset is removed, and a fault's DC is not."""

import numpy as np
import pytest

from pqd_agent.monitor.dsp.nominal import estimate_nominal
from pqd_agent.signals import CircuitInfo, SampleBlock
from support.waves import (
    PEAK_V,
    add_noise,
    detect_events,
    get_kinds,
    make_sine,
    run_monitor,
)


@pytest.mark.parametrize("block_size", [7, 100_000])
@pytest.mark.parametrize("outage", [(0.4, 0.6), (0, 0.2)])
def test_adc_offset_does_not_mask_interruption(block_size, outage):
    block = make_sine(1, 1600, steps=[(*outage, 0, "ABC")])
    volts = block.values + np.array([512, 500, 520])
    blocks = [
        SampleBlock(volts[index : index + block_size], 1600, index / 1600)
        for index in range(0, 1600, block_size)
    ]

    actual, expected = detect_events(*blocks), detect_events(block)

    assert set(get_kinds(expected)) == {"sag", "interruption"}
    assert [(e.kind, e.start_s, e.duration_s) for e in actual] == [
        (e.kind, e.start_s, e.duration_s) for e in expected
    ]
    assert "DC offset of 512, 500, 520 V" in run_monitor(*blocks).warnings[0]
    assert estimate_nominal(CircuitInfo(("a", "b", "c")), blocks).nominal_v == pytest.approx(230, rel=0.005)


@pytest.mark.parametrize("onset_s", [0.005, 0.01, 0.02, 0.03, 0.045])
def test_early_fault_is_not_treated_as_offset(onset_s):
    assert run_monitor(make_sine(0.3, steps=[(onset_s, 0.2, 0, "ABC")])).warnings == []


@pytest.mark.parametrize("time_constant_s", [0.05, 0.3, 1])
def test_decaying_dc_is_not_removed(time_constant_s):
    block = make_sine(0.6, steps=[(0.4, 0.5, 1.4, "A")])
    dc_pu = 0.3 * np.exp(-np.arange(len(block.values)) / 6400 / time_constant_s)

    output = run_monitor(SampleBlock(block.values + PEAK_V * dc_pu[:, None], 6400, 0.0))

    [swell] = [event for event in output.events if event.is_final and event.start_s > 0.3]
    assert swell.magnitude_pu == pytest.approx(np.sqrt(1.4**2 + 2 * dc_pu[2624] ** 2), abs=0.005)
    assert output.warnings == []


@pytest.mark.parametrize("offset_v", [20, -60])
def test_small_constant_offset_is_removed(offset_v):
    block = add_noise(make_sine(0.7, frequency_hz=49.7, steps=[(0.4, 0.6, 0, "ABC")]), 0.01)

    _, interruption = detect_events(SampleBlock(block.values + offset_v, 6400, 0.0))

    assert interruption.magnitude_pu == pytest.approx(0.01, abs=0.005)
