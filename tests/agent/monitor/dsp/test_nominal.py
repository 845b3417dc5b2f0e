"""Estimation of the nominal voltage and frequency."""

import numpy as np
import pytest

from pqd_agent.monitor.dsp.nominal import NoVoltageError, SignalTooShortError, estimate_nominal
from pqd_agent.signals import CircuitInfo, SampleBlock
from support.waves import (
    make_sine,
    run_monitor,
)


@pytest.mark.parametrize("rate_hz", [400, 1000, 6400, 250_000])
def test_two_cycles_suffice_for_estimate_and_classification(rate_hz):
    block = make_sine(0.04, rate_hz)

    assert estimate_nominal(CircuitInfo(("a", "b", "c")), [block]).nominal_v == pytest.approx(230, rel=0.005)
    assert len(run_monitor(block, windows=True).windows) == 6


@pytest.mark.parametrize(("frequency_hz", "nominal_hz"), [(43, 50), (50, 50), (59, 60), (68, 60)])
def test_nominal_is_measured_on_first_steady_energized_cycles(frequency_hz, nominal_hz):
    steps = [(0, 0.5, 0.01, "ABC"), (1, 2, 0.6, "ABC"), (0, 2, 0, "C")]

    circuit = estimate_nominal(
        CircuitInfo(("a", "b", "c")), [make_sine(2, frequency_hz=frequency_hz, steps=steps)]
    )

    assert (circuit.frequency_hz, circuit.nominal_v) == (nominal_hz, pytest.approx(230, rel=0.005))


def test_noise_dc_and_short_input_raise_specific_errors():
    circuit, noise = CircuitInfo(("Ua",)), np.random.default_rng(0).normal(0, 9, (6400, 1))

    for volts in noise, noise * 0, noise * 0 + 5:
        with pytest.raises(NoVoltageError, match="no live voltage on Ua"):
            estimate_nominal(circuit, [SampleBlock(volts, 6400, 0.0)])
    with pytest.raises(SignalTooShortError, match="two cycles"):
        estimate_nominal(circuit, [make_sine(0.02, phases=1)])


def test_nominal_is_measured_after_long_outage():
    noise = SampleBlock(np.random.default_rng(0).normal(0, 1, (60_000, 3)), 1000, 0.0)

    circuit = estimate_nominal(CircuitInfo(("a", "b", "c")), [noise, make_sine(0.15, 1000, start_s=60)])

    assert circuit.nominal_v == pytest.approx(230, rel=0.005)


@pytest.mark.parametrize(("faulted", "until_s"), [("A", 9), ("BC", 0.3)])
def test_initially_faulted_phases_do_not_lower_nominal(faulted, until_s):
    block = make_sine(1, steps=[(0, until_s, 0.65, faulted)])

    assert estimate_nominal(CircuitInfo(("a", "b", "c")), [block]).nominal_v == pytest.approx(230, rel=0.005)


@pytest.mark.parametrize("level_pu", [0.4, 1.4])
def test_steady_sag_or_swell_during_flicker_is_not_selected_as_nominal(level_pu):
    time_s = np.arange(3840) / 6400
    levels = np.where((time_s > 0.12) & (time_s < 0.42), level_pu, 1 + 0.06 * np.sin(2 * np.pi * 17 * time_s))
    block = SampleBlock(make_sine(0.6).values * levels[:, None], 6400, 0.0)

    assert estimate_nominal(CircuitInfo(("a", "b", "c")), [block]).nominal_v == pytest.approx(230, rel=0.02)


@pytest.mark.parametrize("frequency_hz", [50, 60])
@pytest.mark.parametrize("cycle_count", [1.1, 2, 2.5, 3])
@pytest.mark.parametrize(
    "faults",
    [
        [(9, 0.2, "ABC")],
        [(9, 0, "ABC")],
        [(0.2, 0.6, "ABC")],
        [(0.2, 1.3, "ABC")],
        [(9, 0.3, "A"), (9, 1.3, "BC")],
    ],
)
def test_nominal_is_measured_before_early_fault(frequency_hz, cycle_count, faults):
    steps = [(cycle_count / frequency_hz, *fault) for fault in faults]

    circuit = estimate_nominal(
        CircuitInfo(("a", "b", "c")), [make_sine(0.5, 2000, frequency_hz, steps=steps)]
    )

    assert (circuit.frequency_hz, circuit.nominal_v) == (frequency_hz, pytest.approx(230, rel=0.005))


def test_record_starting_in_sag_uses_recovered_level():
    block = make_sine(0.5, 2000, steps=[(0, 0.04, 0.6, "ABC")])

    assert estimate_nominal(CircuitInfo(("a", "b", "c")), [block]).nominal_v == pytest.approx(230, rel=0.005)
