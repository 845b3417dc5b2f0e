"""Ten-minute aggregates."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from pqd_shared.synthesis.stream.disturbances import Disturbance
from support.waves import (
    create_monitor,
    get_kinds,
    make_sine,
    run_monitor,
    simulate_block,
)

NOON = datetime(2027, 3, 1, 12, tzinfo=UTC)


def test_trends_are_aligned_to_ten_minute_boundaries():
    block = simulate_block(20, Disturbance("sag", 2, 0.2, 0.5, (0,)), level_pu=(0.95, 0.95), thd=(0.03, 0.03))

    first, second = run_monitor(block, origin=NOON - timedelta(seconds=5)).trends

    assert (first.time, second.time) == (NOON - timedelta(minutes=10), NOON)
    assert (first.covered_s, second.covered_s) == pytest.approx((5, 15), abs=0.03)
    assert first.rms_min_pu == pytest.approx([0.5, 0.95, 0.95], abs=0.003)
    assert second.thd == pytest.approx([0.03] * 3, abs=0.001)
    assert second.frequency_mean_hz == pytest.approx(50, abs=0.1)


def test_unbalance_is_negative_over_positive_sequence():
    [trend] = run_monitor(make_sine(2, steps=[(0, 2, 0.94, "A")])).trends

    assert trend.unbalance == pytest.approx(0.02 / 0.98, abs=2e-4)


def test_trend_has_half_cycle_extremes_and_rms_of_thd():
    block = make_sine(4, steps=[(0.21, 0.23, 0.3, "A")])
    block.values[12_800:] += 0.06 * make_sine(2, frequency_hz=250).values
    monitor = create_monitor()

    events = monitor.feed_block(block).events
    [trend] = monitor.finish().trends

    assert set(get_kinds(events)) == {"sag"}
    assert trend.rms_min_pu[0] == pytest.approx(0.3, abs=0.005)
    assert trend.thd[1] == pytest.approx(0.06 / np.sqrt(2), abs=0.001)
