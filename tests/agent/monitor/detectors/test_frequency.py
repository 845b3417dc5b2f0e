"""Frequency tracking and frequency deviation events."""

import numpy as np
import pytest

from pqd_agent.monitor.dsp.nominal import estimate_nominal
from pqd_agent.signals import CircuitInfo, SampleBlock
from pqd_shared.errors import InputError
from support.waves import (
    PEAK_V,
    analyze_block,
    detect_events,
    make_sine,
    run_monitor,
)


def test_overspeed_gives_frequency_event_and_no_harmonics():
    block = make_sine(1, frequency_hz=80)

    output = run_monitor(block)

    assert estimate_nominal(CircuitInfo(("a", "b", "c"), 50), [block]).nominal_v == pytest.approx(
        230, rel=0.005
    )
    assert [(event.kind, event.magnitude_pu) for event in output.events if event.is_final] == [
        ("frequency", pytest.approx(1.6, abs=0.01))
    ]


@pytest.mark.parametrize("phases", [1, 3])
@pytest.mark.parametrize("frequency_hz", [25, 31, 37, 62, 67, 72, 78, 85, 100])
def test_half_to_twice_nominal_frequency_is_measured(tmp_path, frequency_hz, phases):
    block = make_sine(1.2, 3200, frequency_hz, phases, steps=[(0.7, 0.9, 0.6, "A")])

    analysis = analyze_block(block, tmp_path, frequency=50)

    assert analysis.circuits[0].circuit.nominal_v == pytest.approx(230, rel=0.005)
    assert [(event.kind, event.magnitude_pu) for event in analysis.events] == [
        ("frequency", pytest.approx(frequency_hz / 50, abs=0.01)),
        ("sag", pytest.approx(0.6, abs=0.01 if frequency_hz < 61 else 0.035)),
    ]
    assert not any("--rate" in warning for warning in analysis.output.warnings)


@pytest.mark.parametrize("frequency_hz", [26, 80, 99])
def test_frequency_step_and_return_are_tracked(frequency_hz):
    frequencies_hz = np.repeat([50, frequency_hz, 50], 3200)
    angles = 2 * np.pi * (np.cumsum(frequencies_hz)[:, None] / 3200 - np.arange(3) / 3)

    [event] = [
        e for e in detect_events(SampleBlock(PEAK_V * np.sin(angles), 3200, 0.0)) if e.kind == "frequency"
    ]

    assert (event.magnitude_pu, event.open) == (pytest.approx(frequency_hz / 50, abs=0.01), False)
    assert (event.start_s, event.duration_s) == pytest.approx((1, 1), abs=0.25)


@pytest.mark.parametrize("options", [{}, {"frequency": 50, "nominal": 230}])
@pytest.mark.parametrize("frequency_hz", [16.7, 22, 130, 400])
def test_out_of_range_frequency_is_rejected_with_its_value(tmp_path, frequency_hz, options):
    with pytest.raises(InputError, match=f"a sine of {frequency_hz:.1f} Hz"):
        analyze_block(make_sine(0.5, 6400, frequency_hz), tmp_path, **options)
