"""Ten sites from random weights to 96 %: our recipe against the paper's.

Both run in one process on the product's own round logic, so the bytes are those of real signed messages.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from pqd_coordinator.aggregation.aggregator import RoundAggregator
from pqd_coordinator.defenses import DEFAULT_DEFENSE, load_defense
from pqd_coordinator.models import create_initial_weights
from pqd_coordinator.rounds.schedule import FROM_SCRATCH_ROUNDS
from pqd_coordinator.rounds.state_machine import RoundConfig
from pqd_lab.bench.peers.comparison import Comparison
from pqd_lab.bench.timing import Series
from pqd_lab.data import Split
from pqd_lab.results import evaluate
from pqd_lab.simulation.in_process import InProcessFederation
from pqd_lab.simulation.plugins import is_gated
from pqd_lab.simulation.sites import partition_dataset
from pqd_shared.learning.local import run_local_training
from pqd_shared.learning.task import Recipe
from pqd_shared.model.registry import DEFAULT_NETWORK, load_network

_TARGET_RATIO = 10


@dataclass(frozen=True)
class _RunResult:
    rounds: int
    accuracy: float
    seconds: float
    training_s: float
    wire_mb: float


def compare(data: Split, repeats: int, sites: int = 10, goal: float = 0.96) -> Iterator[Comparison]:
    """Run each side `repeats` times, with a different seed each time."""
    ours: dict[str, list[_RunResult]] = {DEFAULT_DEFENSE: [], "fedavg": []}
    paper_runs = []
    for seed in range(repeats):
        for defense, runs in ours.items():
            runs.append(_train_to_goal(DEFAULT_NETWORK, "field", defense, data, sites, goal, seed))
        paper_runs.append(_train_to_goal("cnn-lstm", "paper", "fedavg", data, sites, goal, seed))
    work = f"{sites} sites from scratch to {goal:.0%}"
    for defense, runs in ours.items():
        sides = {f"{DEFAULT_NETWORK}, {defense}": runs, "cnn-lstm, the paper's recipe, fedavg": paper_runs}
        note = f"Ours: {_format_results(runs, goal)}. The peer: {_format_results(paper_runs, goal)}."
        # If the peer did not reach `goal`, the ratio is a lower bound.
        is_accurate = all(run.accuracy >= goal for run in runs)
        floor = Series("the sites' training alone", [run.training_s for run in runs])
        product, baseline = (Series(name, [run.seconds for run in side]) for name, side in sides.items())
        yield Comparison(work, "s", product, baseline, _TARGET_RATIO, floor, note, is_accurate)
        product, baseline = (Series(name, [run.wire_mb for run in side]) for name, side in sides.items())
        yield Comparison(work, "MB on the wire", product, baseline, _TARGET_RATIO, is_accurate=is_accurate)


def _train_to_goal(
    name: str, recipe: Recipe, defense: str, data: Split, site_count: int, goal: float, seed: int
) -> _RunResult:
    """Run rounds until the test accuracy reaches `goal`. Evaluation is excluded from the time."""
    network = load_network(name)
    sites = partition_dataset(data.train, site_count, None, np.random.default_rng(seed))
    federation = InProcessFederation(
        RoundAggregator(network, load_defense(defense), is_gated(defense)),
        create_initial_weights(network, True, seed),
        {site: len(local_data) for site, local_data in sites.items()},
        RoundConfig(1, rounds=FROM_SCRATCH_ROUNDS, recipe=recipe, from_scratch=True),
        seed,
    )
    rounds, accuracy, seconds, training_s = 0, 0.0, 0.0, 0.0
    while accuracy < goal and rounds < FROM_SCRATCH_ROUNDS:
        start_s = time.perf_counter()
        tasks = federation.get_tasks()
        updates = {site: run_local_training(task, sites[site]) for site, task in tasks.items()}
        training_s += time.perf_counter() - start_s
        federation.finish_round(updates)
        seconds += time.perf_counter() - start_s
        rounds, accuracy = rounds + 1, evaluate(network, federation.weights, data.test).accuracy
    return _RunResult(rounds, accuracy, seconds, training_s, federation.wire_bytes / 1e6)


def _format_results(runs: list[_RunResult], goal: float) -> str:
    return ", ".join(
        f"{'STOPPED at ' * (run.accuracy < goal)}{run.accuracy:.1%} after {run.rounds} rounds" for run in runs
    )
