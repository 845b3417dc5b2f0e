"""The finished runs of a plan, looked up as the papers' tables arrange them."""

from collections.abc import Mapping
from dataclasses import dataclass

from pqd_lab.attacks.targeted_replacement import TARGET
from pqd_lab.grid import Result
from pqd_lab.reproduction.plan import PERCENTS, Plan, Run
from pqd_lab.reproduction.published import Row

NETWORKS = ("cnn-lstm", "compact")
TARGET_RECALL = "target_recall"


@dataclass(frozen=True)
class ExperimentResults:
    plan: Plan
    by_run: Mapping[Run, Result]

    def get_percent(self, run: Run, metric: str) -> float | None:
        """Return `metric` of `run` in per cent, or None if the run has not finished."""
        if (result := self.by_run.get(run)) is None:
            return None
        fraction = result["recall"].get(TARGET) if metric == TARGET_RECALL else result.get(metric)
        return None if fraction is None else 100 * float(fraction)

    def get_first_paper_row(self, network: str, defense: str, attack: str, metric: str) -> Row:
        runs = (self.plan.build_first_paper_scenario(network, defense, attack, p) for p in PERCENTS)
        return tuple(self.get_percent(run, metric) for run in runs)

    def get_flaegis_row(self, defense: str, attack: str, metric: str) -> Row:
        runs = (self.plan.build_flaegis_scenario(defense, attack, percent) for percent in PERCENTS)
        return tuple(self.get_percent(run, metric) for run in runs)


def is_empty(row: Row) -> bool:
    return all(value is None for value in row)
