"""Duplicate, reordered and lost frames, counter steps, and streams that are not plain 9-2LE."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pqd_agent.analysis import analyze_recording
from pqd_agent.formats.pcap.sampled_values import SampledValueDecoder
from pqd_agent.formats.recording import open_recording
from pqd_agent.signal_options import SignalOptions
from pqd_lab.testing.recording_writers import save_capture
from pqd_shared.errors import InputError
from support.monitoring import classifier
from support.recordings import make_three_phases, read_segments
from support.sv_frames import build_frames, delay_frames

PERIODIC = make_three_phases(0.5)
NOISY = PERIODIC + np.random.default_rng(0).normal(0, 0.3, PERIODIC.shape)
FRAMES = build_frames(NOISY, counters=np.arange(2000) + 3000)


def decode_frames(frames, batch_size=60):
    """Return the rates found, and the volts by sample index, with NaN for a gap."""
    decoder = SampledValueDecoder()
    batches = (frames[first : first + batch_size] for first in range(0, len(frames), batch_size))
    blocks = [block for batch in batches for _, block in decoder.decode_frames(batch)]
    blocks += [block for _, block in decoder.flush_blocks()]
    volts = np.full((round(blocks[-1].end_s * blocks[-1].rate_hz), 3), np.nan)
    for block in blocks:
        volts[round(block.start_s * block.rate_hz) :][: len(block.values)] = block.values
    assert sum(len(block.values) for block in blocks) == np.isfinite(volts[:, 0]).sum()
    return {block.rate_hz for block in blocks}, volts


def write_capture(directory, frames):
    return save_capture(
        directory / "bus.pcap", [(arrival_s, bytes(12) + frame) for arrival_s, frame in frames]
    )


@pytest.mark.parametrize("lag_s", [2e-5, 0.003, 0.08])
@pytest.mark.parametrize("rate_hz", [4000, 4800])
def test_redundant_link_keeps_the_rate_and_survives_loss_of_the_first(rate_hz, lag_s):
    expected = make_three_phases(0.5, rate_hz)
    frames = build_frames(expected, rate_hz)
    first_link = frames[:700] + frames[705:1500]

    rates_hz, volts = decode_frames(sorted(first_link + delay_frames(frames, lag_s)))

    assert rates_hz == {rate_hz}
    np.testing.assert_allclose(volts, expected, atol=0.0051)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.integers(20, 3000), st.booleans())
def test_reordering_loses_nothing_and_only_lost_frames_are_gaps(seed, batch_size, is_redundant):
    rng = np.random.default_rng(seed)
    is_lost = np.pad(rng.random(1900) < 0.005, 50)
    delays_s = np.append(0, rng.uniform(0.0001, 0.002, 1999))
    frames = [
        (arrival_s + delays_s[n], frame) for n, (arrival_s, frame) in enumerate(FRAMES) if not is_lost[n]
    ]

    _, volts = decode_frames(sorted(frames + delay_frames(frames, 0.001) * is_redundant), batch_size)

    np.testing.assert_allclose(volts, np.where(is_lost[:, None], np.nan, NOISY), atol=0.0051)


@pytest.mark.parametrize("step", [-1900, -400, -80, -3, 400, 1900])
@pytest.mark.parametrize("expected", [PERIODIC, NOISY], ids=["periodic", "noisy"])
@pytest.mark.parametrize("is_redundant", [False, True])
def test_counter_step_gives_no_gap_and_no_time_shift(step, expected, is_redundant):
    frames = build_frames(expected, counters=np.arange(2000) + 3400 + step * (np.arange(2000) >= 1200))

    rates_hz, volts = decode_frames(sorted(frames + delay_frames(frames, 0.002) * is_redundant))

    assert rates_hz == {4000}
    np.testing.assert_allclose(volts, expected, atol=0.0051)


def test_small_forward_step_is_no_loss_if_smpsynch_changes():
    is_after = np.arange(2000) >= 1200

    _, volts = decode_frames(build_frames(NOISY, counters=np.arange(2000) + 9 * is_after, synch=2 * is_after))

    np.testing.assert_allclose(volts, NOISY, atol=0.0051)


@pytest.mark.parametrize("lost_count", [400, 3600, 4000, 7000])
def test_loss_is_a_gap_of_its_true_length(lost_count):
    expected = make_three_phases(2.5)
    frames = build_frames(expected)
    expected[1200 : 1200 + lost_count] = np.nan

    _, volts = decode_frames(frames[:1200] + frames[1200 + lost_count :])

    np.testing.assert_allclose(volts, expected, atol=0.0051)


def test_loss_of_synchronization_is_reported(tmp_path):
    path = write_capture(tmp_path, build_frames(PERIODIC, synch=2 * (np.arange(2000) < 900)))

    assert "smpSynch is 0" in open_recording(path, SignalOptions()).warnings.pop()


def test_simulated_stream_is_separate_and_named(tmp_path):
    simulated = build_frames(PERIODIC * 0.3, simulate=True)
    path = write_capture(tmp_path, sorted(simulated + build_frames(PERIODIC)))

    assert [circuit.name for circuit in open_recording(path, SignalOptions()).circuits] == ["MU01"]
    np.testing.assert_allclose(read_segments(path)[0][2], PERIODIC, atol=0.0051)
    np.testing.assert_allclose(
        read_segments(path, channels="MU01 simulated")[0][2], PERIODIC * 0.3, atol=0.0051
    )
    (circuit,) = open_recording(write_capture(tmp_path, simulated), SignalOptions()).circuits
    assert (circuit.key, circuit.name) == ("sv:MU01 simulated", "MU01 simulated")


@pytest.mark.parametrize("value_count", [4, 6, 12])
def test_data_set_of_another_size_is_rejected_with_its_size(tmp_path, value_count):
    path = write_capture(tmp_path, build_frames(None, data_set=np.ones((100, value_count))))

    with pytest.raises(InputError, match=f"has {value_count} values.*4 currents and 4 voltages"):
        read_segments(path)


@pytest.mark.parametrize(("first_a", "second_a"), [(70.7, 70.7), (200, 70.7), (500, 500)])
def test_eight_currents_are_rejected_unless_nominal_confirms_a_voltage(tmp_path, first_a, second_a):
    milliamperes = np.pad(PERIODIC / 230 * 1000, ((0, 0), (0, 1)))
    data_set = np.hstack([milliamperes * first_a, milliamperes * second_a])
    path = write_capture(tmp_path, build_frames(None, data_set=data_set))

    with pytest.raises(InputError, match=f"resemble its currents, and would be {second_a * 10:.0f} V"):
        read_segments(path)
    assert read_segments(path, nominal=second_a * 10)


def test_currents_of_the_same_size_as_a_system_voltage_are_accepted(tmp_path):
    counts = np.pad(PERIODIC * 100, ((0, 0), (0, 1)))
    path = write_capture(tmp_path, build_frames(None, data_set=np.hstack([np.roll(counts, 5, 0), counts])))

    np.testing.assert_allclose(read_segments(path)[0][2], PERIODIC, atol=0.0051)


def test_capture_hides_no_sag_on_a_valid_phase_once_another_becomes_invalid(tmp_path):
    volts = make_three_phases(2.5)
    for start_index, column in (800, 1), (2800, 2), (5200, 0), (8000, 2):
        volts[start_index : start_index + 400, column] *= 0.5
    volts[2000:4400, 1] = volts[6400:, 1] = np.nan

    analysis = analyze_recording(write_capture(tmp_path, build_frames(volts)), classifier())

    assert [(event.circuit_name, event.kind, event.phases, event.start_s) for event in analysis.events] == [
        (name, kind, tuple(phases), pytest.approx(start_s, abs=0.025))
        for name, kind, phases, start_s in [
            ("MU01", "sag", "B", 0.2),
            ("MU01", "gap", "ABC", 0.5),
            ("MU01", "sag", "A", 1.3),
            ("MU01 (Va, Vc)", "sag", "C", 0.7),
            ("MU01 (Va, Vc)", "sag", "C", 2.0),
        ]
    ]


@pytest.mark.parametrize("invalid_s", [0.3, 0.9])
def test_phase_that_is_invalid_at_the_start_is_analyzed_once_it_is_valid(tmp_path, invalid_s):
    volts = make_three_phases(2)
    volts[: round(invalid_s * 4000), 2] = np.nan
    volts[6000:6400, 2] *= 0.5

    (sag,) = analyze_recording(write_capture(tmp_path, build_frames(volts)), classifier()).events

    assert (sag.kind, sag.phases, sag.start_s) == ("sag", ("C",), pytest.approx(1.5, abs=0.025))


def test_capture_with_an_invalid_phase_reads_the_others_with_a_warning(tmp_path):
    path = write_capture(tmp_path, build_frames(PERIODIC * [1, 1, np.nan]))

    assert "phase C invalid" in open_recording(path, SignalOptions()).warnings.pop()
    np.testing.assert_allclose(read_segments(path)[0][2], PERIODIC[:, :2], atol=0.0051)
