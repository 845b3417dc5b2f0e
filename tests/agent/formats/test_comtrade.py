from datetime import datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pqd_agent.formats.recording import open_recording
from pqd_agent.signal_options import SignalOptions
from pqd_lab.testing.recording_writers import encode_comtrade, save_record
from pqd_shared.errors import InputError
from support.recordings import make_three_phases, read_segments

VOLTS = make_three_phases(0.2)
ENCODINGS = ["ASCII", "BINARY", "BINARY32", "FLOAT32"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "feeder7.cfg"


def open_circuit(path, **options):
    return open_recording(path, SignalOptions(**options)).circuits[0]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("combined", [False, True])
def test_every_encoding_gives_the_volts_and_a_gap_for_a_missing_value(path, encoding, combined):
    with_missing = VOLTS.copy()
    with_missing[300, 1] = np.nan
    config, data = encode_comtrade(with_missing, encoding)
    if combined:
        sections = f"--- file type: CFG ---\r\n{config}--- file type: DAT {encoding}: {len(data)} ---\r\n"
        (path := path.with_suffix(".cff")).write_bytes(sections.encode() + data)
    else:
        save_record(path, config, data)

    before, after = read_segments(path)

    assert (before[:2], after[:2]) == ((0, 4000), (301 / 4000, 4000))
    np.testing.assert_allclose(np.concatenate([before[2], after[2]]), np.delete(VOLTS, 300, 0), atol=0.011)


def test_ascii_record_may_omit_status_cells(path):
    config, data = encode_comtrade(VOLTS, "ASCII")
    save_record(path, config, data.replace(b",0\r\n", b"\r\n"))

    ((_, _, volts),) = read_segments(path)

    np.testing.assert_allclose(volts, VOLTS, atol=0.011)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("lost_bytes", [2, 5000])
def test_truncated_record_is_rejected_when_opened(path, encoding, lost_bytes):
    config, data = encode_comtrade(VOLTS, encoding)
    save_record(path, config, data.rstrip(b"\r\n")[:-lost_bytes])

    with pytest.raises(InputError, match=r"feeder7.dat ends after \d+ of the 800 samples that feeder7.cfg"):
        open_circuit(path)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda config, data: (config, data[:6400] + bytes(6400)), "ends after 400 of the 800"),
        (lambda config, data: (config.replace(",800", ",8000000000"), data), "of the 8,000,000,000"),
        (lambda config, data: (config.replace("3A", "3000000000A"), data), "line 6 is not an analog"),
        (lambda config, data: (config.replace("\n1\r\n4", "\n9999999999\r\n4"), data), "not a sampling rate"),
        (lambda config, data: (config[: config.index("03/04")], data), "cfg ends before"),
        (lambda config, data: (config, encode_comtrade(VOLTS, "BINARY32")[1]), "belong together"),
        (
            lambda config, _: (
                config.replace("BINARY", "ASCII"),
                encode_comtrade(np.tile(VOLTS, 2), "ASCII", names="abcdef")[1],
            ),
            "belong together",
        ),
        (
            lambda config, _: (
                config.replace("BINARY", "ASCII"),
                encode_comtrade(VOLTS[:, :2], "ASCII", names="ab")[1],
            ),
            "belong together",
        ),
    ],
)
def test_inconsistent_record_is_rejected(path, corrupt, message):
    save_record(path, *corrupt(*encode_comtrade(VOLTS)))

    with pytest.raises(InputError, match=message):
        open_circuit(path)


def test_truncated_last_number_differs_from_a_missing_line_ending(path):
    config, data = encode_comtrade(VOLTS, "ASCII")
    config = config.replace("4,3A,1D", "3,3A,0D").replace("1,trip,,,0\r\n", "")
    data = data.replace(b",0\r\n", b"\r\n").rstrip()

    assert len(read_segments(save_record(path, config, data))[0][2]) == 800
    for lost_bytes in range(1, 6):
        with pytest.raises(InputError, match="ends after 799 of the 800"):
            open_circuit(save_record(path, config, data[:-lost_bytes]))


def test_samples_skipped_by_numbers_and_timestamps_are_a_gap(path):
    config, data = encode_comtrade(VOLTS, "ASCII")
    lines = data.splitlines(keepends=True)
    save_record(path, config.replace(",800", ",770"), b"".join(lines[:500] + lines[530:]))

    assert [(round(start_s * 4000), len(volts)) for start_s, _, volts in read_segments(path)] == [
        (0, 500),
        (530, 270),
    ]


@pytest.mark.parametrize(
    ("standard", "written"),
    [(",V,", ',"V",'), (",V,", ",V pri,"), ("\n50", "\n50Hz"), (",800", ",800.0"), (",800", ",0")],
)
def test_nonstandard_config_is_accepted(path, standard, written):
    config, data = encode_comtrade(VOLTS)

    ((_, _, volts),) = read_segments(save_record(path, config.replace(standard, written), data))

    np.testing.assert_allclose(volts, VOLTS, atol=0.011)


@pytest.mark.parametrize(("present_suffix", "missing_suffix"), [(".cfg", ".dat"), (".dat", ".cfg")])
@pytest.mark.parametrize("encoding", ["ASCII", "BINARY"])
def test_missing_companion_file_is_named(path, present_suffix, missing_suffix, encoding):
    save_record(path, *encode_comtrade(VOLTS, encoding)).with_suffix(missing_suffix).unlink()

    with pytest.raises(InputError, match=f"has no feeder7{missing_suffix} beside it"):
        open_circuit(path.with_suffix(present_suffix))


