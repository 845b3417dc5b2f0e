"""Window files (one cycle a row, as CSV or .npy) and data directories (one such file per class)."""

import io
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from io import BufferedReader
from pathlib import Path
from typing import cast

import numpy as np

from pqd_shared.arrays import Dataset, Floats, Windows
from pqd_shared.errors import InputError
from pqd_shared.files import write_atomically
from pqd_shared.limits import MAX_WINDOW_PU
from pqd_shared.model.classes import CLASSES, WINDOW_SAMPLES
from pqd_shared.tables.delimited import Table, format_location
from pqd_shared.tables.npy_files import MAGIC, NpyFile

_STDIN_PATH = "-"
_DATA_SUFFIXES = (".csv", ".tsv", ".npy")  # With any other suffix, a file that names no class is ignored.
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".mat", ".npz", ".parquet", ".json")
_SHAPE_HINT = (
    f"Give one cycle of {WINDOW_SAMPLES} samples a row; for a whole recording, use `pqd-agent analyze`."
)


def read_windows(path: Path | str) -> Iterator[Windows]:
    """Yield the windows of `path` in batches. `-` is standard input, whose rows are yielded on arrival."""
    if str(path) == _STDIN_PATH:
        yield from _read_stream(cast(BufferedReader, sys.stdin.buffer), "standard input")
    else:
        with Path(path).open("rb") as stream:
            yield from _read_stream(stream, str(path))


def parse_windows(content: bytes, name: str = "The request") -> Windows:
    """Parse `content`: a window file, or JSON of one window or a list, optionally under `windows`."""
    if not re.match(rb"(\xef\xbb\xbf)?\s*[\[{]", content):
        return np.concatenate(list(_read_stream(BufferedReader(io.BytesIO(content)), name)))
    try:
        parsed = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({error}). Send a list of windows.") from None
    return check_windows(parsed.get("windows") if isinstance(parsed, dict) else parsed, name)


def check_windows(values: object, name: str) -> Windows:
    """Validate `values`, an array or nested lists, and return float32 windows. A flat list is one window."""
    if not isinstance(values, np.ndarray | list) or getattr(values, "ndim", 1) == 0 or len(values) == 0:
        raise InputError(f"{name} holds no windows. {_SHAPE_HINT}")
    rows = values if isinstance(values[0], np.ndarray | list) else [values]
    for index, row in enumerate(rows):
        length = len(row) if isinstance(row, np.ndarray | list) else 1
        if length != WINDOW_SAMPLES:
            raise _make_length_error(format_location(name, index), length)
        if not _is_numeric_row(row):
            raise InputError(f"{format_location(name, index)} has a value that is not a number. Correct it.")
    return np.concatenate(list(_validate_rows(np.asarray(rows, np.float64), name, 0)))


def read_data_directory(path: Path) -> Dataset:
    """Return every window under `path`, in class order. Classes may be missing."""
    files: dict[int, Path] = {}
    for file in sorted(path.iterdir()):
        if (label := _parse_label(file)) in files:
            raise InputError(f"{files[label]} and {file.name} both hold {CLASSES[label]}. Merge them.")
        if label is not None:
            files[label] = file
    if not files:
        raise InputError(f"{path} holds no class files. Add one for each class, named like Sag.csv.")
    return Dataset.join(
        Dataset(windows, np.full(len(windows), label))
        for label in sorted(files)
        for windows in read_windows(files[label])
    )


def write_data_directory(path: Path, dataset: Dataset) -> None:
    """Write one CSV for each class present, in a directory that holds no windows yet."""
    path.mkdir(parents=True, exist_ok=True)
    if existing := [file.name for file in sorted(path.iterdir()) if file.suffix.lower() in _DATA_SUFFIXES]:
        raise InputError(f"{path} already holds {existing[0]}. Choose a new or empty directory.")
    for label in np.unique(dataset.labels):
        write_atomically(path / f"{CLASSES[label]}.csv", to_csv(dataset.windows[dataset.labels == label]))


def to_csv(windows: Windows) -> bytes:
    text = io.BytesIO()
    np.savetxt(text, windows, fmt="%.9g", delimiter=",")  # Nine digits round-trip every float32.
    return text.getvalue()


def _read_stream(stream: BufferedReader, name: str) -> Iterator[Windows]:
    is_npy = stream.peek(1)[:1] == MAGIC[:1]
    first_row = 0
    for values, line_numbers in _iter_npy_rows(stream, name) if is_npy else _iter_text_rows(stream, name):
        yield from _validate_rows(values, name, first_row, line_numbers)
        first_row += len(values)


