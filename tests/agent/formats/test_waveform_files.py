"""CSV, WAV and .npy."""

import re
import wave
from datetime import datetime, timedelta
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import wavfile

from pqd_agent.formats.recording import open_recording
from pqd_agent.formats.timestamps import iter_timestamped_blocks
from pqd_agent.signal_options import SignalOptions
from pqd_shared.errors import InputError
from support.recordings import make_three_phases, read_segments

VOLTS = make_three_phases(0.1).round(2)
NEAR_MIDNIGHT = datetime(2026, 3, 14, 23, 59, 59, 950_000)


def format_table(header="Time,Va,Vb,Vc", time=lambda s: f"{s:.5f}", cell=lambda v: f"{v:.2f}", separator=","):
    rows = [separator.join([time(index / 4000), *map(cell, row)]) for index, row in enumerate(VOLTS)]
    return "\n".join([header.replace(",", separator), *rows]) + "\n"


def make_time_formatter(form):
    return lambda seconds: (NEAR_MIDNIGHT + timedelta(seconds=seconds)).strftime(form)


FORMS = {
    "plain": format_table(),
    "no header": format_table(""),
    "scope": format_table(
        "Model,MSO44\nSample Interval,2.5e-4\n\nTIME,CH1,CH2,CH3", lambda s: f"{s - 0.05:.6e}"
    ),
    "units row": format_table("x-axis,1,2,3\nsecond,Volt,Volt,Volt"),
    "kilovolts": format_table(
        "t [ms],Ua [kV],Ub [kV],Uc [kV]", lambda s: f"{s * 1e3:.2f}", lambda v: f"{v / 1e3:.5f}"
    ),
    "decimal commas": format_table(separator=";").replace(".", ","),
    "sample numbers": format_table("n,Time,Va,Vb,Vc", lambda s: f"{round(s * 4000)},{s:.5f}"),
    "epoch": format_table(time=lambda s: f"{1.8e9 + s:.6f}"),
    "epoch milliseconds": format_table(time=lambda s: f"{1.8e12 + s * 1e3:.2f}"),
    "iso": format_table(time=make_time_formatter("%Y-%m-%dT%H:%M:%S.%f+01:00")),
    "date and time": format_table("Date,Time,Va,Vb,Vc", make_time_formatter("%d.%m.%Y,%H:%M:%S.%f")),
    "units in cells": format_table(time=lambda s: f"{s:.5f} s", cell=lambda v: f"{v:.2f} V"),
    "twelve hours": format_table(time=make_time_formatter("%m/%d/%Y %I:%M:%S.%f %p")),
    "phases in brackets": format_table("time,V(a),V(b),V(c)"),
    "voltages by phase": format_table("Time,Voltage (A),Voltage (B),Voltage (C)"),
    "counts": format_table("Time,Va (raw),Vb (raw),Vc (raw)"),
    "peak volts": format_table("Time,U1 [V AC],U2 [Vpk],U3 [Volts]"),
    "phases from 0": format_table("Time,V0,V1,V2"),
    "motor terminals": format_table("Time,U,V,W"),
    "time in a name": format_table("Time,Va realtime,Vb realtime,Vc realtime"),
    "spaces in names": format_table("Time (s),Va (V),Vb (V),Vc (V)", separator="  "),
    "microcontroller": format_table("micros,Va,Vb,Vc", lambda s: f"{5e6 + s * 1e6:.0f}"),
    "unit in the name": format_table("TimeMs,Va,Vb,Vc", lambda s: f"{s * 1e3:.2f}"),
    "clock beside a finer time": format_table("Clock,t,Va,Vb,Vc", lambda s: f"10:00:00,{s:.5f}"),
    "three digits of time": format_table(time=lambda s: f"{s + 0.05:.2E}"),
    "totals": format_table() + ",,,\nTotal,0,0,0\nMax,325,325,325\nEnd of data\n",
    "line break in a title": format_table('Time,"Va\n(V)","Vb\n(V)","Vc\n(V)"'),
    "padded with zeros": format_table() + "\0" * 500,
    "no last line ending": format_table().rstrip(),
    "hioki": format_table('"INTERVAL",2.5E-04\n"SIGNAL","TIME","CH1","CH2","CH3"\n"DATA"'),
    "labview": format_table("Samples,400,400,400\nUnit,Volts,Volts,Volts\nX0,0,0,0\nX_Value,ai0,ai1,ai2"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_table_variant_gives_the_same_samples(tmp_path, form):
    (tmp_path / "scope.txt").write_text(FORMS[form])

    ((start_s, rate_hz, volts),) = read_segments(tmp_path / "scope.txt")

    assert (start_s, rate_hz) == (0, 4000)
    np.testing.assert_allclose(volts, VOLTS, atol=1e-6)


def test_one_column_with_decimal_commas_is_not_two_columns(tmp_path):
    (tmp_path / "v.csv").write_text("\n".join(f"{v:.2f}".replace(".", ",") for v in VOLTS[:, 0]))

    np.testing.assert_allclose(read_segments(tmp_path / "v.csv", rate=4000)[0][2], VOLTS[:, :1])


@pytest.mark.parametrize(
    ("form", "origin"), [("%d/%m/%Y", NEAR_MIDNIGHT), ("%d-%b-%Y", NEAR_MIDNIGHT), ("03/04/2026", None)]
)
def test_date_is_used_only_if_unambiguous(tmp_path, form, origin):
    (tmp_path / "v.csv").write_text(format_table(time=make_time_formatter(f"{form} %H:%M:%S.%f")))

    recording = open_recording(tmp_path / "v.csv", SignalOptions())

    assert (recording.circuits[0].origin, bool(recording.warnings)) == (origin, origin is None)


@pytest.mark.parametrize("options", [{}, {"rate": 4000}])
def test_missing_rows_and_empty_cells_are_gaps(tmp_path, options):
    lines = format_table().splitlines()
    lines[301] = lines[301].rpartition(",")[0] + ","
    (tmp_path / "v.csv").write_text("\n".join(lines[:101] + lines[121:]))

    segments = read_segments(tmp_path / "v.csv", **options)

    assert [(round(start_s * 4000), len(volts)) for start_s, _, volts in segments] == [
        (0, 100),
        (120, 180),
        (301, 99),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_table("n,Va,Vb,Vc", lambda s: f"{s * 4000:.0f}"), "Give --rate"),
        (format_table(time=lambda s: f"{s * 1000:.2f}"), "Give --rate"),
        (format_table() + format_table(""), "time runs backwards"),
        (format_table().replace("0.05000,", "0.05000,over"), r"line 202\) has 'over"),
        (format_table("Time (s),Va,Vb,Vc", lambda s: f"{s * 4000:.0f}"), "too slowly for a waveform"),
        (format_table()[:-6], "ends inside the last number of line 401"),
        (format_table(time=lambda s: f"10:00:0{s // 0.06:.0f}"), "too coarse timestamps"),
        (format_table().replace("0.00000,", ","), "line 2 has no time"),
    ],
    ids=["counted", "no unit", "joined", "text", "slow", "cut", "coarse", "no first time"],
)
def test_ambiguous_or_damaged_table_is_rejected(tmp_path, text, message):
    (tmp_path / "v.csv").write_text(text)

    with pytest.raises(InputError, match=message):
        read_segments(tmp_path / "v.csv")


