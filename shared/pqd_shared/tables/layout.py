"""Detection of a text table's separator, decimal mark and numeric columns from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile

from pqd_shared.errors import InputError
from pqd_shared.tables.cells import detect_decimal_mark, parse_number, parse_time_of_day

SEPARATORS = (";", "\t", ",", "|", " ")  # In order of preference. A space means any run of whitespace.
_BODY_LINES = 8  # Enough to outvote a few bad rows.
_BODY_CELLS = 1000  # Where rows are short, enough to outvote a channel that drops out for a while.
_MIN_WIDE_ROW_CELLS = 50  # No title or note holds this many numbers.
_BLANK_OR_COMMENT = re.compile(r"""[\s,;|"'`=_*+\-–—\x1a]*$|\s*"?(#(?![A-Z/0]{3})|//|%)""")  # Not #DIV/0!
_SUMMARY_ROW = re.compile(
    r"""\s*"?((grand )?total|sum(me)?|m(in|ax)(imum)?|mean|average|avg|end( of \w+)?)"""
    r"""[":.]*(\s*([,;\t|]|$)| +-?\d)""",
    re.IGNORECASE,
)
_OPEN_QUOTE = re.compile(r"""(^|[,;\t|])"[^"]*$""")
_MAX_CELL_LINES = 20  # Of a quoted cell with line breaks.
_CORRUPT_NUMBER = re.compile(r"[\d#]|^(n/?a)?$", re.IGNORECASE)  # Unlike a setting's name.
_PLAIN_NUMBERS = re.compile(r"(?:-?\d++(?:\.\d++)?+(?:[eE][-+]?\d++)?+\n)++", re.ASCII)
_ONE_DECIMAL = re.compile(r"\s*-?\d+(,\d+)?([eE][-+]?\d+)?\s*")


@dataclass(frozen=True)
class Layout:
    separator: str
    decimal_comma: bool
    columns: tuple[int, ...]  # The indices of numeric and time-of-day columns.
    width: int  # Of a row, with its text columns.
    first_row: int  # Index among the lines.


def split_cells(line: str, separator: str) -> list[str]:
    """Return the cells of `line`, without trailing empty ones."""
    if '"' in line:
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            cells = [line]
    else:
        cells = line.split(None if separator == " " else separator)
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def is_blank_or_comment(line: str) -> bool:
    return _BLANK_OR_COMMENT.match(line) is not None


def is_data_candidate(line: str) -> bool:
    """Whether `line` is neither blank, a comment, a row of totals nor an end-of-data marker."""
    return not (_BLANK_OR_COMMENT.match(line) or _SUMMARY_ROW.match(line))


def join_quoted_lines(lines: list[str]) -> list[str]:
    """Join the lines of each multi-line quoted cell. Empty lines keep the line numbers unchanged."""
    unbalanced = [index for index, line in enumerate(lines) if line.count('"') % 2]
    while len(unbalanced) > 1:
        first = unbalanced.pop(0)
        if _OPEN_QUOTE.search(lines[first]) and unbalanced[0] - first < _MAX_CELL_LINES:
            end = unbalanced.pop(0) + 1
            lines[first:end] = [" ".join(lines[first:end]), *[""] * (end - first - 1)]
    return lines


def has_enough_lines(lines: Sequence[str]) -> bool:
    """Whether `lines` include data rows, so that layout detection need not wait for more input."""
    last = [line for line in lines if not is_blank_or_comment(line)][-3:]
    rows = [split_cells(line, _detect_separator(last)) for line in last]
    counts = [0 if _is_index_header(row) else len(_find_numeric(row)) for row in rows]
    is_regular = len(counts) == 3 and 0 < min(counts) == max(counts)
    return is_regular or (bool(counts) and counts[-1] >= _MIN_WIDE_ROW_CELLS)


def find_layout(lines: Sequence[str], name: str, expected_columns: int | None = None) -> Layout | None:
    """Return the layout of `lines`, or None if they hold no numbers."""
    nonblank = {index: line for index, line in enumerate(lines) if is_data_candidate(line)}
    body = list(nonblank.values())[-_BODY_LINES:]
    separator = ";" if _is_decimal_comma_column([*nonblank.values()]) else _detect_separator(body)
    rows = {index: split_cells(line, separator) for index, line in nonblank.items()}
    sample_count = max(_BODY_LINES, _BODY_CELLS // max(map(len, rows.values()), default=1))
    last_rows = [row for row in list(rows.values())[-sample_count:] if not _is_index_header(row)]
    votes = Counter(map(_find_numeric, last_rows))
    columns = max(votes, key=lambda c: (len(c) == expected_columns, votes[c] * len(c), len(c)), default=())
    if not columns:
        return None
    first_row = _find_first_row(_drop_settings_rows(rows, columns), columns)
    data = [row for index, row in rows.items() if index >= first_row]
    header = [row for index, row in rows.items() if index < first_row][-1:]
    width = max(len(row) for row in [*header, *(row for row in last_rows if _find_numeric(row) == columns)])
    numbers = [row[index] for row in data for index in columns if index < len(row)]
    return Layout(separator, _has_decimal_comma(numbers, separator, name), columns, width, first_row)


def _find_numeric(row: Sequence[str]) -> tuple[int, ...]:
    def is_numeric(cell: str) -> bool:
        return parse_number(cell) is not None or parse_time_of_day(cell) is not None

    if _PLAIN_NUMBERS.fullmatch("\n".join(row) + "\n"):  # Fast path.
        return tuple(range(len(row)))
    return tuple(index for index, cell in enumerate(row) if is_numeric(cell))


def _detect_separator(body: Sequence[str]) -> str:
    def score(separator: str) -> int:
        if separator != ";" and not any(separator in line for line in body):
            return -1
        rows = [split_cells(line, separator) for line in body]
        counts = [(len(_find_numeric(row)), sum(map(bool, row))) for row in rows]
        return sum(round(100 * numeric * numeric / nonblank) for numeric, nonblank in counts if nonblank)

    return max(SEPARATORS, key=score)


def _is_decimal_comma_column(lines: Sequence[str]) -> bool:
    """Tell 230,05 from two columns of integers, where no integer has a leading zero."""
    body = lines[len(lines) // 4 :]
    return all(map(_ONE_DECIMAL.fullmatch, body)) and any(re.search(r",0\d|-0,", line) for line in body)


def _is_index_header(row: Sequence[str]) -> bool:
    """A header of 0, 1, 2... or 1, 2, 3..., as data frames write."""
    cells = row[1:] if row and parse_number(row[0]) is None else row
    return len(cells) > 2 and any(all(cell == str(n) for n, cell in enumerate(cells, i)) for i in (0, 1))


def _drop_settings_rows(rows: dict[int, list[str]], columns: tuple[int, ...]) -> dict[int, list[str]]:
    """Return `rows` without an instrument's leading rows of per-channel settings, which may be numeric."""
    labelled = list(takewhile(lambda i: rows[i][:1] != [""] and 0 not in _find_numeric(rows[i][:1]), rows))
    wide = [index for index in labelled if len(rows[index]) > columns[-1] > 0]
    is_text = [not _find_numeric(rows[index]) for index in wide]
    remaining = {index: row for index, row in rows.items() if index > labelled[-1]} if labelled else rows
    is_settings = (False, True) in pairwise(is_text) and columns in map(_find_numeric, remaining.values())
    return remaining if is_settings else rows


def _find_first_row(rows: dict[int, list[str]], columns: tuple[int, ...]) -> int:
    """Return the index of the first data row. A corrupt row counts, so that it is reported, not skipped."""
    first = None
    for index, row in rows.items():
        numeric = () if _is_index_header(row) else set(_find_numeric(row)).intersection(columns)
        if len(numeric) >= 0.9 * len(columns):
            return index if first is None else first
        is_first_corrupt = len(numeric) == len(columns) - 1 > 1 and _CORRUPT_NUMBER.search(row[columns[0]])
        if columns[0] in numeric or len(numeric) >= _MIN_WIDE_ROW_CELLS or is_first_corrupt:
            first = index if first is None else first
        elif first is not None and len(rows[first]) == 1:
            first = None  # A year or a date, above the header.
    raise AssertionError("the columns were taken from one of these rows")


def _has_decimal_comma(numbers: Sequence[str], separator: str, name: str) -> bool:
    if mark := detect_decimal_mark(numbers):
        return mark == ","
    ambiguous = next((cell for cell in numbers if "," in cell and parse_number(cell) is not None), None)
    if ambiguous and separator != ";":
        raise InputError(
            f"{name}: the comma in {ambiguous} could mark decimals or thousands. "
            "Save the file with decimal points and no thousands separator."
        )
    return separator == ";" and not any("." in cell for cell in numbers)
