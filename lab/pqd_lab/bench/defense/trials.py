"""One simulated federation, with statistics of the defense's verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pqd_lab.data import Split
from pqd_lab.grid import Experiment, Result
from pqd_lab.simulation import Scenario, simulate
from pqd_lab.simulation.experiments import build_experiment, train_cached
from pqd_lab.simulation.rounds import RoundRecord
from pqd_lab.simulation.sites import make_outlier_sites, partition_dataset


@dataclass(frozen=True)
class Trial:
    scenario: Scenario
    has_outliers: bool = False  # Honest sites that a defense could mistake for attackers.

    def to_experiment(self, data: Split) -> Experiment:
        key = {**build_experiment(self.scenario, data).key, "unusual": self.has_outliers}
        return Experiment(key, lambda: self._run(data))

    def _run(self, data: Split) -> Result:
        scenario, sites, attackers = self.scenario, None, None
        if self.has_outliers:
            rng = np.random.default_rng(scenario.seed)
            sites = make_outlier_sites(partition_dataset(data.train, scenario.sites, scenario.skew, rng), rng)
            attackers = list(sites)[scenario.sites - scenario.attackers :]
        run = simulate(scenario, data, sites, trainer=train_cached, attackers=attackers)
        return run.result | {"unusual": self.has_outliers, **summarize_verdicts(run.rounds)}


def summarize_verdicts(rounds: Sequence[RoundRecord]) -> Result:
    honest = [
        verdict.standing
        for record in rounds
        for site, verdict in record.result.verdicts.items()
        if site not in record.attackers
    ]
    poisoners = {site for record in rounds for site in record.poisoning}
    update_counts = [_count_updates_until_accused(site, rounds) for site in poisoners]
    return {
        "honest_rounds": len(honest),
        "honest_accusations": honest.count("accused"),
        "honest_left_out": honest.count("left_out"),
        # The maximum over attackers, or None if one was never accused.
        "updates_until_accused": None
        if None in update_counts
        else max(filter(None, update_counts), default=0),
        "rounds_refused": sum(record.result.weights is None for record in rounds),
    }


def _count_updates_until_accused(site: str, rounds: Sequence[RoundRecord]) -> int | None:
    poisoned = (record for record in rounds if site in record.poisoning)
    standings = [record.result.verdicts[site].standing for record in poisoned]
    return standings.index("accused") + 1 if "accused" in standings else None