@given(st.sampled_from([960, 3200, 6400, 7680, 12800, 44100]), st.integers(4, 9), st.integers(300, 7000))
def test_rounded_timestamps_give_the_rate_and_no_gap(rate_hz, decimals, batch):
    times_s = np.round(np.arange(24_000) / rate_hz, decimals)
    batches = [
        (times_s[index : index + batch], times_s[index : index + batch, None])
        for index in range(0, 24_000, batch)
    ]

    blocks = list(iter_timestamped_blocks(batches, "r"))

    assert np.array_equal(np.concatenate([block.values[:, 0] for block in blocks]), times_s)
    assert all(later.is_contiguous_with(earlier) for earlier, later in pairwise(blocks))
    assert [block.rate_hz for block in blocks] == pytest.approx([rate_hz] * len(blocks), rel=0.003)


COARSE = {
    "three digits": lambda times_s: np.array([float(f"{index:.2e}") for index in times_s]),
    "five digits": lambda times_s: np.array([float(f"{index:.4e}") for index in times_s + 6]),
    "whole seconds": lambda times_s: np.floor(times_s + 0.4),
    "once a buffer": lambda times_s: np.floor(times_s * 10) / 10 + np.sin(np.floor(times_s * 10)) / 1000,
}


@pytest.mark.parametrize("form", COARSE)
@pytest.mark.parametrize("rate_hz", [2000, 6400, 7681])
@pytest.mark.parametrize("lost_s", [0, 5])
def test_timestamps_that_many_rows_share_give_the_rate_and_only_real_gaps(form, rate_hz, lost_s):
    true_s = np.arange(12 * rate_hz) / rate_hz
    true_s += lost_s * (true_s >= 5.6)
    parts = np.array_split(COARSE[form](true_s), 9)

    blocks = list(iter_timestamped_blocks(((part, part[:, None]) for part in parts), "r"))

    assert sum(len(block.values) for block in blocks) == len(true_s)
    gaps_s = [
        later.start_s - earlier.end_s
        for earlier, later in pairwise(blocks)
        if not later.is_contiguous_with(earlier)
    ]
    assert gaps_s == pytest.approx([lost_s] if lost_s else [], abs=0.1)
    assert [block.rate_hz for block in blocks] == pytest.approx([rate_hz] * len(blocks), rel=0.01)


