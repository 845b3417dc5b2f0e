"""Sags, swells and interruptions, on signals whose true values are known."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pqd_agent.signals import SampleBlock
from support.waves import (
    add_noise,
    create_monitor,
    detect_events,
    get_kinds,
    make_sine,
    run_monitor,
)


@given(
    start_s=st.floats(0.1, 0.2),
    duration_s=st.floats(0.04, 0.3),
    level_pu=st.floats(0.13, 0.85) | st.floats(1.15, 2),
    rate_hz=st.sampled_from([400, 960, 4000, 6400, 30720]),
    frequency_hz=st.floats(42.5, 57.5),
)
def test_amplitude_step_is_one_accurate_event_at_any_rate_and_frequency(
    start_s, duration_s, level_pu, rate_hz, frequency_hz
):
    block = make_sine(0.7, rate_hz, frequency_hz, steps=[(start_s, start_s + duration_s, level_pu, "B")])

    [event] = [event for event in detect_events(block) if event.kind != "frequency"]

    assert (event.kind, event.phases) == ("sag" if level_pu < 1 else "swell", ("B",))
    assert event.start_s == pytest.approx(start_s, abs=1.5 / frequency_hz)
    assert event.duration_s == pytest.approx(duration_s, abs=1.6 / frequency_hz)
    assert event.magnitude_pu == pytest.approx(level_pu, abs=0.03)


def test_sag_ends_when_every_phase_exceeds_hysteresis():
    steps = [(0.2, 0.3, 0.5, "A"), (0.25, 0.4, 0.8, "C"), (0.4, 0.6, 0.91, "C")]

    [sag] = detect_events(make_sine(1, steps=steps))

    assert (sag.phases, sag.magnitude_pu) == (("A", "C"), pytest.approx(0.5, abs=0.002))
    assert sag.start_s + sag.duration_s == pytest.approx(0.61, abs=0.011)


def test_interruption_requires_all_phases_and_is_nested_in_sag():
    assert get_kinds(detect_events(make_sine(1, steps=[(0.2, 0.5, 0, "AB")]))) == ["sag"]

    sag, interruption = detect_events(make_sine(1, steps=[(0.2, 0.5, 0, "ABC")]))

    assert get_kinds([sag, interruption]) == ["sag", "interruption"]
    assert interruption.start_s + interruption.duration_s <= sag.start_s + sag.duration_s


def test_opening_and_closing_updates_share_id():
    opened, ended = run_monitor(make_sine(1, steps=[(0.2, 0.5, 0.75, "A")])).events

    assert (opened.id, opened.open, opened.itic) == (ended.id, True, "undecided")
    assert (ended.open, ended.itic, ended.semi_f47) == (False, "within", "within")


def test_sag_spanning_whole_input_has_unknown_end():
    [sag] = detect_events(make_sine(0.6, steps=[(0, 1, 0.75, "ABC")]))

    assert (sag.open, sag.end_unknown, sag.itic) == (True, True, "outside")
    assert sag.start_s + sag.duration_s == pytest.approx(0.6)


def test_sag_in_final_partial_cycle_is_detected():
    assert get_kinds(detect_events(make_sine(0.215, steps=[(0.203, 1, 0.2, "ABC")]))) == ["sag"]


@pytest.mark.parametrize(
    ("sustained", "level_pu", "short_kind", "short_pu"),
    [("undervoltage", 0.85, "sag", 0.6), ("overvoltage", 1.15, "swell", 1.4)],
)
def test_sustained_event_does_not_mask_later_event(sustained, level_pu, short_kind, short_pu):
    steps = [(1, 66, level_pu, "ABC"), (63, 63.2, short_pu, "B")]

    sustained_event, later_event = detect_events(make_sine(67, 1600, steps=steps))

    assert (sustained_event.kind, sustained_event.duration_s) == (sustained, pytest.approx(65, abs=0.03))
    assert (later_event.kind, later_event.phases, later_event.magnitude_pu) == (
        short_kind,
        ("B",),
        pytest.approx(short_pu, abs=0.01),
    )


def test_deenergized_phase_does_not_mask_sag_on_others():
    events = detect_events(make_sine(64, 800, steps=[(0, 99, 0, "C"), (62, 62.2, 0.7, "A")]))

    assert [(event.kind, event.phases[0]) for event in events] == [("undervoltage", "A"), ("sag", "A")]


@pytest.mark.parametrize(
    ("kind", "supply_pu", "event_pu"), [("swell", 1.085, 1.15), ("sag", 0.915, 0.75), ("sag", 0.905, 0.87)]
)
def test_events_on_supply_inside_hysteresis_band_stay_separate(kind, supply_pu, event_pu):
    starts_s = [0.5, 0.8, 2.5]
    steps = [(0, 9, supply_pu, "ABC"), *((start_s, start_s + 0.06, event_pu, "A") for start_s in starts_s)]

    events = detect_events(add_noise(make_sine(3, 3200, steps=steps), 0.005))

    assert [(event.kind, event.open, event.itic) for event in events] == [(kind, False, "within")] * 3
    assert [event.start_s for event in events] == pytest.approx(starts_s, abs=0.021)
    assert [event.duration_s for event in events] == pytest.approx([0.06] * 3, abs=0.021)


def test_sag_recovering_into_hysteresis_band_ends_at_recovery():
    monitor, steps = create_monitor(), [(0.2, 0.3, 0.75, "A"), (0.3, 9, 0.91, "A")]

    monitor.feed_block(make_sine(1, 1600, steps=steps))
    [open_sag] = monitor.get_snapshot().open_events
    [sag] = monitor.feed_block(make_sine(1, 1600, start_s=1, steps=steps)).events

    assert (open_sag.itic, sag.open, sag.itic) == ("undecided", False, "within")
    assert sag.duration_s == pytest.approx(0.1, abs=0.021)


def test_noise_at_threshold_is_one_event_separate_from_real_sag():
    steps = [(0, 9, 0.9015, "ABC"), (4, 4.1, 0.5, "B")]

    marginal, sag = detect_events(add_noise(make_sine(4.3, 3200, steps=steps), 0.01))[:2]

    assert marginal.magnitude_pu > 0.89
    assert "B" in sag.phases
    assert (sag.start_s, sag.duration_s, sag.magnitude_pu) == pytest.approx((4, 0.1, 0.5), abs=0.031)


@given(
    start_s=st.floats(0.1, 0.12),
    duration_s=st.sampled_from([0.015, 0.019, 0.022, 0.03]),
    frequency_hz=st.sampled_from([50, 60]),
    phases=st.sampled_from(["A", "ABC"]),
)
def test_dropout_is_evaluated_by_waveform_duration(start_s, duration_s, frequency_hz, phases):
    block = make_sine(0.25, 6400, frequency_hz, steps=[(start_s, start_s + duration_s, 0, phases)])

    updates = run_monitor(add_noise(block, 0.003), frequency_hz=frequency_hz).events

    assert {event.itic for event in updates if event.is_final} == {
        "within" if duration_s < 0.02 else "outside"
    }
    [sag] = [event for event in updates if event.kind == "sag" and event.is_final]
    assert (sag.start_s, sag.duration_s) == pytest.approx((start_s, duration_s), abs=0.001)


def test_open_dropout_that_ends_within_itic_is_never_outside():
    monitor, block, itic_results = create_monitor(), make_sine(0.2, steps=[(0.104, 0.123, 0, "A")]), set()

    for index in range(0, len(block.values), 32):
        monitor.feed_block(SampleBlock(block.values[index : index + 32], 6400, index / 6400))
        itic_results |= {event.itic for event in getattr(monitor.get_snapshot(), "open_events", [])}

    assert itic_results == {"undecided"}


def test_open_sag_has_current_duration_magnitude_and_itic_result():
    monitor = create_monitor()
    monitor.feed_block(make_sine(0.5, steps=[(0.2, 9, 0.5, "A")]))

    [sag] = monitor.get_snapshot().open_events

    assert (sag.duration_s, sag.magnitude_pu) == pytest.approx((0.29, 0.5), abs=0.021)
    assert sag.itic == "outside"
