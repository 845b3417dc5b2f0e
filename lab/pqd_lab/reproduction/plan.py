"""The runs behind the papers' tables, in order of priority."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from pqd_lab.data import Split
from pqd_lab.grid import Experiment
from pqd_lab.simulation import Scenario
from pqd_lab.simulation.experiments import build_experiment
from pqd_lab.training import train
from pqd_shared.model.registry import load_network

FIRST_PAPER_ATTACKS = (
    "targeted-replacement",
    "random-labels",
    "outlier-relabel",
    "feature-scaling",
    "outlier-replacement",
)
FLAEGIS_ATTACKS = ("lie", "statopt", "label-flip", "min-max", "min-sum", "mimic")
FURTHER_ATTACKS = ("ipm", "on-off", "backdoor")
BASELINES = ("signguard", "feddmc", "lomar")
ABLATIONS = ("flaegis-no-sax", "flaegis-no-fft")
WITH_FFT = ("fft", "signguard+fft", "feddmc+fft", "lomar+fft", "fft-mode")
PERCENTS = (0, 10, 20, 30, 40)  # Of the sites, attacking.
FIRST_PAPER_SITES, FLAEGIS_SITES = 10, 50

_BLIND_ATTACKS = ("lie", "statopt", "min-max", "min-sum")  # Crafted from the attackers' own updates.
_FIRST_PAPER_DEFENSES = ("fedavg", "median")
_REPLACEMENTS = ("targeted-replacement", "outlier-replacement")


@dataclass(frozen=True)
class Central:
    network: str
    seed: int


Run = Central | Scenario


@dataclass(frozen=True)
class Plan:
    form: str = "standard"  # Or quick, or full.
    seed: int = 0

    @property
    def flaegis_rounds(self) -> int:
        return {"quick": 5, "standard": 30, "full": 50}[self.form]

    @property
    def first_paper_rounds(self) -> int:
        return 8 if self.form == "quick" else 80

    def build_first_paper_scenario(
        self, network: str, defense: str, attack: str | None, percent: int
    ) -> Scenario:
        """Return ten sites with an even partition, of which a fixed `percent` run `attack`."""
        clean = Scenario(network, "paper", seed=self.seed, rounds=self.first_paper_rounds, defense=defense)
        return _add_attack(clean, attack, percent)

    def build_flaegis_scenario(self, defense: str, attack: str | None, percent: int) -> Scenario:
        """Return 50 sites with skewed labels, of which `percent`, resampled each round, run `attack`."""
        clean = Scenario(recipe="paper", seed=self.seed, rounds=self.flaegis_rounds, defense=defense)
        blind = percent > 0 and attack in _BLIND_ATTACKS
        skewed = replace(clean, sites=FLAEGIS_SITES, skew=0.5, redraw=True, blind=blind)
        return _add_attack(skewed, attack, percent)

    def list_runs(self) -> list[Run]:
        runs = self._iter_quick_runs() if self.form == "quick" else self._iter_standard_runs()
        return list(dict.fromkeys(self._iter_full_runs() if self.form == "full" else runs))

    def _iter_quick_runs(self) -> Iterator[Run]:
        yield Central("compact", self.seed)
        yield from self._iter_first_paper_grid("compact", [0, 40])
        yield from self._iter_flaegis_grid(["flaegis", "fedavg"], [0, 40])

    def _iter_standard_runs(self) -> Iterator[Run]:
        yield Central("cnn-lstm", self.seed)
        yield self.build_first_paper_scenario("cnn-lstm", "fedavg", None, 0)
        yield from self._iter_first_paper_grid("cnn-lstm", [40], ["fedavg"], _REPLACEMENTS)
        yield from self._iter_flaegis_grid(["flaegis"], [40, 20, 0], FLAEGIS_ATTACKS[:3])
        yield from self._iter_first_paper_grid("compact", [40], ["fedavg"], FIRST_PAPER_ATTACKS[1:4])
        yield from self._iter_first_paper_grid("cnn-lstm", [40], ["median"])
        yield from (Central(network, self.seed) for network in ("cnn", "lstm", "compact"))
        yield self.build_first_paper_scenario("compact", "fedavg", None, 0)
        yield from self._iter_flaegis_grid(["fedavg"], [0, 40])
        yield from self._iter_first_paper_grid("compact", [40], ["fedavg"], FURTHER_ATTACKS)
        yield from self._iter_flaegis_grid(["flaegis", *ABLATIONS], [40])
        yield from self._iter_first_paper_grid("cnn-lstm", [40, 0])
        yield from self._iter_flaegis_grid(["flaegis"], [20])
        yield from self._iter_first_paper_grid("compact", [0, 40])
        yield from self._iter_flaegis_grid(BASELINES, [0, 40])
        yield from self._iter_flaegis_grid(WITH_FFT, [40])
        yield from self._iter_first_paper_grid("compact", [20, 10, 30])
        yield from self._iter_flaegis_grid(["fedavg", *BASELINES], [20])

    def _iter_full_runs(self) -> Iterator[Run]:
        yield from self._iter_standard_runs()
        yield from self._iter_first_paper_grid("cnn-lstm", PERCENTS)
        yield from self._iter_flaegis_grid(["flaegis", *ABLATIONS, "fedavg", *BASELINES, *WITH_FFT], PERCENTS)
        for network, defense, attack in product(
            ["compact", "cnn-lstm"], _FIRST_PAPER_DEFENSES, FURTHER_ATTACKS
        ):
            yield self.build_first_paper_scenario(network, defense, attack, 40)

    def _iter_first_paper_grid(
        self,
        network: str,
        percents: Sequence[int],
        defenses: Sequence[str] = _FIRST_PAPER_DEFENSES,
        attacks: Sequence[str] = FIRST_PAPER_ATTACKS,
    ) -> Iterator[Scenario]:
        # Attack 1 starts late, so it follows the clean run and reuses that run's cached first rounds.
        for defense, attack, percent in product(defenses, attacks, percents):
            yield self.build_first_paper_scenario(network, defense, attack, percent)

    def _iter_flaegis_grid(
        self, defenses: Sequence[str], percents: Sequence[int], attacks: Sequence[str] = FLAEGIS_ATTACKS
    ) -> Iterator[Scenario]:
        for percent, defense, attack in product(percents, defenses, attacks):
            yield self.build_flaegis_scenario(defense, attack, percent)


def _add_attack(clean: Scenario, attack: str | None, percent: int) -> Scenario:
    return replace(clean, attack=attack, attackers=clean.sites * percent // 100) if percent else clean


def build_experiments(runs: Sequence[Run], data: Split) -> dict[Run, Experiment]:
    return {run: _build_run_experiment(run, data) for run in runs}


def _build_run_experiment(run: Run, data: Split) -> Experiment:
    if isinstance(run, Scenario):
        return build_experiment(run, data)
    name, seed = run.network, run.seed
    key = {"central": load_network(name).fingerprint, "seed": seed, "data": data.digest}
    return Experiment(key, lambda: train(load_network(name), data, "paper", seed=seed)[1])
