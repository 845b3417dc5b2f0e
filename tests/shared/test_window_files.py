import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pqd_shared.arrays import Dataset
from pqd_shared.errors import InputError
from pqd_shared.model.classes import CLASSES
from pqd_shared.tables.cells import parse_number
from pqd_shared.tables.window_files import (
    parse_windows,
    read_data_directory,
    read_windows,
    write_data_directory,
)

WINDOWS = np.round(np.sin(np.linspace(0, 2 * np.pi, 100, endpoint=False) + np.arange(12)[:, None]), 5)
ROWS = [",".join(f"{v:.5f}" for v in row) for row in WINDOWS]
CLEAN = "\n".join(ROWS) + "\n"
HEADER = ",".join(f"s{n}" for n in range(100))
COUNTING = ",".join(map(str, range(100)))
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "header": f"{HEADER}\n{CLEAN}".encode(),
    "title": f"Feeder 7\n2024\nRate,5000\n\n{HEADER}\n{CLEAN}".encode(),
    "counting header": f"{COUNTING}\n{CLEAN}".encode(),
    "data frame": "\n".join([f",{COUNTING}", *(f"{n},{row}" for n, row in enumerate(ROWS))]).encode(),
    "notes column": "\n".join([f"{HEADER},note", *(f"{row},fine" for row in ROWS)]).encode(),
    "sorted columns": "\n".join(
        ",".join(row.split(",")[row_index] for row_index in sorted(range(100), key=str))
        for row in [HEADER, *ROWS]
    ).encode(),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,\n  \n").encode(),
    "decimal commas": GERMAN.encode(),
    "sep line": f"sep=;\n{GERMAN}".encode(),
    "quoted decimal commas": ('"' + GERMAN.strip().replace(";", '","').replace("\n", '"\n"') + '"').encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "carriage returns": CLEAN.replace("\n", "\r").encode(),
    "unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "code page": f"Tension réseau à 20 °C\n{CLEAN}".encode("cp1252"),
    "spaces": CLEAN.replace(",", "   ").encode(),
    "trailing separator": CLEAN.replace("\n", ",\n").encode(),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}").encode(),
    "joined files": "\n".join([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]).encode(),
    "json": json.dumps({"windows": WINDOWS.tolist()}).encode(),
}


def encode_npy(array):
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()


@pytest.mark.parametrize("form", FORMS)
def test_every_window_file_variant_gives_the_same_windows(form):
    np.testing.assert_allclose(parse_windows(FORMS[form]), WINDOWS, atol=1e-7)


@pytest.mark.parametrize("array", [WINDOWS, np.asfortranarray(WINDOWS), WINDOWS[:, :, None].astype(">f4")])
def test_an_npy_file_is_read_in_any_memory_order(array):
    np.testing.assert_allclose(parse_windows(encode_npy(array)), WINDOWS, atol=1e-7)


@pytest.mark.filterwarnings("error")
def test_an_npy_file_from_python_2_is_read_without_a_warning():
    content = encode_npy(WINDOWS).replace(b"(12, 100)", b"(12L,100)")

    assert b"12L" in content
    np.testing.assert_allclose(parse_windows(content), WINDOWS, atol=1e-7)


