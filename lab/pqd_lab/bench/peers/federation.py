"""Real site processes on loopback, against Flower's with the same network, data and recipe."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from pqd_coordinator.defenses import DEFAULT_DEFENSE
from pqd_coordinator.storage.store import CoordinatorStore
from pqd_lab.bench.peers import flower
from pqd_lab.bench.peers.comparison import Comparison, format_accuracy_note
from pqd_lab.bench.timing import Series, time_interleaved
from pqd_lab.data import Split
from pqd_lab.results import evaluate
from pqd_lab.simulation.sites import partition_dataset
from pqd_lab.testing.process_group import ProcessGroup
from pqd_lab.testing.service_processes import count_updates
from pqd_shared.arrays import Dataset, Vector
from pqd_shared.errors import PqdError
from pqd_shared.learning.local import run_local_training
from pqd_shared.learning.task import Task
from pqd_shared.model.registry import DEFAULT_NETWORK, load_network
from pqd_shared.storage.paths import COORDINATOR
from pqd_shared.tables.window_files import write_data_directory

# Takes the sites' data directories and the round count, and returns the final weights.
Runtime = Callable[[ProcessGroup, Sequence[Path], int], Vector]

_FEDAVG, _DEFAULT = "fedavg", f"{DEFAULT_DEFENSE}, the default"
_DEPLOYMENT = "Flower's deployment runtime, FedAvg, torch"
_LEGACY = "Flower's start_client, FedAvg, torch"
_LEGACY_ONNX = "Flower's start_client, FedAvg, our gradient graphs"
# Our side, the peer, and the target ratios in time and in memory.
type Pair = tuple[str, str, float | None, float | None]
FASTEST_PAIRS: list[Pair] = [
    (_FEDAVG, _LEGACY, 2, 3),
    (_DEFAULT, _LEGACY, None, None),
    (_FEDAVG, _LEGACY_ONNX, None, None),
]
DEPLOYMENT_PAIRS: list[Pair] = [(_FEDAVG, _DEPLOYMENT, 2, 3)]
_SAMPLE_INTERVAL_S = 0.5
_ACCURACY_TOLERANCE = 0.005  # The two systems draw their batches from different seeds.


@dataclass(frozen=True)
class _RunResult:
    seconds: float
    peak_mb: float
    accuracy: float


def compare(
    data: Split, repeats: int, sites: int, rounds: int, pairs: Sequence[Pair]
) -> Iterator[Comparison]:
    site_data = partition_dataset(data.train, sites, None, np.random.default_rng(0))
    runtimes: dict[str, Runtime] = {
        _FEDAVG: partial(_run_product, "fedavg"),
        _DEPLOYMENT: flower.run_deployment,
        _DEFAULT: partial(_run_product, DEFAULT_DEFENSE),
        _LEGACY: partial(flower.run_legacy, "torch"),
        _LEGACY_ONNX: partial(flower.run_legacy, "onnxruntime"),
    }
    runs: dict[str, list[_RunResult]] = {name: [] for pair in pairs for name in pair[:2]}
    for _ in range(repeats):
        for name in runs:
            runs[name].append(_measure_runtime(runtimes[name], site_data, rounds, data.test))
    work, floor = f"{sites} site processes, {rounds} rounds", _time_training(site_data, rounds)
    for ours, peer, target, memory_target in pairs:
        names = ours, peer
        accuracy, peer_accuracy = (float(np.median([run.accuracy for run in runs[name]])) for name in names)
        note = format_accuracy_note(accuracy, peer_accuracy)
        is_accurate = accuracy >= peer_accuracy - _ACCURACY_TOLERANCE
        product, baseline = (Series(name, [run.seconds for run in runs[name]]) for name in names)
        yield Comparison(work, "s", product, baseline, target, floor, note, is_accurate)
        product, baseline = (Series(name, [run.peak_mb for run in runs[name]]) for name in names)
        yield Comparison(work, "MB of memory", product, baseline, memory_target)


def _measure_runtime(
    runtime: Runtime, site_data: Mapping[str, Dataset], rounds: int, test: Dataset
) -> _RunResult:
    """Measure from the first process's start until the last round's model exists."""
    with TemporaryDirectory() as root, ProcessGroup(Path(root)) as group, ThreadPoolExecutor(1) as executor:
        directories = [group.directory / "data" / site for site in site_data]
        for directory, windows in zip(directories, site_data.values(), strict=True):
            write_data_directory(directory, windows)
        peak_mb = executor.submit(_sample_peak_mb, group, stop := threading.Event())
        start_s = time.perf_counter()
        try:
            weights = runtime(group, directories, rounds)
        finally:
            seconds = time.perf_counter() - start_s
            stop.set()
    accuracy = evaluate(load_network(DEFAULT_NETWORK), weights, test).accuracy
    return _RunResult(seconds, peak_mb.result(), accuracy)


def _run_product(defense: str, group: ProcessGroup, directories: Sequence[Path], rounds: int) -> Vector:
    options = "--defense", defense, "--rounds", rounds, "--min-sites", len(directories)
    coordinator = group.start_coordinator(*options)
    for directory in directories:
        group.start_agent(directory.name, "--data", directory)
    for _ in range(rounds):
        if count_updates(line := coordinator.read_line("round", 600)) < len(directories):
            raise PqdError(f"A site missed round {line['round']}. Run it again, on an idle machine.")
    with CoordinatorStore(group.home / COORDINATOR) as store:
        return store.load_model().weights


def _time_training(site_data: Mapping[str, Dataset], rounds: int) -> Series:
    base = load_network(DEFAULT_NETWORK).load_pretrained_weights()
    task = Task(DEFAULT_NETWORK, base, "field", False, 1, 0, 0)
    cores = min(len(os.sched_getaffinity(0)), len(site_data))
    name = f"training alone, shared over {cores} cores"
    workload = name, lambda: [run_local_training(task, data) for data in site_data.values()]
    return time_interleaved(1, cores / rounds, workload)[0]


def _sample_peak_mb(group: ProcessGroup, stop: threading.Event) -> float:
    peak_mb = 0.0
    while not stop.wait(_SAMPLE_INTERVAL_S):
        peak_mb = max(peak_mb, sum(_get_private_mb(process.popen.pid) for process in group.processes))
    return peak_mb


def _get_private_mb(pid: int) -> float:
    """Return the memory of `pid` and its descendants, without shared mappings such as libraries."""
    size_bytes = 0
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        for process in parent, *parent.children(recursive=True):
            memory = process.memory_info()
            size_bytes += memory.rss - memory.shared
    return size_bytes / 1e6
