"""A simulation as a cached experiment of a grid."""

import hashlib
from collections import OrderedDict
from dataclasses import replace

from pqd_lab.data import Split
from pqd_lab.grid import Experiment
from pqd_lab.simulation.rounds import simulate
from pqd_lab.simulation.scenario import Scenario
from pqd_shared.arrays import Dataset, Vector
from pqd_shared.learning.local import run_local_training
from pqd_shared.learning.task import Task
from pqd_shared.model.registry import load_network

_MAX_CACHE_BYTES = 500_000_000  # The updates of one run of the largest network.
_cache: OrderedDict[bytes, Vector] = OrderedDict()


def build_experiment(scenario: Scenario, data: Split) -> Experiment:
    network = load_network(scenario.network)
    key = {**scenario.to_json(), "data": data.digest, "fingerprint": network.fingerprint}
    if not scenario.starts_from_scratch:
        key["start"] = hashlib.sha256(network.load_pretrained_weights().tobytes()).hexdigest()
    return Experiment(key, lambda: simulate(scenario, data, trainer=train_cached).result)


def train_cached(task: Task, data: Dataset) -> Vector:
    """Train through an LRU cache. Experiments repeat tasks until an attack or a filter makes them diverge."""
    options = repr(replace(task, base=task.base[:0])).encode()
    content = options + task.base.tobytes() + data.windows.tobytes() + data.labels.tobytes()
    key = hashlib.sha256(content).digest()
    _cache[key] = update = _cache.pop(key) if key in _cache else run_local_training(task, data)
    while len(_cache) * update.nbytes > _MAX_CACHE_BYTES:
        _cache.popitem(last=False)
    return update
