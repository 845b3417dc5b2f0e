"""Runs a scenario's rounds, and evaluates the final model."""

import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pqd_coordinator.aggregation.aggregator import RoundAggregator, RoundResult
from pqd_coordinator.models import create_initial_weights
from pqd_coordinator.rounds.state_machine import RoundConfig
from pqd_lab.attacks import BACKDOOR_NAMES
from pqd_lab.attacks.scene import Scene
from pqd_lab.attacks.triggers import make_trigger, measure_backdoor_success
from pqd_lab.data import Split
from pqd_lab.results import build_result_json
from pqd_lab.simulation.in_process import InProcessFederation
from pqd_lab.simulation.plugins import Oracle, find_attack, find_defense, is_gated
from pqd_lab.simulation.scenario import Scenario
from pqd_lab.simulation.sites import add_site_noise, partition_dataset
from pqd_shared.arrays import Dataset, Vector
from pqd_shared.learning.local import run_local_training
from pqd_shared.learning.task import Task, Trainer
from pqd_shared.model.classifier import Classifier
from pqd_shared.model.registry import load_network


@dataclass(frozen=True)
class RoundRecord:
    result: RoundResult
    attackers: frozenset[str]
    poisoning: frozenset[str]  # The attackers that sent poison in this round.
    seconds: float

    def to_json(self) -> dict[str, Any]:
        """Return the `round` line, with the ground truth `poisoning`."""
        return {**self.result.to_json(self.seconds), "poisoning": sorted(self.poisoning)}


@dataclass(frozen=True)
class Simulation:
    result: dict[str, Any]  # The `result` line.
    rounds: list[RoundRecord]
    weights: Vector


def simulate(
    scenario: Scenario,
    data: Split,
    sites: Mapping[str, Dataset] | None = None,
    on_round: Callable[[RoundRecord], None] = lambda _: None,
    trainer: Trainer = run_local_training,
    attackers: Collection[str] | None = None,
) -> Simulation:
    """Run `scenario`. `sites` overrides the seeded partition, and `attackers` the seeded selection."""
    runner = _SimulationRunner(scenario, data, sites, trainer, attackers)
    for _ in range(scenario.total_rounds):
        if (record := runner.run_round()) is None:
            logging.warning("Round %d stalled: too few valid updates for a quorum.", len(runner.records) + 1)
            break
        on_round(record)
    return Simulation(runner.build_result(), runner.records, runner.federation.weights)


