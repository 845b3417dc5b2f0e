"""The samples of a COMTRADE record, as rows of sample number, timestamp and analog values."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pqd_agent.formats.comtrade.config import SAMPLE_TYPES, Config
from pqd_agent.formats.comtrade.markers import MINIMUM, mask_1991_marker, mask_minimum
from pqd_agent.formats.raw import BATCH_VALUES
from pqd_agent.formats.truncation import TAIL_ROWS, is_last_number_truncated
from pqd_agent.samples import mask_out_of_range
from pqd_shared.arrays import Floats
from pqd_shared.errors import InputError
from pqd_shared.tables.text import iter_line_chunks, split_lines

_BLANK = re.compile(r"(?<=,)\s*(?=,|$)")
_PADDING = " \t\x1a"
_STATUS_VALUES = {"0", "1"}
_MAX_COUNTER = 1e19  # For sample numbers and timestamps, which the standard limits to 10 and 13 digits.


@dataclass(frozen=True)
class DataFile:
    path: Path
    config: Config
    offset_bytes: int = 0  # Of the DAT section, in a .cff.

    def count_samples(self) -> int:
        """Count the complete samples. All-zero records are excluded: a copy may preallocate the file."""
        return self._count_lines() if self.config.encoding == "ASCII" else self._count_records()

    def iter_rows(self) -> Iterator[Floats]:
        """Yield the declared samples, and any further ones with consecutive sample numbers."""
        row_count, last_number = 0, math.nan
        for rows in self._iter_text_rows() if self.config.encoding == "ASCII" else self._iter_binary_rows():
            is_consecutive = np.diff(rows[:, 0], prepend=last_number) == 1
            is_consecutive[: max((self.config.sample_count or 1) - row_count, 0)] = True
            if not is_consecutive.all():
                yield from [rows[: is_consecutive.argmin()]] if is_consecutive[0] else []
                return
            yield rows
            row_count, last_number = row_count + len(rows), rows[-1, 0]

    @property
    def _record_dtype(self) -> np.dtype[Any]:
        analog = (SAMPLE_TYPES[self.config.encoding], (len(self.config.channels),))
        status = ("<u2", (math.ceil(self.config.status_channel_count / 16),))
        return np.dtype([("number", "<u4"), ("timestamp", "<u4"), ("analog", *analog), ("status", *status)])

    def _iter_records(self) -> Iterator[np.ndarray[Any, Any]]:
        size = self._record_dtype.itemsize
        with self.path.open("rb") as stream:
            stream.seek(self.offset_bytes)
            while len(content := stream.read(max(1, 2 * BATCH_VALUES // size) * size)) >= size:
                yield np.frombuffer(content, self._record_dtype, len(content) // size)

    def _count_records(self) -> int:
        count = step_count = consecutive_count = 0
        is_first_zero: bool | None = None  # Sample 0, at time 0, may be all zeros.
        for records in self._iter_records():
            is_nonzero = records.view(np.uint8).reshape(len(records), -1).any(axis=1)
            is_first_zero = not is_nonzero[0] if is_first_zero is None else is_first_zero
            count += int(np.count_nonzero(is_nonzero))
            numbers = records["number"][: max(self.config.sample_count - step_count, 0)]
            steps = np.diff(numbers.astype(np.int64))
            step_count += len(steps)
            consecutive_count += int(np.count_nonzero(np.isin(steps, (0, 1))))
        if consecutive_count < 0.9 * step_count:
            raise self._make_mismatch_error()
        return count + bool(count and is_first_zero)

    def _make_mismatch_error(self) -> InputError:
        return InputError(
            f"{self.path} does not have the channels or the encoding that its configuration declares. "
            "Check that the two belong together."
        )

    def _iter_binary_rows(self) -> Iterator[Floats]:
        for records in self._iter_records():
            analog = records["analog"]
            rows = np.empty((len(records), 2 + analog.shape[1]))
            with np.errstate(invalid="ignore"):
                rows[:, 0], rows[:, 1], rows[:, 2:] = records["number"], records["timestamp"], analog
            rows[records["timestamp"] == 0xFFFFFFFF, 1] = np.nan
            if self.config.encoding == "BINARY":
                self._mask_markers(analog, rows[:, 2:])
            elif analog.dtype.kind == "i":
                rows[:, 2:][analog == np.iinfo(analog.dtype).min] = np.nan
            yield rows

    def _mask_markers(self, analog: np.ndarray[Any, Any], counts: Floats) -> None:
        for column in np.flatnonzero((analog == MINIMUM).any(axis=0)).tolist():
            if self.config.minimums[column] <= MINIMUM:
                mask_minimum(counts[:, column])
            else:
                counts[analog[:, column] == MINIMUM, column] = np.nan
        if self.config.is_1991:
            for column_counts in counts.T:
                mask_1991_marker(column_counts)

    def _iter_lines(self) -> Iterator[list[str]]:
        with self.path.open("rb") as stream:
            stream.seek(self.offset_bytes)
            for chunk in iter_line_chunks(stream, str(self.path)):
                if lines := [stripped for line in split_lines(chunk) if (stripped := line.strip(_PADDING))]:
                    yield lines

    def _count_lines(self) -> int:
        count, first, tail = 0, "", [""]
        for lines in self._iter_lines():
            count, first, tail = count + len(lines), first or lines[0], (tail + lines)[-TAIL_ROWS:]
        after_analog = first.split(",")[2 + len(self.config.channels) :]
        if self._has_other_channels(first, tail):
            raise self._make_mismatch_error()
        last = tail[-1]
        is_truncated = last.count(",") < first.count(",")
        is_truncated |= last.endswith((",", "-")) and first[-1] != last[-1]
        if count > 1 and not (is_truncated or after_analog):
            with suppress(ValueError):  # `iter_rows` reports the bad row.
                is_truncated = is_last_number_truncated(self.path, self._parse_rows(tail[1:])[:, -1])
        return count - (is_truncated and count <= self.config.sample_count)

    def _has_other_channels(self, first: str, tail: list[str]) -> bool:
        """Whether the rows have other analog channels than declared. The status cell count may differ."""
        end = 2 + len(self.config.channels)
        declared_count = self.config.status_channel_count
        statuses = [cell.strip() for cell in first.split(",")[end:] if cell.strip()]
        if len(statuses) >= declared_count:
            return len(statuses) > declared_count and not set(statuses) <= _STATUS_VALUES
        last_analog = {cell.strip() for line in (first, *tail) for cell in line.split(",")[end - 1 : end]}
        return bool(last_analog) and last_analog <= _STATUS_VALUES

    def _iter_text_rows(self) -> Iterator[Floats]:
        row_count = 0
        for lines in self._iter_lines():
            try:
                rows = self._parse_rows(lines)
            except ValueError:
                index = next(index for index, line in enumerate(lines) if not self._is_valid_row(line))
                if row_count + index < self.config.sample_count:
                    raise InputError(
                        f"{self.path}: sample {row_count + index + 1:,} is not a row of "
                        f"{len(self.config.channels)} analog values. Copy the record from the device again."
                    ) from None
                yield from [self._parse_rows(lines[:index])] if index else []
                return
            yield rows
            row_count += len(rows)

    def _parse_rows(self, lines: list[str]) -> Floats:
        columns = range(2 + len(self.config.channels))
        try:
            rows = np.loadtxt(lines, delimiter=",", comments=None, usecols=columns, ndmin=2)
        except ValueError:
            filled_lines = [_BLANK.sub("nan", line) for line in lines]
            rows = np.loadtxt(filled_lines, delimiter=",", comments=None, usecols=columns, ndmin=2)
        rows[:, :2] = mask_out_of_range(_MAX_COUNTER, rows[:, :2])
        rows[:, 2:][rows[:, 2:] == self.config.missing_markers] = np.nan
        return rows

    def _is_valid_row(self, line: str) -> bool:
        try:
            self._parse_rows([line])
        except ValueError:
            return False
        return True
