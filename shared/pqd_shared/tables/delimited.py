"""A streaming reader of numeric tables in delimited text."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import BufferedIOBase
from itertools import chain

import numpy as np

from pqd_shared.arrays import Floats
from pqd_shared.errors import InputError
from pqd_shared.limits import MAX_TITLE_LINES
from pqd_shared.tables import layout as detection
from pqd_shared.tables.cells import parse_cell, parse_time_of_day
from pqd_shared.tables.layout import Layout, is_blank_or_comment, is_data_candidate, split_cells
from pqd_shared.tables.text import iter_line_chunks, split_lines


@dataclass(frozen=True)
class Rows:
    values: Floats  # [rows, the layout's columns]; NaN where a cell is empty, seconds for a time of day
    line_numbers: Sequence[int]  # Of each row in the file, from 1.


class Table:
    """Detects the layout of `stream`, and holds its title rows in `header_rows`. It can be iterated once."""

    def __init__(self, stream: BufferedIOBase, name: str, expected_columns: int | None = None) -> None:
        self.name = name
        self._chunks = iter_line_chunks(stream, name)
        self._initial_lines: list[str] = []
        for chunk in self._chunks:
            self._initial_lines += _split_rows(chunk)
            if len(self._initial_lines) > MAX_TITLE_LINES or detection.has_enough_lines(self._initial_lines):
                break
        self.head_lines = self._initial_lines[: MAX_TITLE_LINES + 8]
        layout = detection.find_layout(self.head_lines, name, expected_columns)
        if layout is None or layout.first_row > MAX_TITLE_LINES:
            is_long = len(self._initial_lines) > MAX_TITLE_LINES
            extent = f" after at most {MAX_TITLE_LINES} lines of titles" if is_long else ""
            raise InputError(f"{name} holds no rows of numbers{extent}. Check the file, and save it as CSV.")
        self.layout: Layout = layout
        titles = (line.lstrip("#%/ ") for line in self._initial_lines[: layout.first_row])
        separator = layout.separator
        self.header_rows = [split_cells(line, separator) for line in titles if not is_blank_or_comment(line)]
        self.first_cells = cells = split_cells(self._initial_lines[layout.first_row], separator)
        self.clock_columns = [i for i, cell in enumerate(cells) if parse_time_of_day(cell) is not None]
        self._rows_read = 0

    def __iter__(self) -> Iterator[Rows]:
        """Yield batches of rows. An invalid row raises InputError after the rows before it are yielded."""
        line_number = self.layout.first_row + 1
        for chunk in chain(["\n".join(self._initial_lines[self.layout.first_row :])], self._chunks):
            lines = _split_rows(chunk)
            rows, error = self._parse_lines(lines, line_number)
            if rows.line_numbers:
                yield rows
            if error:
                raise error
            line_number += len(lines)
            self._rows_read += len(rows.line_numbers)

    def _parse_lines(self, lines: list[str], first_line: int) -> tuple[Rows, InputError | None]:
        """Parse `lines` with NumPy, falling back to the slow parser, which names an invalid cell."""
        if len(self.layout.columns) == self.layout.width:
            with suppress(ValueError):  # With no text column, a comment or a total cannot pass for a row.
                return Rows(self._parse_with_numpy(lines), range(first_line, first_line + len(lines))), None
        row_numbers = [number for number, line in enumerate(lines, first_line) if is_data_candidate(line)]
        lines = [lines[number - first_line] for number in row_numbers]
        try:
            return Rows(self._parse_with_numpy(lines), row_numbers), None
        except ValueError:
            return self._parse_by_cell(lines, row_numbers)

    def _parse_with_numpy(self, lines: list[str]) -> Floats:
        """The fast path. Raise ValueError unless every line is a regular row of numbers."""
        layout, separator = self.layout, self.layout.separator
        if not lines:
            return np.empty((0, len(layout.columns)))
        if layout.decimal_comma:
            if separator == "," or any("." in line for line in lines):
                raise ValueError("the decimal marks are mixed")
            lines = [line.replace(",", ".") for line in lines]
        if lines[0].endswith((separator, " ")) or len(layout.columns) < layout.width:
            lines = [line.rstrip(separator + " ") for line in lines]
        if not all(lines):
            raise ValueError("a row is empty")
        text_columns = set(range(layout.width)).difference(layout.columns)
        converters: dict[int | str, Callable[[str], float]] = dict.fromkeys(text_columns, len)
        converters.update(dict.fromkeys(self.clock_columns, _require_time_of_day))
        delimiter = None if separator == " " else separator
        values = np.loadtxt(
            lines, delimiter=delimiter, comments=None, quotechar='"', ndmin=2, converters=converters or None
        )
        if values.shape != (len(lines), layout.width):
            raise ValueError("the row length differs from the layout's")
        return values[:, layout.columns] if text_columns else values

    def _parse_by_cell(self, lines: list[str], numbers: list[int]) -> tuple[Rows, InputError | None]:
        rows: list[list[float]] = []
        row_numbers, error = [], None
        for line, line_number in zip(lines, numbers, strict=True):
            cells = split_cells(line, self.layout.separator)
            if cells in self.header_rows:  # Concatenated files repeat their header.
                continue
            try:
                rows.append(self._parse_cells(cells, line))
            except ValueError as cause:
                location = format_location(self.name, self._rows_read + len(rows), line_number)
                error = InputError(f"{location} {cause}. Correct or remove the row.")
                break
            row_numbers.append(line_number)
        return Rows(np.array(rows).reshape(-1, len(self.layout.columns)), row_numbers), error

    def _parse_cells(self, cells: list[str], line: str) -> list[float]:
        layout = self.layout
        padded = cells + [""] * (layout.width - len(cells))
        values = []
        for index in layout.columns:
            if (value := parse_cell(padded[index], layout.decimal_comma)) is None:
                raise ValueError(f"has {padded[index][:40]!r} in column {index + 1}, not a number")
            values.append(value)
        last_index = max(len(cells) - 1, line.count(layout.separator))
        if len(cells) > layout.width or last_index < layout.columns[-1]:
            raise ValueError(f"has {len(cells)} values, not {layout.width}")
        return values


def format_location(name: str, row: int, line: int | None = None) -> str:
    """Rows count from 0, as in the results; lines from 1, as in an editor."""
    return f"{name}: row {row}" + (f" (line {line})" if line else "")


def _split_rows(chunk: str) -> list[str]:
    return detection.join_quoted_lines(split_lines(chunk)) if '"' in chunk else split_lines(chunk)


def _require_time_of_day(cell: str) -> float:
    if (seconds := parse_time_of_day(cell)) is None:
        raise ValueError(cell)
    return seconds
