import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pqd_agent.formats.pcap import reader
from pqd_agent.formats.pcap.sampled_values import SampledValueDecoder
from pqd_lab.testing.recording_writers import encode_sampled_values, save_capture
from pqd_shared.errors import InputError, PqdError
from support.recordings import make_three_phases, read_segments

VOLTS = make_three_phases(0.1)


def read_spans(path, **options):
    return [
        (round(time_s * rate_hz), len(volts)) for time_s, rate_hz, volts in read_segments(path, **options)
    ]


@pytest.mark.parametrize("suffix", [".pcap", ".pcapng"])
@pytest.mark.parametrize(("rate_hz", "per_frame"), [(4000, 1), (4800, 1), (12800, 8), (15360, 8)])
@pytest.mark.parametrize("first_count", [0, 3900])
def test_every_profile_gives_its_rate_and_its_volts(tmp_path, suffix, rate_hz, per_frame, first_count):
    volts = make_three_phases(0.1, rate_hz)
    frames = encode_sampled_values(
        volts, rate_hz, per_frame=per_frame, vlan=per_frame > 1, first_count=first_count
    )

    ((_, actual_hz, actual),) = read_segments(save_capture(tmp_path / f"bus{suffix}", frames))

    assert actual_hz == rate_hz
    np.testing.assert_allclose(actual, volts, atol=0.0051)


def test_lost_and_invalid_samples_are_gaps_and_duplicates_are_not(tmp_path):
    volts = VOLTS.copy()
    volts[300:310, 2] = np.nan
    frames = encode_sampled_values(volts, first_count=3895)
    duplicated = [frame for frame in frames[:100] + frames[110:] for _ in "AB"]

    assert read_spans(save_capture(tmp_path / "bus.pcap", duplicated)) == [(0, 100), (110, 190), (310, 90)]


def test_loss_of_whole_seconds_is_detected_from_arrival_times(tmp_path):
    frames = [
        (time_s + 2 * (n >= 200), frame) for n, (time_s, frame) in enumerate(encode_sampled_values(VOLTS))
    ]

    assert read_spans(save_capture(tmp_path / "bus.pcap", frames)) == [(0, 200), (8200, 200)]


def test_streams_in_one_capture_are_separate_circuits(tmp_path):
    frames = sorted(
        encode_sampled_values(VOLTS, stream="MU01") + encode_sampled_values(VOLTS / 2, stream="MU02")
    )
    path = save_capture(tmp_path / "bus.pcap", frames)

    np.testing.assert_allclose(read_segments(path, circuit=0)[0][2], VOLTS, atol=0.0051)
    np.testing.assert_allclose(read_segments(path, circuit=1)[0][2], VOLTS / 2, atol=0.0051)
    np.testing.assert_allclose(read_segments(path, channels="mu02")[0][2], VOLTS / 2, atol=0.0051)


@pytest.mark.parametrize("suffix", [".pcap", ".pcapng"])
def test_truncated_last_packet_is_ignored(tmp_path, suffix):
    path = save_capture(tmp_path / f"bus{suffix}", encode_sampled_values(VOLTS))
    path.write_bytes(path.read_bytes()[:-30])

    assert read_spans(path) == [(0, 399)]


def test_capture_without_sampled_values_is_rejected(tmp_path):
    with pytest.raises(InputError, match="0x88BA"):
        read_segments(save_capture(tmp_path / "office.pcap", [(1.0, bytes(60))]))


@given(st.integers(2, 90), st.binary(max_size=4), st.integers(0, 110))
def test_corrupt_frame_does_not_affect_other_frames(offset, junk, length):
    frames = [(time_s, frame[12:]) for time_s, frame in encode_sampled_values(VOLTS[:40], vlan=False)]
    content = frames[-1][1]
    frames[-1] = (frames[-1][0], (content[:offset] + junk + content[offset + len(junk) :])[:length])

    blocks = [
        block for stream, block in SampledValueDecoder(4000).decode_frames(frames) if stream.name == "MU01"
    ]

    np.testing.assert_allclose(blocks[0].values[:39], VOLTS[:39], atol=0.0051)


def test_spooled_capture_gives_the_same_samples_or_a_disk_error(tmp_path, monkeypatch):
    path = save_capture(tmp_path / "bus.pcap", encode_sampled_values(VOLTS))
    monkeypatch.setattr(reader, "_SPOOLED_BYTES", 1)
    monkeypatch.setattr(reader, "_BATCH_FRAMES", 64)

    ((_, _, actual),) = read_segments(path)

    np.testing.assert_allclose(actual, VOLTS, atol=0.0051)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with pytest.raises(PqdError, match="TMPDIR"):
        read_segments(path)


def test_frames_from_an_hsr_ring_are_read(tmp_path):
    volts = make_three_phases(0.1)
    tagged = [
        (offset, frame[:16] + b"\x89\x2f\0\x70\0\1" + frame[16:])
        for offset, frame in encode_sampled_values(volts)
    ]

    np.testing.assert_allclose(
        read_segments(save_capture(tmp_path / "ring.pcap", tagged))[0][2], volts, atol=0.011
    )


@pytest.mark.parametrize("second_count", [0, 700, 3000])
def test_two_units_with_one_svid_are_named_and_never_mixed(second_count):
    volts, decoder = make_three_phases(3), SampledValueDecoder()
    frames = sorted(encode_sampled_values(volts) + encode_sampled_values(volts / 2, first_count=second_count))

    blocks = [block for _, block in decoder.decode_frames([(time_s, frame[16:]) for time_s, frame in frames])]

    assert all(block.end_s < 0.5 for block in blocks)
    assert len({round(np.sqrt(np.mean(row**2))) for block in blocks for row in block.values}) <= 1
    assert "two merging units" in decoder.warnings["MU01", "conflict"]


def test_capture_of_two_units_with_one_svid_is_rejected(tmp_path):
    frames = sorted(encode_sampled_values(VOLTS) + encode_sampled_values(VOLTS / 2))

    with pytest.raises(InputError, match="'MU01' comes from two merging units"):
        read_segments(save_capture(tmp_path / "bus.pcap", frames))
