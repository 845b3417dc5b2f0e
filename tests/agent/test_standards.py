"""IEEE 1159 categories, and ITIC and SEMI F47 results."""

import pytest

from pqd_agent import standards
from support.waves import (
    detect_events,
    make_sine,
)


@pytest.mark.parametrize(
    ("kind", "voltage_pu", "duration_s", "category", "itic", "semi_f47"),
    [
        ("sag", 0.2, 0.02, "instantaneous sag", "within", "outside"),
        ("sag", 0.6, 0.1, "instantaneous sag", "outside", "within"),
        ("sag", 0.6, 0.3, "instantaneous sag", "outside", "outside"),
        ("sag", 0.75, 0.61, "momentary sag", "outside", "outside"),
        ("sag", 0.85, 5, "temporary sag", "within", "outside"),
        ("sag", 0.85, 11, "temporary sag", "outside", "outside"),
        ("interruption", 0, 0.1, "momentary interruption", "outside", "outside"),
        ("interruption", 0, 61, "sustained interruption", "outside", "outside"),
        ("swell", 1.15, 0.4, "instantaneous swell", "within", None),
        ("swell", 1.15, 0.7, "momentary swell", "outside", None),
        ("transient", 1.9, 0.001, "impulsive transient", "within", None),
        ("transient", 1.9, 0.002, "impulsive transient", "outside", None),
        ("harmonics", 0.1, 9, "harmonics", None, None),
    ],
)
def test_category_and_curve_results_match_standards(kind, voltage_pu, duration_s, category, itic, semi_f47):
    assert standards.classify_ieee_1159(kind, None, duration_s, 50) == category
    assert standards.evaluate_itic(kind, voltage_pu, duration_s, is_open=False) == itic
    assert standards.evaluate_semi_f47(kind, voltage_pu, duration_s, is_open=False) == semi_f47


@pytest.mark.parametrize(("phases", "expected"), [("A", "within"), ("BC", "within"), ("ABC", None)])
def test_semi_f47_does_not_apply_to_three_phase_sag(phases, expected):
    [sag] = detect_events(make_sine(0.4, steps=[(0.1, 0.2, 0.6, phases)]))

    assert sag.semi_f47 == expected
