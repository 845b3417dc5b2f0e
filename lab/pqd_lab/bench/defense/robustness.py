"""The grid of attacks and defenses. Stage 2 repeats the three worst attacks of stage 1 over more seeds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, product
from pathlib import Path
from typing import Any

from pqd_coordinator.rounds.schedule import FIRST_RUN_ROUNDS, FROM_SCRATCH_ROUNDS
from pqd_lab.attacks import ATTACK_NAMES
from pqd_lab.attacks.triggers import TRIGGER_KINDS
from pqd_lab.bench.defense.trials import Trial
from pqd_lab.data import Split
from pqd_lab.grid import Result, run_grid
from pqd_lab.results import evaluate
from pqd_lab.simulation import Scenario
from pqd_shared.model.registry import DEFAULT_NETWORK, load_network

SKEWS = (None, 0.5)
BASELINES = {None: ("median", "flaegis", "fedavg"), 0.5: ("median", "flaegis")}  # By skew.
ATTACKER_COUNTS = (1, 2, 4)  # Of ten.
ABSENT_COUNT = 3
SMALL_FLEETS = ((1, 0), (2, 0), (3, 0), (3, 1))  # (site count, attacker count).
_ATTACKS_WITH_OUTLIERS = ("lie", "ipm", "feature-scaling")


@dataclass
class RobustnessGrid:
    splits: Callable[[int], Split]  # By seed.
    seeds: Sequence[int]
    attacks: Sequence[str] = ATTACK_NAMES
    rounds: int | None = None
    results: dict[Trial, Result] = field(default_factory=dict)

    def run(self, output_directory: Path, jobs: int, on_result: Callable[[Result], None]) -> None:
        for stage in self._iter_first_stage, self._iter_second_stage:
            pairs = ((trial, get_oracle_trial(trial)) for trial in stage())
            trials = list(dict.fromkeys(chain.from_iterable(pairs)))
            experiments = [trial.to_experiment(self.splits(trial.scenario.seed)) for trial in trials]
            results = run_grid(experiments, output_directory, jobs, on_result)
            self.results.update(zip(trials, results, strict=True))

    def build_trial(
        self, attack: str | None, attackers: int = 4, has_outliers: bool = False, **options: Any
    ) -> Trial:
        round_multiplier = FROM_SCRATCH_ROUNDS // FIRST_RUN_ROUNDS if options.get("from_scratch") else 1
        options = {"seed": self.seeds[0], "rounds": self.rounds and round_multiplier * self.rounds} | options
        return Trial(Scenario(attack=attack, attackers=attackers if attack else 0, **options), has_outliers)

    def measure_pretrained_accuracy(self) -> float:
        """Return the accuracy under a defense that rejects every update."""
        network = load_network(DEFAULT_NETWORK)
        return evaluate(network, network.load_pretrained_weights(), self.splits(self.seeds[0]).test).accuracy

    def compute_accuracy_gap(self, trial: Trial) -> float:
        """Return the accuracy of `trial` minus the oracle's."""
        return float(self.results[trial]["accuracy"] - self.results[get_oracle_trial(trial)]["accuracy"])

    def get_gap(self, attack: str, attackers: int = 4, **options: Any) -> float:
        """Return the accuracy gap of the trial that `build_trial` gives for the same arguments."""
        return self.compute_accuracy_gap(self.build_trial(attack, attackers, **options))

    def compute_recall_gap(self, trial: Trial) -> float:
        """Return the minimum, over classes, of the recall of `trial` minus the oracle's."""
        recall, oracle_recall = self.results[trial]["recall"], self.results[get_oracle_trial(trial)]["recall"]
        return float(min(recall[name] - oracle_recall[name] for name in oracle_recall))

    def find_worst_attacks(self) -> list[str]:
        gaps = {name: sum(self.get_gap(name, skew=skew) for skew in SKEWS) for name in self.attacks}
        return sorted(gaps, key=gaps.__getitem__)[:3]

    def list_backdoors(self) -> Iterable[tuple[str, str]]:
        """Return (attack, trigger) pairs. The adaptive attack optimizes its trigger, so it runs once."""
        pairs = [*product(["backdoor"], TRIGGER_KINDS), ("adaptive-backdoor", Scenario.trigger)]
        return [(attack, trigger) for attack, trigger in pairs if attack in self.attacks]

    def iter_outlier_scenarios(self) -> Iterator[Trial]:
        for seed in self.seeds:
            yield self.build_trial(None, has_outliers=True, seed=seed)
        for attack in _ATTACKS_WITH_OUTLIERS:
            yield self.build_trial(attack, has_outliers=True)
        yield self.build_trial(None, varied=True, skew=0.5, dropout=0.2)
        for sites, attackers in SMALL_FLEETS:
            yield self.build_trial("label-flip" if attackers else None, attackers, sites=sites)

    def _iter_first_stage(self) -> Iterator[Trial]:
        for skew in SKEWS:
            for defense, attack in product(("sentry", *BASELINES[skew]), (None, *self.attacks)):
                yield self.build_trial(attack, skew=skew, defense=defense)
        yield from (self.build_trial(attack, absent=ABSENT_COUNT) for attack in self.attacks)
        for (attack, trigger), defense in product(self.list_backdoors(), ("sentry", "fedavg")):
            yield self.build_trial(attack, trigger=trigger, defense=defense)
        yield from self.iter_outlier_scenarios()

    def _iter_second_stage(self) -> Iterator[Trial]:
        worst = self.find_worst_attacks()
        for attack, attackers, seed in product(worst, ATTACKER_COUNTS, self.seeds):
            yield self.build_trial(attack, attackers, seed=seed)
        yield from (self.build_trial(attack, from_scratch=True) for attack in worst)


def get_oracle_trial(trial: Trial) -> Trial:
    """Return `trial` under the oracle. It ignores attackers' updates, so the cheapest attack replaces any."""
    attack = "lie" if trial.scenario.attack else None
    scenario = replace(trial.scenario, defense="oracle", attack=attack, trigger=Scenario.trigger)
    return replace(trial, scenario=scenario)