def test_secondary_kilovolts_become_primary_volts(path):
    config, data = encode_comtrade(VOLTS)
    save_record(path, config.replace(",V,", ",kV,").replace(",1,1,P", ",11000,110,S"), data)

    np.testing.assert_allclose(read_segments(path, scale=2)[0][2], VOLTS * 2e5, atol=2100)


@pytest.mark.parametrize(
    ("year", "ending", "options", "origin"),
    [
        ("", "", {}, "2026-03-04T10:00:00"),
        ("1999", "", {}, "2026-04-03T10:00:00"),
        ("2001", "\x1a", {"timezone": "Europe/Paris"}, "2026-04-03T10:00:00+02:00"),
        ("2013", "-5h30,-5h30\r\n0,0", {}, "2026-04-03T10:00:00-05:30"),
    ],
)
def test_date_order_and_zone_follow_the_revision(path, year, ending, options, origin):
    config, data = encode_comtrade(VOLTS, year=year)

    assert (
        datetime.isoformat(open_circuit(save_record(path, config + ending, data), **options).origin) == origin
    )


@pytest.mark.parametrize("encoding", ["cp1251", "cp866", "utf-8-sig", "utf-16"])
def test_cyrillic_names_and_units_are_decoded(path, encoding):
    names = [f"Напряжение секции U{phase}" for phase in "\u0430\u0432\u0441"]
    config, data = encode_comtrade(VOLTS, names=names)
    save_record(path, config.replace(",V,", ",\u043a\u0412,").encode(encoding), data)

    assert open_circuit(path).channels == tuple(names)
    assert read_segments(path)[0][2].max() == pytest.approx(325_000, rel=0.01)


def test_timestamps_give_the_rate_and_gaps_across_an_overflow(path):
    stamps_us = 2**32 - 50_000 + np.arange(800) * 250 + (np.arange(800) >= 500) * 30_000

    segments = read_segments(save_record(path, *encode_comtrade(VOLTS, stamps_us=stamps_us)))

    assert [(round(start_s, 6), rate, len(volts)) for start_s, rate, volts in segments] == [
        (0, 4000, 500),
        (0.155, 4000, 300),
    ]


@given(st.sampled_from(ENCODINGS), st.integers(0, 10**6), st.binary(max_size=6), st.booleans())
def test_random_corruption_gives_samples_or_an_input_error(
    tmp_path_factory, encoding, offset, junk, in_config
):
    config, data = encode_comtrade(VOLTS[:40], encoding)
    files = [data, config.encode()]
    offset %= len(files[in_config])
    files[in_config] = files[in_config][:offset] + junk + files[in_config][offset + 3 :]
    path = save_record(tmp_path_factory.mktemp("damaged") / "r.cfg", *reversed(files))

    try:
        assert all(np.isfinite(volts).all() for *_, volts in read_segments(path))
    except InputError as error:
        assert str(path.parent) in str(error)


@pytest.mark.parametrize(
    ("ratio", "factor"),
    [("110,100,S", 1100), ("110000,100,S", 1100), ("110,0.1,S", 1100), ("1,1,S", 1), ("110,100,P", 1000)],
)
def test_unit_of_secondary_and_primary_gives_primary_volts(path, ratio, factor):
    config, data = encode_comtrade(VOLTS)
    save_record(path, config.replace(",V,", ",V/kV,").replace("1,1,P", ratio), data)

    np.testing.assert_allclose(read_segments(path)[0][2] / factor, VOLTS, atol=0.011)


def test_declared_minimum_is_clipping_at_a_peak_and_missing_elsewhere(path):
    expected = np.clip(VOLTS * 2.2, -655.36, 655.34)
    with_missing = expected.copy()
    with_missing[400:403, 0] = np.nan
    config, data = encode_comtrade(with_missing)
    save_record(path, config.replace("-32767", "-32768"), data)

    before, after = read_segments(path)

    np.testing.assert_allclose(before[2], expected[:400], atol=0.011)
    np.testing.assert_allclose(after[2], expected[403:], atol=0.011)
    recording = open_recording(path, SignalOptions())
    assert list(recording.iter_blocks([0]))
    assert "clipping" in recording.warnings.pop()


@pytest.mark.parametrize("columns", [[0], [0, 1, 2]])
@pytest.mark.parametrize("missing_count", [1, 200])
def test_1991_marker_is_a_gap_but_noise_and_zero_crossings_are_not(path, columns, missing_count):
    volts = VOLTS.copy()
    volts[600:] = np.random.default_rng(0).integers(-1, 1, (200, 3)) * 0.02
    volts[36, 0] = -0.02
    volts[100 : 100 + missing_count, columns] = -0.02

    segments = read_segments(save_record(path, *encode_comtrade(volts, year="")))

    spans = [(round(start_s * 4000), len(run)) for start_s, _, run in segments]
    assert spans == [(0, 100), (100 + missing_count, 700 - missing_count)]


@pytest.mark.parametrize(("unit", "factor"), [("\u0412", 1), ("\u043a\u0412", 1000)])
def test_cyrillic_unit_is_read_when_it_is_the_only_text_outside_ascii(path, unit, factor):
    config, data = encode_comtrade(VOLTS)
    save_record(path, config.replace(",V,", f",{unit},").encode("cp1251"), data)

    np.testing.assert_allclose(read_segments(path)[0][2] / factor, VOLTS, atol=0.011)
