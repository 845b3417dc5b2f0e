"""Warnings about a source's configuration and wiring."""

import numpy as np
import pytest

from pqd_agent.signals import SampleBlock
from support.waves import (
    PEAK_V,
    make_sine,
    run_monitor,
)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"nominal_v": 400}, "line to neutral (a factor of √3): try --nominal 230.9"),
        ({"nominal_v": 133}, "line to line (a factor of √3)"),
        ({"nominal_v": 23_000}, "transformer ratio or a gain of about 100 is missing"),
        ({"frequency_hz": 60}, "--frequency or --rate is wrong"),
    ],
)
def test_setup_error_is_reported_once(options, cause):
    [warning] = run_monitor(make_sine(3), **options).warnings

    assert cause in warning


def test_sag_or_noise_gives_no_setup_warning():
    noise = SampleBlock(np.random.default_rng(0).normal(0, 1, (12_800, 3)), 6400, 0.0)

    assert (
        run_monitor(make_sine(2, steps=[(0.2, 2, 0.58, "ABC")])).warnings == run_monitor(noise).warnings == []
    )


def test_wrong_nominal_is_distinguished_from_sag():
    fault = make_sine(1, steps=[(0.1, 0.3, 0.5, "A")])

    assert "line to line" in run_monitor(fault, nominal_v=400).warnings[0]
    assert run_monitor(make_sine(1, steps=[(0, 0.5, 0.577, "ABC")])).warnings == []


def test_interleaved_phases_read_as_one_give_phases_warning():
    (warning,) = run_monitor(SampleBlock(make_sine(1).values.reshape(-1, 1), 6400, 0.0)).warnings

    assert "--phases" in warning


def test_reversed_phase_sequence_gives_full_unbalance_and_warning():
    output = run_monitor(SampleBlock(make_sine(1.1).values[:, [0, 2, 1]], 6400, 0.0))

    assert (output.trends[0].unbalance, output.events) == (1, [])
    assert "phase sequence is reversed" in output.warnings[0]


def test_low_sample_rate_gives_warning_and_no_transient():
    block = make_sine(0.5, 800)
    block.values[200] += 0.3 * PEAK_V

    output = run_monitor(block)

    assert output.events == []
    assert "notches and transients cannot be seen" in output.warnings[0]
