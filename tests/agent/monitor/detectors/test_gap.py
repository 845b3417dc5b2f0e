"""Lost samples, stalls and triggered records."""

from datetime import UTC, datetime, timedelta

import pytest

from support.waves import (
    create_monitor,
    detect_events,
    get_kinds,
    make_sine,
    run_monitor,
)

NOON = datetime(2027, 3, 1, 12, tzinfo=UTC)


def test_lost_samples_are_gap_and_not_interruption():
    [gap] = detect_events(make_sine(0.503), make_sine(0.5, start_s=0.61))

    assert (gap.kind, gap.open) == ("gap", False)
    assert (gap.start_s, gap.duration_s) == pytest.approx((0.503, 0.107), abs=2e-4)


@pytest.mark.parametrize(("lost_s", "sag_count"), [(0.01, 1), (5, 2)])
def test_sag_continues_only_across_short_gap(lost_s, sag_count):
    steps = [(0.2, 0.8 + lost_s, 0.5, "A")]

    events = detect_events(make_sine(0.5, steps=steps), make_sine(1, start_s=0.5 + lost_s, steps=steps))

    assert [event.end_unknown for event in events if event.kind == "sag"] == [True, False][-sag_count:]


def test_frequent_losses_merge_into_one_gap():
    blocks = [make_sine(0.095, 800, start_s=index / 10) for index in range(100)]

    gaps = detect_events(*blocks, make_sine(11, 800, start_s=10), make_sine(1, 800, start_s=22))

    assert [round(gap.duration_s, 1) for gap in gaps] == [0] * 9 + [9, 1]


def test_stall_opens_gap_and_next_block_closes_it():
    monitor = create_monitor()
    monitor.feed_block(make_sine(0.5))

    [opened] = monitor.report_stall().events
    assert not monitor.report_stall()
    assert monitor.get_snapshot() is None
    [ended] = monitor.feed_block(make_sine(0.5, start_s=3)).events

    assert (opened.kind, opened.open, ended.id, ended.duration_s) == ("gap", True, opened.id, 2.5)


def test_triggered_records_have_no_gap_between_them():
    steps = [(0.1, 9, 0.5, "A")]

    output = run_monitor(
        make_sine(0.3, steps=steps), make_sine(0.3, start_s=0.5, steps=steps), origin=NOON, triggered=True
    )

    assert get_kinds(event for event in output.events if event.is_final) == ["sag", "sag"]
    assert [(interval.end - interval.start, interval.triggered) for interval in output.coverage] == [
        (timedelta(seconds=0.3), True)
    ] * 2
