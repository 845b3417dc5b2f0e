"""The `healthy` table: a bounded random sample of the windows that measurement found undisturbed."""

import random
from collections.abc import Iterable

import numpy as np

from pqd_shared.arrays import Floats, Windows
from pqd_shared.limits import MAX_HEALTHY_WINDOWS
from pqd_shared.model.classes import WINDOW_SAMPLES
from pqd_shared.storage.database import Store

_REPLACEMENT_PROBABILITY = 0.1  # A full table accepts one window in ten, so that it spans about a day.


class BaselineWindowRepository:
    def __init__(self, store: Store) -> None:
        self._store = store

    def get_baseline_windows(self) -> Windows:
        content = b"".join(samples for (samples,) in self._store.db.execute("SELECT samples FROM healthy"))
        return np.frombuffer(content, "<f4").reshape(-1, WINDOW_SAMPLES).copy()

    def add_windows(self, windows: Iterable[Floats]) -> None:
        for window in windows:
            slot = self._store.query_value("SELECT coalesce(max(slot) + 1, 0) FROM healthy")
            if slot >= MAX_HEALTHY_WINDOWS:
                slot = random.randrange(round(MAX_HEALTHY_WINDOWS / _REPLACEMENT_PROBABILITY))
            if slot < MAX_HEALTHY_WINDOWS:
                samples = window.astype("<f4").tobytes()
                self._store.db.execute("REPLACE INTO healthy (slot, samples) VALUES (?, ?)", [slot, samples])
