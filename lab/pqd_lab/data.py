"""The lab's training and test data."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from pqd_shared.arrays import Dataset
from pqd_shared.errors import InputError
from pqd_shared.tables.window_files import read_data_directory

TEST_FRACTION = 0.2


@dataclass(frozen=True)
class Split:
    train: Dataset
    test: Dataset

    @cached_property
    def digest(self) -> str:
        """A hash of both parts, which identifies the rows that a result came from."""
        digest = hashlib.sha256()
        for part in self.train, self.test:
            digest.update(part.windows.astype("<f4").tobytes() + part.labels.astype("<i8").tobytes())
        return digest.hexdigest()[:16]


def split_dataset(data: Dataset, seed: int) -> Split:
    """Shuffle `data`, and hold out `TEST_FRACTION` of each class as the test set."""
    shuffled = data[np.random.default_rng(seed).permutation(len(data))]
    is_test = np.zeros(len(data), bool)
    for label in np.unique(data.labels):
        rows = np.flatnonzero(shuffled.labels == label)
        is_test[rows[: round(TEST_FRACTION * len(rows))]] = True
    return Split(shuffled[~is_test], shuffled[is_test])


def load_split(data: Path, test_data: Path | None, seed: int) -> Split:
    """Read the directory `data`. Without `test_data`, hold out `TEST_FRACTION` of it."""
    if test_data:
        return Split(read_data_directory(data), read_data_directory(test_data))
    split = split_dataset(read_data_directory(data), seed)
    if not len(split.test):
        raise InputError(f"{data} has too few windows for an 80/20 split. Add some, or give --test-data.")
    return split
