"""Type aliases for NumPy arrays, and a labelled data set."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pqd_shared.limits import WINDOW_SAMPLES

Floats = NDArray[np.floating[Any]]
Windows = Floats  # [window_count, 100], where 1.0 is the nominal peak
Vector = Floats  # flattened network weights, or a delta of them
Updates = Floats  # [site_count, weight_count]: each site's delta from the base model
Labels = NDArray[np.integer[Any]]  # indices into CLASSES
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Dataset:
    """Windows and their class indices."""

    windows: Windows
    labels: Labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | Labels | Mask) -> Self:
        return type(self)(self.windows[rows], self.labels[rows])

    @classmethod
    def join(cls, parts: Iterable[Dataset]) -> Self:
        """Concatenate `parts`, which may be empty."""
        parts = list(parts)
        return cls(
            np.concatenate([np.empty((0, WINDOW_SAMPLES), np.float32), *(part.windows for part in parts)]),
            np.concatenate([np.empty(0, np.int64), *(part.labels for part in parts)]),
        )
