"""Detection of a text file that is truncated inside its last number, and so has no final line ending."""

import io
from pathlib import Path

import numpy as np

from pqd_shared.arrays import Floats

TAIL_ROWS = 200  # Enough rows that noise rarely exceeds their largest second difference.
_MIN_ROWS = 8


def is_last_number_truncated(path: Path, tail: Floats) -> bool:
    """Whether the last value of `tail`, the last column's final rows, has lost an integer digit."""
    with path.open("rb") as stream:
        stream.seek(max(stream.seek(0, io.SEEK_END) - 2, 0))
        if stream.read().strip(b"\0")[-1:] in b"\r\n\x1a" or len(tail) < _MIN_ROWS:
            return False
    with np.errstate(invalid="ignore", over="ignore"):
        curvatures = np.abs(np.diff(tail[-TAIL_ROWS:], 2))
        is_kink = curvatures[-1] > 1.5 * curvatures[:-1].max()
        return bool(is_kink and abs(tail[-1]) < abs(2 * tail[-2] - tail[-3]) / 3)