def _iter_npy_rows(stream: BufferedReader, name: str) -> Iterator[tuple[Floats, Sequence[int]]]:
    file = NpyFile.open(stream, name)
    *counts, width = [length for length in file.shape if length != 1] or [1]
    if width != WINDOW_SAMPLES or len(counts) > 1 or counts == [0]:
        raise InputError(f"{name} holds an array of shape {file.shape}. {_SHAPE_HINT}")
    for rows in file.iter_rows(counts[0] if counts else 1, width, file.is_column_major):
        yield rows, ()


def _iter_text_rows(stream: BufferedReader, name: str) -> Iterator[tuple[Floats, Sequence[int]]]:
    table = Table(stream, name, WINDOW_SAMPLES)
    samples = _find_sample_columns(table)
    is_all = samples == list(range(len(table.layout.columns)))
    for rows in table:
        yield rows.values if is_all else rows.values[:, samples], rows.line_numbers


def _find_sample_columns(table: Table) -> list[int]:
    """Return the sample columns in order. A header such as s1 to s100 separates them from an id column."""
    columns = table.layout.columns
    header = dict(enumerate(table.header_rows[-1] if table.header_rows else ()))
    groups = defaultdict(list)
    for index, column in enumerate(columns):
        title = header.get(column, "")
        serial = re.search(r"\d+(?:\.\d+)?", title)
        groups[re.sub(r"[\d.]+", "0", title)].append((float(serial[0]) if serial else 0, index))
    for group in groups.values():
        if len(group) == WINDOW_SAMPLES:
            return [index for _, index in sorted(group)]
    if len(columns) == WINDOW_SAMPLES:
        return list(range(WINDOW_SAMPLES))
    first = format_location(table.name, 0, table.layout.first_row + 1)
    if len(table.first_cells) == WINDOW_SAMPLES:
        index = min(set(range(WINDOW_SAMPLES)).difference(columns), default=0)
        raise InputError(
            f"{first} has {table.first_cells[index][:40]!r} in column {index + 1}, not a number. "
            "Correct or remove the row."
        )
    raise _make_length_error(first, len(columns))


def _validate_rows(
    values: Floats, name: str, first_row: int, line_numbers: Sequence[int] = ()
) -> Iterator[Windows]:
    """Yield the rows up to the first bad one, then raise."""
    if -MAX_WINDOW_PU <= values.min() <= values.max() <= MAX_WINDOW_PU:
        yield values.astype(np.float32)
        return
    peaks = np.abs(values).max(axis=1)
    if valid_count := int((peaks <= MAX_WINDOW_PU).argmin()):
        yield values[:valid_count].astype(np.float32)
    line_number = line_numbers[valid_count] if line_numbers else None
    location = format_location(name, first_row + valid_count, line_number)
    if not np.isfinite(peaks[valid_count]):
        raise InputError(
            f"{location} has a value that is missing, NaN or infinite. Correct or remove the row."
        )
    raise InputError(
        f"{location} reaches {peaks[valid_count]:g}, which looks like volts, not per-unit. "
        "Divide by the nominal peak, so that a healthy cycle reaches 1.0."
    )


def _make_length_error(location: str, length: int) -> InputError:
    return InputError(f"{location} has {length} values, not {WINDOW_SAMPLES}. {_SHAPE_HINT}")


def _is_numeric_row(row: Floats | list[object]) -> bool:
    if isinstance(row, np.ndarray):
        return row.ndim == 1 and row.dtype.kind in "fiu"
    return all(isinstance(v, float) or (type(v) is int and v.bit_length() < 64) for v in row)


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).casefold()


def _parse_label(file: Path) -> int | None:
    if file.name.startswith((".", "~$")) or file.is_dir():  # Editors' and file managers' hidden files.
        return None
    for label, name in enumerate(CLASSES):
        if _normalize_name(name) != _normalize_name(file.stem):
            continue
        if file.suffix.lower() in (*_DATA_SUFFIXES, ".txt", ".dat", ""):
            return label
        if file.suffix.lower() in _UNSUPPORTED_SUFFIXES and not file.with_suffix(".csv").exists():
            raise InputError(f"{file} has an unsupported format. Save it as {file.stem}.csv.")
    if file.suffix.lower() in _DATA_SUFFIXES:
        raise InputError(f"{file} names no class. Move it, or name it after one of {', '.join(CLASSES)}.")
    return None