def test_jittered_timestamps_give_no_gap():
    times_s = np.arange(20_000) / 2000 + np.random.default_rng(0).uniform(0, 4e-4, 20_000)

    blocks = list(iter_timestamped_blocks([(times_s, times_s[:, None])], "r"))

    assert [block.rate_hz for block in blocks] == [2000, 2000]
    assert blocks[1].is_contiguous_with(blocks[0])


@pytest.mark.parametrize("kind", ["int16", "int32", "float32", "float64"])
def test_wav_is_detected_by_content(tmp_path, kind):
    wavfile.write(tmp_path / "mains.bin", 4000, (VOLTS * 100).round().astype(kind))

    ((_, rate_hz, volts),) = read_segments(tmp_path / "mains.bin", scale=0.01)

    assert rate_hz == 4000
    np.testing.assert_allclose(volts, VOLTS, atol=1e-9)


def test_clipped_24_bit_wav_gives_a_warning(tmp_path):
    counts = np.clip(VOLTS[:, 0] * 30_000, -(2**23), 2**23 - 1).astype(int)
    with wave.open(str(tmp_path / "v.wav"), "wb") as file:
        file.setparams((1, 3, 4000, 0, "NONE", ""))
        file.writeframes(b"".join(count.to_bytes(3, "little", signed=True) for count in counts.tolist()))
    recording = open_recording(tmp_path / "v.wav", SignalOptions())

    ((_, block),) = recording.iter_blocks([0])

    assert np.array_equal(block.values[:, 0], counts)
    assert "clipping" in recording.warnings.pop()


@pytest.mark.parametrize("array", [VOLTS, VOLTS.T, VOLTS.T.copy(), np.asfortranarray(VOLTS), VOLTS[:, 0]])
def test_array_is_read_in_either_orientation(tmp_path, array):
    np.save(tmp_path / "v.npy", array)

    assert np.array_equal(
        read_segments(tmp_path / "v.npy", rate=4000)[0][2], VOLTS[:, : 3 if array.ndim == 2 else 1]
    )


def test_time_column_of_an_array_is_not_a_phase(tmp_path):
    np.save(tmp_path / "v.npy", np.column_stack([np.arange(400) / 4000, VOLTS[:, :2]]))

    assert np.array_equal(read_segments(tmp_path / "v.npy", rate=4000)[0][2], VOLTS[:, :2])


def test_a_header_that_declares_billions_of_samples_is_rejected(tmp_path):
    wavfile.write(tmp_path / "v.wav", 4000, VOLTS[:, 0].astype("int16"))
    np.save(tmp_path / "v.npy", VOLTS)
    for name, declared, billions in [
        ("v.wav", rb"data....", b"data\0\0\0\xf0"),
        ("v.npy", rb"\(400, 3\), } {8}", b"(40000000000, 3), }"),
    ]:
        path = tmp_path / name
        path.write_bytes(re.sub(declared, billions, path.read_bytes(), count=1))

        with pytest.raises(InputError, match=r"\d+,\d{3},\d{3},\d{3} .*that its header declares"):
            read_segments(path, rate=4000)


def compute_phases(times_s):
    return 325 * np.sin(2 * np.pi * (50.2 * times_s[:, None] - np.arange(3) / 3))


STEPS_S = {
    "follows the waveform": lambda count: 3.5e-4 + 2.5e-4 * np.sin(np.arange(count) / 5),
    "random": lambda count: np.random.default_rng(0).uniform(2e-5, 6e-4, count),
    "slows down": lambda count: np.linspace(1e-4, 6e-4, count),
    "refines at events": lambda count: np.where(np.arange(count) % 300 < 12, 1e-6, 2e-4),
}


@pytest.mark.parametrize("form", STEPS_S)
@pytest.mark.parametrize("count", [1500, 24_000])
def test_variable_steps_are_resampled_at_their_true_times(form, count):
    times_s = np.append(0, np.cumsum(STEPS_S[form](count)))
    batches = [(part, compute_phases(part)) for part in np.array_split(times_s, 6)]

    blocks = list(iter_timestamped_blocks(batches, "r"))

    assert all(later.is_contiguous_with(earlier) for earlier, later in pairwise(blocks))
    assert blocks[-1].end_s == pytest.approx(times_s[-1], abs=1e-3)
    for block in blocks:
        expected = compute_phases(block.start_s + np.arange(len(block.values)) / block.rate_hz)
        np.testing.assert_allclose(block.values, expected, atol=2)


