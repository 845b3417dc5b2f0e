"""Central training, as `pqd-lab train` runs it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pqd_coordinator.models import create_initial_weights
from pqd_lab.data import Split
from pqd_lab.results import build_result_json, should_start_from_scratch
from pqd_shared.arrays import Vector
from pqd_shared.learning import paper
from pqd_shared.learning.backends import load_backend
from pqd_shared.learning.batches import Batch, BatchComposition, iter_field_batches
from pqd_shared.learning.optimizers import Adam, Muon
from pqd_shared.learning.task import Recipe
from pqd_shared.model.registry import Network, load_network

Progress = Callable[[float], None]  # Receives the completed fraction of the work.

_COMPOSITION = BatchComposition(local=92, generated=32, adversarial=4)
_FINE_TUNING, _FROM_SCRATCH = (3_000, 3e-4), (12_000, 6e-3)  # Step count and peak learning rate.
_WEIGHT_DECAY = 0.02
_MUON_RATE_RATIO = 0.2  # Gives Muon's steps the RMS of Adam's (Liu et al., 2025).
_PAPER_RATE, _PAPER_EPOCHS = 3e-3, 40  # Not in the paper: chosen on a part of the training split.


def train(
    network: Network,
    data: Split,
    recipe: Recipe = "field",
    from_scratch: bool = False,
    seed: int = 0,
    progress: Progress = lambda _: None,
) -> tuple[Vector, dict[str, Any]]:
    """Return the weights trained on `data.train`, and their `result` JSON on `data.test`."""
    from_scratch = should_start_from_scratch(network, recipe, from_scratch)
    weights = create_initial_weights(network, from_scratch, seed).astype(np.float32)
    rng = np.random.default_rng(seed)
    if recipe == "paper":
        optimizer = Adam(weights)
        for epoch in range(_PAPER_EPOCHS):
            rate = _PAPER_RATE * (1 + math.cos(math.pi * epoch / _PAPER_EPOCHS)) / 2
            shuffled = data.train[rng.permutation(len(data.train))]
            paper.run_epoch(network.name, weights, optimizer, rate, shuffled, paper.BATCH_SIZE)
            progress((epoch + 1) / _PAPER_EPOCHS)
    else:
        steps, peak_rate = _FROM_SCRATCH if from_scratch else _FINE_TUNING
        batches = iter_field_batches(data.train, _COMPOSITION, steps, rng)
        run_annealed_training(network.name, weights, batches, steps, peak_rate, progress)
    return weights, build_result_json(network, weights, data, recipe, from_scratch, seed)


def run_annealed_training(
    network: str, weights: Vector, batches: Iterator[Batch], steps: int, peak_rate: float, progress: Progress
) -> None:
    """Train `weights` in place with Muon and AdamW, with a warmup-stable-decay learning rate."""
    backend = load_backend(network)
    muon, adam = Muon(load_network(network), weights, beta=0.9, iterations=4), Adam(weights, beta_2=0.98)
    for step, batch in enumerate(batches):
        rate = peak_rate * min((step + 1) / 100, 1, (1 - step / steps) / 0.8)
        gradient = backend.compute_loss_gradient(weights, batch)
        weights *= 1 - rate * _WEIGHT_DECAY
        muon.apply_gradient(gradient, _MUON_RATE_RATIO * rate)
        adam.apply_gradient(gradient, rate)
        progress((step + 1) / steps)
