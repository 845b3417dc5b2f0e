"""A site's training data. No label comes from the model's own predictions."""

import hashlib
import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from pqd_agent.learning.labels import list_newest_labels
from pqd_agent.storage.monitor_database import MonitorDatabase
from pqd_agent.storage.site_store import SiteStore
from pqd_shared.arrays import Dataset, Windows
from pqd_shared.errors import PqdError
from pqd_shared.model.classes import CLASSES, DISTURBED_LABELS, HEALTHY
from pqd_shared.synthesis.windows import add_disturbances, generate_windows
from pqd_shared.tables.window_files import read_data_directory

log = logging.getLogger(__name__)

_EMPTY = Dataset.join([])
_HELD_OUT_STRIDE = 10
_TARGET_HELD_OUT_COUNT = 500
_MIN_SPLIT_COUNT = 100  # A smaller dataset is used whole for training.
_MIN_BASELINE_COUNT = 30
_MIXED_WINDOWS = 1200  # About twice the windows that one round uses.
_BASELINE_HEALTHY_FRACTION = 0.4  # The other baseline windows get a generated disturbance.


@dataclass(frozen=True)
class SiteData:
    labelled: Dataset = _EMPTY  # From --data.
    corrections: Dataset = _EMPTY  # From the operator's labels.
    baseline_windows: Windows = field(default_factory=lambda: _EMPTY.windows)  # Measured as healthy.

    def __len__(self) -> int:
        return len(self.labelled) + len(self.corrections) + len(self._baseline)

    @cached_property
    def revision(self) -> str:
        """A hash of the labelled data, or empty without data. Resampling the baseline does not change it."""
        digest = hashlib.sha256(b"normal" if len(self._baseline) else b"")
        for part in self.labelled, self.corrections:
            digest.update(part.windows.tobytes() + part.labels.tobytes())
        return digest.hexdigest()[:12] if len(self) else ""

    @cached_property
    def held_out(self) -> Dataset:
        """The validation set for each new global model. It is never trained on."""
        return Dataset.join(_split_dataset(part)[1] for part in (self.labelled, self._baseline))

    def sample_training_set(self, seed: int) -> Dataset:
        """Return the windows for one round, resampled so that each source has a fixed fraction of them."""
        rng = np.random.default_rng(seed)
        labelled, baseline = _split_dataset(self.labelled)[0], _split_dataset(self._baseline)[0]
        if not len(self.corrections) and not len(baseline):
            return labelled
        if len(baseline):
            disturbed = rng.random(_MIXED_WINDOWS) > _BASELINE_HEALTHY_FRACTION
            labels = np.where(disturbed, rng.choice(DISTURBED_LABELS, _MIXED_WINDOWS), HEALTHY)
            baseline = add_disturbances(baseline.windows, labels, rng)
        weighted = [(labelled, 2), (self.corrections, 1), (baseline, 1)]
        weighted = [(part, weight) for part, weight in weighted if len(part)]
        if len(weighted) == 1 and len(self.corrections):
            # A few cycles of one class would cause forgetting, and the defense would exclude the update.
            weighted.append((generate_windows(rng.integers(len(CLASSES), size=_MIXED_WINDOWS), rng), 3))
        unit = _MIXED_WINDOWS // sum(weight for _, weight in weighted)
        return Dataset.join(part[np.resize(rng.permutation(len(part)), n * unit)] for part, n in weighted)

    @cached_property
    def _baseline(self) -> Dataset:
        if len(self.baseline_windows) < _MIN_BASELINE_COUNT:
            return _EMPTY
        return Dataset(self.baseline_windows, np.full(len(self.baseline_windows), HEALTHY))


def _split_dataset(data: Dataset) -> tuple[Dataset, Dataset]:
    is_held_out = np.zeros(len(data), bool)
    if len(data) >= _MIN_SPLIT_COUNT:
        is_held_out[:: max(_HELD_OUT_STRIDE, len(data) // _TARGET_HELD_OUT_COUNT)] = True
    return data[~is_held_out], data[is_held_out]


def load_corrections(store: SiteStore) -> Dataset:
    parts = []
    for label in reversed(list_newest_labels(store)):
        windows = label.training_windows
        parts.append(Dataset(windows, np.full(len(windows), CLASSES.index(label.label))))
    return Dataset.join(parts)


class DataSources:
    """Reloads `current` from the data directory, the operator's labels and the baseline windows."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._signature, self._labels_revision = self._get_stat_signature(), ""
        self.current = SiteData(read_data_directory(directory)) if directory else SiteData()

    def reload_labels(self, store: SiteStore) -> None:
        if (revision := store.get_labels_revision()) != self._labels_revision:
            self.current = replace(self.current, corrections=load_corrections(store))
            self._labels_revision = revision

    def reload_windows(self, database: MonitorDatabase) -> None:
        baseline = database.baseline.get_baseline_windows()
        if not np.array_equal(baseline, self.current.baseline_windows):
            self.current = replace(self.current, baseline_windows=baseline)
        if self._directory and (signature := self._get_stat_signature()) != self._signature:
            self._signature = signature
            try:
                self.current = replace(self.current, labelled=read_data_directory(self._directory))
            except (PqdError, OSError) as error:
                log.warning("%s Training goes on with the windows that were read before.", error)

    def _get_stat_signature(self) -> list[tuple[str, int, int]]:
        try:
            paths = self._directory.iterdir() if self._directory else ()
            stats = [(path.name, path.stat()) for path in paths]
        except OSError:  # `read_data_directory` reports the cause.
            return []
        return sorted((name, stat.st_size, stat.st_mtime_ns) for name, stat in stats)
