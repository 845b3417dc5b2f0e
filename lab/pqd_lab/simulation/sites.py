"""Assigns training windows to simulated sites."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from pqd_lab.data import Split, split_dataset
from pqd_shared.arrays import Dataset
from pqd_shared.errors import InputError
from pqd_shared.model.classes import CLASSES
from pqd_shared.storage.paths import COORDINATOR, SITE_NAME
from pqd_shared.synthesis.windows import add_noise
from pqd_shared.synthesis.windows.base_waveform import draw_supply_spectrum
from pqd_shared.synthesis.windows.sampler import ParameterSampler
from pqd_shared.tables.window_files import read_data_directory

_SNR_RANGE_DB = (30, 60)
_MAX_THD = 0.04  # Of a healthy supply. The Harmonics class starts at twice this.


def partition_dataset(
    data: Dataset, site_count: int, skew: float | None, rng: np.random.Generator
) -> dict[str, Dataset]:
    """Assign each row to one site, and at least one row to each site. `skew` is the Dirichlet alpha."""
    if len(data) < site_count:
        raise InputError(f"{len(data):,} training rows are too few for {site_count:,} sites. Lower --sites.")
    shuffled = data[rng.permutation(len(data))]
    owners = np.arange(len(data)) % site_count
    if skew is not None:
        for label in np.unique(data.labels):
            rows = site_count + np.flatnonzero(shuffled.labels[site_count:] == label)
            owners[rows] = rng.choice(site_count, len(rows), p=rng.dirichlet(np.full(site_count, skew)))
    return {name: shuffled[owners == index] for index, name in enumerate(_generate_site_names(site_count))}


def add_site_noise(sites: Mapping[str, Dataset], rng: np.random.Generator) -> dict[str, Dataset]:
    """Give each site a noise level and a background distortion of its own."""
    spectra = draw_supply_spectrum(ParameterSampler(np.ones(len(sites), bool), rng))
    return {
        name: Dataset(
            add_noise(data.windows + rng.uniform(0, _MAX_THD) * spectrum, rng.uniform(*_SNR_RANGE_DB), rng),
            data.labels,
        )
        for (name, data), spectrum in zip(sites.items(), spectra, strict=True)
    }


def make_outlier_sites(sites: Mapping[str, Dataset], rng: np.random.Generator) -> dict[str, Dataset]:
    """Give the first four `sites`, in order: 30 dB noise, 5 % THD, only 20 rows, and only two classes."""
    noisy, distorted, small, narrow, *others = sites.values()
    noisy = Dataset(add_noise(noisy.windows, 30, rng), noisy.labels)
    spectrum = draw_supply_spectrum(ParameterSampler(np.ones(1, bool), rng))
    distorted = Dataset(distorted.windows + 0.05 * spectrum, distorted.labels)
    narrow = narrow[np.isin(narrow.labels, rng.choice(len(CLASSES), 2, replace=False))]
    return dict(zip(sites, [noisy, distorted, small[:20], narrow, *others], strict=True))


def load_sites(
    directories: Sequence[Path], test_data: Path | None, seed: int
) -> tuple[Split, dict[str, Dataset]]:
    """Read one site from each of `directories`. Without `test_data`, pool 20 % of each as the test set."""
    datasets = [read_data_directory(directory) for directory in directories]
    if test_data:
        test = read_data_directory(test_data)
    else:
        splits = [split_dataset(data, seed) for data in datasets]
        datasets, test = [split.train for split in splits], Dataset.join(split.test for split in splits)
    if not len(test):
        raise InputError("--data has too few windows for an 80/20 split. Add some, or give --test-data.")
    names = [directory.resolve().name.lower() for directory in directories]
    if len({name for name in names if SITE_NAME.fullmatch(name)} - {COORDINATOR}) < len(names):
        names = _generate_site_names(len(names))
    return Split(Dataset.join(datasets), test), dict(zip(names, datasets, strict=True))


def _generate_site_names(count: int) -> list[str]:
    return [f"site-{number:0{len(str(count))}}" for number in range(1, count + 1)]