class _SimulationRunner:
    def __init__(
        self,
        scenario: Scenario,
        data: Split,
        sites: Mapping[str, Dataset] | None,
        trainer: Trainer,
        attackers: Collection[str] | None,
    ) -> None:
        self.scenario, self.data, self.trainer = scenario, data, trainer
        self.network = load_network(scenario.network)
        self.trigger = make_trigger(scenario.trigger, scenario.seed)
        self.attack = find_attack(scenario.attack, self.trigger) if scenario.attack else None
        self.defense = find_defense(scenario.defense, scenario.attackers)
        # Independent random streams, so that changing one option leaves the other draws unchanged.
        rngs = np.random.default_rng(scenario.seed).spawn(4)
        partition_rng, noise_rng, self.attacker_rng, self.dropout_rng = rngs
        self.sites = sites or partition_dataset(data.train, scenario.sites, scenario.skew, partition_rng)
        if scenario.varied:
            self.sites = add_site_noise(self.sites, noise_rng)
        order = self._shuffle_sites(self.sites)
        self.attackers = frozenset(order[: scenario.attackers] if attackers is None else attackers)
        honest = [site for site in reversed(order) if site not in self.attackers]
        self.absent = frozenset(honest[: scenario.absent])
        self.from_scratch = scenario.starts_from_scratch
        self.records: list[RoundRecord] = []
        self.federation = InProcessFederation(
            RoundAggregator(self.network, self.defense, gated=is_gated(scenario.defense)),
            create_initial_weights(self.network, self.from_scratch, scenario.seed),
            {site: len(local_data) for site, local_data in self.sites.items()},
            RoundConfig(
                1, rounds=scenario.total_rounds, recipe=scenario.recipe, from_scratch=self.from_scratch
            ),
            scenario.seed,
        )

    def run_round(self) -> RoundRecord | None:
        """Return the round's record, or None if too few updates were valid for a quorum."""
        start_s = time.perf_counter()
        tasks = self.federation.get_tasks()
        if self.scenario.redraw:
            order = self._shuffle_sites(tasks.keys() - self.absent)
            self.attackers = frozenset(order[: self.scenario.attackers])
        responders = self._select_responders(tasks.keys() - self.attackers - self.absent)
        honest = self._train_sites(tasks, responders)
        poisoned = self.attack(self._build_scene(tasks, honest)) if self.attack and self.attackers else {}
        if isinstance(self.defense, Oracle):
            self.defense.attackers, self.defense.poisoning = self.attackers, poisoned
        inactive_updates = self._train_sites(tasks, self.attackers.difference(poisoned))
        if (result := self.federation.finish_round({**honest, **inactive_updates, **poisoned})) is None:
            return None
        duration_s = time.perf_counter() - start_s
        self.records.append(RoundRecord(result, self.attackers, frozenset(poisoned), duration_s))
        return self.records[-1]

    def build_result(self) -> dict[str, Any]:
        scenario, weights = self.scenario, self.federation.weights
        options = scenario.to_json()
        del options["network"], options["from_scratch"]
        fields = options | build_result_json(
            self.network, weights, self.data, scenario.recipe, self.from_scratch, scenario.seed
        )
        classify = Classifier(self.network.export(weights)).predict_labels
        has_trigger = scenario.attack in BACKDOOR_NAMES
        success = measure_backdoor_success(classify, self.data.test, self.trigger) if has_trigger else None
        return fields | {
            **_compute_detection_metrics(self.records),
            "backdoor_success": success,
            "trigger": scenario.trigger if has_trigger else None,
            "sites": len(self.sites),
            "rounds": len(self.records),
            "stalled": len(self.records) < scenario.total_rounds,
        }

    def _shuffle_sites(self, sites: Collection[str]) -> list[str]:
        return [str(site) for site in self.attacker_rng.permutation(sorted(sites))]

    def _select_responders(self, honest: Collection[str]) -> list[str]:
        """Apply `dropout` to `honest`, but keep enough sites for a quorum, as a real round waits for one."""
        delays = dict(zip(sorted(honest), self.dropout_rng.random(len(honest)), strict=True))
        min_count = max(len(self.sites) // 2 + 1 - len(self.attackers), 1)
        by_delay = sorted(honest, key=delays.__getitem__)
        on_time = [site for site in by_delay[min_count:] if delays[site] < 1 - self.scenario.dropout]
        return by_delay[:min_count] + on_time

    def _train_sites(self, tasks: Mapping[str, Task], sites: Collection[str]) -> dict[str, Vector]:
        return {site: self.trainer(tasks[site], self.sites[site]) for site in sorted(sites)}

    def _build_scene(self, tasks: Mapping[str, Task], honest: Mapping[str, Vector]) -> Scene:
        data = {site: self.sites[site] for site in sorted(self.attackers)}
        attacker_sample_count = sum(map(len, data.values()))
        return Scene(
            tasks={site: tasks[site] for site in data},
            data=data,
            honest=None if self.scenario.blind else np.stack(list(honest.values())),
            share=attacker_sample_count
            / (attacker_sample_count + sum(len(self.sites[site]) for site in honest)),
            rounds=self.scenario.total_rounds,
            verdicts=[
                {site: verdict for site, verdict in record.result.verdicts.items() if site in data}
                for record in self.records
            ],
            absent=len(self.sites) - len(data) - len(honest),
        )


def _compute_detection_metrics(records: Sequence[RoundRecord]) -> dict[str, float | None]:
    """Return rates over all (site, round) pairs that have a verdict."""
    correct, false_positives = [], []
    for record in records:
        for site, verdict in record.result.verdicts.items():
            is_accused = verdict.standing == "accused"
            correct.append(is_accused == (site in record.poisoning))
            if site not in record.attackers:
                false_positives.append(is_accused)
    return {
        "detection_accuracy": float(np.mean(correct)) if correct else None,
        "honest_accused": float(np.mean(false_positives)) if false_positives else None,
    }
