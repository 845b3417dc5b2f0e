"""The training and output that Flower's two runtimes share."""

import gc
import os
import zlib
from functools import cache
from pathlib import Path

from pqd_shared.arrays import Vector
from pqd_shared.files import write_atomically
from pqd_shared.learning.backends import Backend, load_backend
from pqd_shared.learning.local import run_local_training
from pqd_shared.learning.task import Task
from pqd_shared.model.registry import DEFAULT_NETWORK, WEIGHT_TYPE
from pqd_shared.tables.window_files import read_data_directory

_read_cached = cache(read_data_directory)


def train_site(directory: Path, base: Vector, round_number: int, rounds: int) -> tuple[Vector, int]:
    """Return the site's weights after round `round_number`, and its window count."""
    data, seed = _read_cached(directory), zlib.crc32(f"{directory.name} {round_number}".encode())
    progress = (round_number - 1) / max(rounds - 1, 1)
    task = Task(DEFAULT_NETWORK, base, "field", False, round_number, progress, seed)
    weights = base + run_local_training(task, data, _load_backend())
    with (directory.parent / "trained").open("a") as counter_file:  # Flower ignores a client that fails.
        counter_file.write(".")
    return weights, len(data)


def _load_backend() -> Backend:
    if os.environ.get("PQD_PEER_BACKEND") == "onnxruntime":
        return load_backend(DEFAULT_NETWORK)
    gc.set_threshold(100_000)  # At the default, garbage collection is a fifth of torch's import time.
    from pqd_shared.learning.model import TorchBackend

    return TorchBackend(DEFAULT_NETWORK)


def save_weights(path: Path, weights: Vector) -> None:
    write_atomically(path, weights.astype(WEIGHT_TYPE).tobytes())
