"""Threshold settings."""

import pytest
from pydantic import ValidationError

from pqd_agent.monitor.thresholds import Thresholds
from support.waves import (
    detect_events,
    get_kinds,
    make_sine,
)


def test_thresholds_are_configurable():
    block = make_sine(1, steps=[(0.2, 0.5, 0.88, "A")])

    assert get_kinds(detect_events(block)) == ["sag"]
    assert detect_events(block, thresholds=Thresholds.model_validate({"sag-pu": 0.85})) == []


@pytest.mark.parametrize(
    "settings", [{"sag_pu": 90}, {"interruption_pu": 0.95}, {"hysteresis_pu": 0.2}, {"x": 1}]
)
def test_invalid_thresholds_are_rejected(settings):
    with pytest.raises(ValidationError):
        Thresholds(**settings)
