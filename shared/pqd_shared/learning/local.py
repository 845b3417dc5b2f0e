"""A site's training in one round."""

import numpy as np

from pqd_shared.arrays import Dataset, Vector
from pqd_shared.learning.backends import Backend, load_backend
from pqd_shared.learning.batches import BatchComposition, iter_field_batches
from pqd_shared.learning.optimizers import Adam, Muon
from pqd_shared.learning.paper import train_paper_round
from pqd_shared.learning.task import Task
from pqd_shared.model.registry import load_network

# The same for every site, whatever its data size, so that honest updates have similar norms.
STEPS = 30
_COMPOSITION = BatchComposition(local=46, generated=12, adversarial=6)
# Learning rates in the first and last rounds, with exponential decay between them.
_FINE_TUNING_RATES = 1.5e-3, 1e-4
_FROM_SCRATCH_RATES = 6e-3, 6e-4
# From scratch, Muon needs a third of Adam's rounds. Its rate decays as 1 / (1 + 60 * progress).
_MUON_FIRST_RATE, _MUON_DECAY = 0.02, 60


def get_learning_rate(task: Task) -> float:
    first, last = _FROM_SCRATCH_RATES if task.from_scratch else _FINE_TUNING_RATES
    return float(first * (last / first) ** task.progress)


def run_local_training(task: Task, data: Dataset, backend: Backend | None = None) -> Vector:
    """Return the change to `task.base` from one round of training on `data`.

    `backend` replaces the default backend under the `field` recipe, for benchmarks.
    """
    if task.recipe == "paper":
        return train_paper_round(task, data)
    network, backend = load_network(task.network), backend or load_backend(task.network)
    weights = task.base.astype(np.float32)
    adam = Adam(weights)
    # Muon's rates are tuned for the pretrained networks, whose hidden layers are all plain matrices.
    muon = Muon(network, weights) if task.from_scratch and network.has_pretrained_weights else None
    for batch in iter_field_batches(data, _COMPOSITION, STEPS, np.random.default_rng(task.seed)):
        gradient = backend.compute_loss_gradient(weights, batch)
        if muon:
            muon.apply_gradient(gradient, _MUON_FIRST_RATE / (1 + _MUON_DECAY * task.progress))
        adam.apply_gradient(gradient, get_learning_rate(task))
    update: Vector = weights - task.base
    return update