@pytest.mark.parametrize("form", ["jitter", "bursts", "rounded", "losses"])
def test_even_samples_with_uneven_timestamps_are_not_interpolated(form):
    true_s, rng = np.arange(4000) / 6400, np.random.default_rng(0)
    true_s = true_s[rng.random(4000) > 0.02 * (form == "losses")]
    times_s = {
        "jitter": true_s + rng.uniform(0, 1.2e-4, len(true_s)),
        "bursts": np.floor(true_s * 800 + 1e-6) / 800 + np.arange(len(true_s)) % 8 * 1e-5,
        "rounded": true_s.round(4),
        "losses": true_s.round(5),
    }[form]

    blocks = list(iter_timestamped_blocks([(times_s, compute_phases(true_s))], "r"))

    assert np.array_equal(np.concatenate([block.values for block in blocks]), compute_phases(true_s))


@pytest.mark.parametrize("pattern", ["Vabc({})", "Vabc:{}", "Vabc_B1[{}]", "V_abc_{}"])
@pytest.mark.parametrize("first_index", [0, 1])
def test_elements_of_a_three_phase_vector_are_one_circuit(tmp_path, pattern, first_index):
    names = [pattern.format(first_index + phase) for phase in range(3)]
    header = ",".join(["time", *names, *(name.replace("V", "I") for name in names)])
    rows = np.column_stack([np.arange(400) / 4000, VOLTS, VOLTS / 2])
    np.savetxt(tmp_path / "v.csv", rows, delimiter=",", header=header, comments="")

    (circuit,) = open_recording(tmp_path / "v.csv", SignalOptions()).circuits

    assert circuit.channels == tuple(names)


def write_scope_file(path, header, *columns):
    np.savetxt(
        path, np.column_stack([np.arange(400) / 4000, *columns]), "%.5f", ",", header=header, comments=""
    )
    return path


@pytest.mark.parametrize(
    "header",
    [
        "Model,MSO44\nVertical Units,A,V\nVertical Scale,1,100\nTIME,CH1,CH2",
        "Vertical Units,A,,Vertical Units,V\nTIME,CH1,CH2",
        "Time,Channel A,Channel B\n(s),(A),(V)",
    ],
)
def test_current_probe_is_left_out_by_its_unit(tmp_path, header):
    path = write_scope_file(tmp_path / "v.csv", header, VOLTS[:, 1] * 0.7, VOLTS[:, 0])

    np.testing.assert_allclose(read_segments(path)[0][2], VOLTS[:, :1])


@pytest.mark.parametrize(
    ("header", "column_count", "message"),
    [
        ("Vertical Units,A\nTIME,CH1", 1, "no voltage channel"),
        ("x-axis,1\nsecond,Ampere", 1, "no voltage channel"),
        ("Time,Channel A\n(s),(A)", 1, "no voltage channel"),
        ("Time,Channel A,Channel B\n(s),(V),(V)", 2, "does not show which channels"),
        ("Time,Va [V/kV]", 1, "two units"),
    ],
)
def test_channel_that_may_not_hold_volts_is_rejected(tmp_path, header, column_count, message):
    path = write_scope_file(tmp_path / "v.csv", header, *[VOLTS[:, 0] / 40, VOLTS[:, 0]][:column_count])

    with pytest.raises(InputError, match=message):
        read_segments(path)


@pytest.mark.parametrize(("above", "below"), [("∞", "-∞"), ("+OVER", "-OVER"), ("Infinity", "-Infinity")])
def test_over_range_samples_are_clipped_not_lost(tmp_path, above, below):
    text = format_table(cell=lambda v: above if v > 300 else below if v < -300 else f"{v:.2f}")
    (tmp_path / "v.csv").write_text(text, encoding="utf-8")
    recording = open_recording(tmp_path / "v.csv", SignalOptions())

    ((_, block),) = recording.iter_blocks([0])

    np.testing.assert_allclose(block.values, np.clip(VOLTS, -300, 300), atol=10)
    assert "clipping" in recording.warnings.pop()


def test_microseconds_in_a_western_code_page_are_read(tmp_path):
    text = format_table(
        "Zeit [\u00b5s],U1 S\u00fcd [V],U2 S\u00fcd [V],U3 S\u00fcd [V]", lambda s: f"{s * 1e6:.0f}"
    )
    (tmp_path / "v.csv").write_text(text, encoding="cp1252")

    assert read_segments(tmp_path / "v.csv")[0][1] == 4000
