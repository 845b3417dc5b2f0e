"""NumPy .npy files, read in batches of rows. Nothing is ever unpickled."""

import io
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedIOBase
from tokenize import TokenError
from typing import Any, Self

import numpy as np
from numpy.lib import format as npy

from pqd_shared.arrays import Floats
from pqd_shared.errors import InputError

MAGIC = b"\x93NUMPY"
_BATCH_VALUES = 1 << 18  # 2 MB as float64.


@dataclass(frozen=True)
class NpyFile:
    stream: BufferedIOBase
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_column_major: bool

    @classmethod
    def open(cls, stream: BufferedIOBase, name: str) -> Self:
        try:
            is_version_1 = npy.read_magic(stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
            with warnings.catch_warnings(action="ignore"):  # NumPy warns of headers from Python 2.
                shape, is_column_major, dtype = read_header(stream)
        except ValueError, SyntaxError, TokenError:
            raise InputError(f"{name} has a damaged .npy header. Save it again with numpy.save.") from None
        if dtype.kind not in "fiu" or min(shape, default=0) < 0:
            raise InputError(f"{name} holds {dtype}, not real numbers. Save it as an array of floats.")
        file = cls(stream, name, shape, dtype, is_column_major)
        if stream.seekable():
            start = stream.tell()
            if stream.seek(0, io.SEEK_END) - start < math.prod(shape) * dtype.itemsize:
                raise file._make_truncation_error()
            stream.seek(start)
        return file

    def iter_rows(self, row_count: int, column_count: int, is_column_major: bool) -> Iterator[Floats]:
        """Yield the array as `row_count` rows of `column_count` values, in batches."""
        batch_rows = max(1, _BATCH_VALUES // column_count)
        if is_column_major and not self.stream.seekable():
            raise InputError(f"{self.name} is column-major, which a pipe cannot deliver. Give its path.")
        start = self.stream.tell() if is_column_major else 0
        for start_row in range(0, row_count, batch_rows):
            batch_length = min(batch_rows, row_count - start_row)
            if not is_column_major:
                yield self._read_values(batch_length * column_count).reshape(batch_length, column_count)
                continue
            rows = np.empty((batch_length, column_count))
            for column in range(column_count):
                self.stream.seek(start + (column * row_count + start_row) * self.dtype.itemsize)
                rows[:, column] = self._read_values(batch_length)
            yield rows

    def _read_values(self, value_count: int) -> Floats:
        content = self.stream.read(value_count * self.dtype.itemsize)
        if len(content) < value_count * self.dtype.itemsize:
            raise self._make_truncation_error()
        with np.errstate(invalid="ignore", over="ignore"):
            return np.frombuffer(content, self.dtype).astype(np.float64)

    def _make_truncation_error(self) -> InputError:
        size = " x ".join(f"{length:,}" for length in self.shape)
        return InputError(
            f"{self.name} ends before the {size} values that its header declares. Copy it again."
        )
