"""Each limit of docs/reference/limits.md on input: accepted at the limit, rejected one past it."""

from contextlib import nullcontext

import numpy as np
import pytest
from scipy.io import wavfile

from pqd_agent.formats.pcap.sampled_values import SampledValueDecoder
from pqd_agent.formats.recording import open_recording
from pqd_agent.signal_options import SignalOptions
from pqd_lab.testing.recording_writers import encode_comtrade, save_record
from pqd_shared.errors import InputError
from pqd_shared.tables.window_files import read_windows
from support.recordings import make_three_phases, read_segments
from support.sv_frames import build_frames

VOLTS = make_three_phases(0.05)
ROWS = "".join(f"{index / 4000},{volts:.2f}\n" for index, volts in enumerate(VOLTS[:, 0]))

pytestmark = pytest.mark.parametrize("excess", [0, 1])


def assert_error_if(excess, message):
    return pytest.raises(InputError, match=message) if excess else nullcontext()


def test_title_line_count(tmp_path, excess):
    (tmp_path / "v.csv").write_text("A title\n" * (199 + excess) + "time,Va\n" + ROWS)

    with assert_error_if(excess, "200 lines"):
        assert len(read_segments(tmp_path / "v.csv")[0][2]) == 200


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("is_first", [False, True])
def test_line_length(tmp_path, excess, ending, is_first):
    comment = "#" + "x" * (2**20 - 1 + excess) + "\n"
    text = comment + ROWS if is_first else ROWS + comment
    (tmp_path / "v.csv").write_text(text, newline=ending)

    with assert_error_if(excess, "1,048,576 bytes"):
        assert len(read_segments(tmp_path / "v.csv")[0][2]) == 200


def test_configuration_size(tmp_path, excess):
    config, data = encode_comtrade(VOLTS)

    with assert_error_if(excess, "4 MiB"):
        assert read_segments(save_record(tmp_path / "r.cfg", config.ljust(4 * 2**20 + excess), data))


def test_window_value(tmp_path, excess):
    np.save(tmp_path / "w.npy", np.full((1, 100), 10 + excess / 1000))

    with assert_error_if(excess, "per-unit"):
        assert list(read_windows(tmp_path / "w.npy"))


def test_sample_value(tmp_path, excess):
    volts = VOLTS.copy()
    volts[100, 0] = 1e12 + excess
    np.save(tmp_path / "v.npy", volts)

    assert len(read_segments(tmp_path / "v.npy", rate=4000)) == 1 + excess


@pytest.mark.parametrize(("limit_hz", "direction"), [(300, -1), (100_000_000, 1)])
def test_sampling_rate(tmp_path, excess, limit_hz, direction):
    wavfile.write(tmp_path / "v.wav", limit_hz + direction * excess, VOLTS.astype("f4"))

    with assert_error_if(excess, f"{limit_hz:,}"):
        assert read_segments(tmp_path / "v.wav")


def test_channel_count(tmp_path, excess):
    np.save(tmp_path / "v.npy", np.zeros((2050, 2048 + excess), "i1"))

    with assert_error_if(excess, "2,048"):
        assert open_recording(tmp_path / "v.npy", SignalOptions(rate=4000, channels="1")).circuits


@pytest.mark.parametrize(("limit", "factor"), [(1e9, 1.001), (1e-9, 0.999)])
def test_time_multiplier(tmp_path, excess, limit, factor):
    config, data = encode_comtrade(VOLTS)
    config = config.replace("BINARY\r\n1", f"BINARY\r\n{limit * factor**excess}")

    with assert_error_if(excess, "time multiplier between"):
        assert read_segments(save_record(tmp_path / "r.cfg", config, data))


def test_circuit_count(tmp_path, excess):
    path = save_record(
        tmp_path / "r.cfg", *encode_comtrade(VOLTS[:, [0] * (64 + excess)], names=["VA"] * (64 + excess))
    )

    with assert_error_if(excess, "64 circuits"):
        assert len(open_recording(path, SignalOptions()).circuits) == 64


def test_stream_count(excess):
    frames = [build_frames(VOLTS[:1], svid=f"MU{number}")[0] for number in range(64 + excess)]
    decoder = SampledValueDecoder(4000)

    assert len(list(decoder.decode_frames(frames))) == 64
    assert sum("limit is 64 streams" in warning for warning in decoder.warnings.values()) == excess


def test_recording_span(tmp_path, excess):
    start_s = 10 * 366 * 86_400 - 1 + 2 * excess
    later = "".join(f"{start_s + index / 4000},{volts:.2f}\n" for index, volts in enumerate(VOLTS[:, 0]))
    (tmp_path / "v.csv").write_text("time (s),Va\n" + ROWS + later)

    with assert_error_if(excess, "more than ten years"):
        assert len(read_segments(tmp_path / "v.csv")) == 2