@pytest.mark.parametrize("row_index", [0, 1, 11])
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (ROWS[0].rpartition(",")[0], "has 99 values, not 100"),
        (ROWS[0] + ",0.5", "has 101 values, not 100"),
        ("0.1,0.2,0.3", "has 3 values, not 100"),
        ("oops," + ROWS[0].partition(",")[2], "'oops' in column 1"),
        ("#DIV/0!," + ROWS[0].partition(",")[2], "'#DIV/0!' in column 1"),
        ("nan," + ROWS[0].partition(",")[2], "NaN"),
        ("," + ROWS[0].partition(",")[2], "missing"),
        ("325.2," + ROWS[0].partition(",")[2], "volts, not per-unit"),
    ],
)
def test_invalid_row_is_reported_after_the_rows_before_it(tmp_path, row_index, row, cause):
    path = tmp_path / "w.csv"
    path.write_text("\n".join(["Feeder 7", *ROWS[:row_index], row, *ROWS[row_index + 1 :]]))
    row_count = 0

    with pytest.raises(InputError, match=rf"w.csv: row {row_index} \(line {row_index + 2}\) .*{cause}"):
        for windows in read_windows(path):
            row_count += len(windows)

    assert row_count == row_index


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no rows"),
        (HEADER.encode(), "no rows"),
        (b"1,2.5,3\n" * 4, "has 3 values, not 100"),
        (b"PK\3\4\0\0\0\0\xff\xfe\n", "not text"),
        (encode_npy(WINDOWS)[:-8], "ends before"),
        (encode_npy(WINDOWS.T), r"shape \(100, 12\)"),
        (encode_npy(np.array([{}])), "not real numbers"),
        (b"[[1, 2]]", "row 0 has 2 values"),
        (json.dumps([["1"] * 100]).encode(), "not a number"),
        (b"[1,", "not valid JSON"),
    ],
)
def test_invalid_content_is_rejected_with_the_cause(content, cause):
    with pytest.raises(InputError, match=cause):
        parse_windows(content)


@given(st.text('0123456789,;.-e"\t\n\r :ax#', max_size=200) | st.text(max_size=50))
def test_arbitrary_text_gives_windows_or_an_input_error(text):
    for content in (text, f"{ROWS[0]}\n{text}", f"{text}\n{CLEAN}"):
        try:
            assert parse_windows(content.encode()).shape[1] == 100
        except InputError as error:
            assert str(error).endswith(".")


@given(st.floats(-1e9, 1e9), st.sampled_from([",.", ".,", " ,", "'."]))
def test_a_number_is_read_back_under_any_grouping(value, marks):
    formatted = f"{value:,.2f}".translate(str.maketrans(",.", marks))

    assert parse_number(formatted, decimal_comma=marks[1] == ",") == float(f"{value:.2f}")


def test_batches_are_yielded_before_the_input_is_read_to_its_end(monkeypatch):
    content = io.BytesIO((CLEAN * 200).encode())
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(content)))

    batches = [(len(windows), content.tell()) for windows in read_windows("-")]

    assert sum(row_count for row_count, _ in batches) == 2400
    assert np.diff([0, *(offset for _, offset in batches)]).max() < content.tell() / 3


def test_data_directory_round_trips_with_case_insensitive_names(tmp_path):
    data = Dataset(WINDOWS.astype(np.float32), np.repeat([0, 1, 14], 4))
    write_data_directory(tmp_path, data)
    (tmp_path / "Sag_with_Harmonics.csv").rename(tmp_path / "sag with harmonics.CSV")
    (tmp_path / "Details.txt").write_text("Recorded in May.")
    (tmp_path / "._Sag.csv").write_bytes(b"\0")

    read = read_data_directory(tmp_path)

    assert np.array_equal(read.windows, data.windows)
    assert np.array_equal(read.labels, data.labels)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([], "no class files"),
        (["Sag.csv", "Dip.csv"], "Dip.csv names no class"),
        (["Sag.csv", "SAG.txt"], "both hold Sag"),
        (["Sag.csv", "Swell.xlsx"], "Save it as Swell.csv"),
    ],
)
def test_ambiguous_data_directory_is_rejected(tmp_path, names, cause):
    for name in names:
        (tmp_path / name).write_text(CLEAN)

    with pytest.raises(InputError, match=cause):
        read_data_directory(tmp_path)


def test_writing_a_data_directory_never_replaces_windows(tmp_path):
    (tmp_path / "sag.csv").write_text(CLEAN)

    with pytest.raises(InputError, match="already holds"):
        write_data_directory(tmp_path, Dataset(WINDOWS, np.ones(12, int)))


def test_seed_pqd_is_a_data_directory(seed_pqd):
    assert np.bincount(read_data_directory(seed_pqd).labels).tolist() == [1000] * len(CLASSES)
