"""The robustness grid's results as tables. Accuracies are per cent, and gaps are points."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import mean

from pqd_lab.bench.defense.robustness import (
    ABSENT_COUNT,
    ATTACKER_COUNTS,
    BASELINES,
    SKEWS,
    RobustnessGrid,
    get_oracle_trial,
)
from pqd_lab.bench.defense.trials import Trial
from pqd_lab.grid import Result


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def build_robustness_tables(grid: RobustnessGrid) -> Iterator[Table]:
    for skew in SKEWS:
        yield _build_attack_table(grid, skew)
    yield _build_worst_attack_table(grid)
    yield _build_backdoor_table(grid)
    yield _build_outlier_table(grid)
    yield _build_false_positive_table(grid)


def format_percent(fraction: float | None, digits: int = 2) -> str:
    return "-" if fraction is None else f"{100 * fraction:.{digits}f}"


def _format_points(gap: float) -> str:
    return f"{100 * gap:+.2f}"


def _format_score(grid: RobustnessGrid, trial: Trial) -> str:
    return format_percent(grid.results[trial]["accuracy"])


def _build_attack_table(grid: RobustnessGrid, skew: float | None) -> Table:
    header = ["attack", "oracle", "sentry", "gap", "worst class", "accused after", *BASELINES[skew]]
    rows = []
    for attack in (None, *grid.attacks):
        trial = grid.build_trial(attack, skew=skew)
        update_count = grid.results[trial]["updates_until_accused"]
        row = [attack or "none", _format_score(grid, get_oracle_trial(trial)), _format_score(grid, trial)]
        row += map(_format_points, (grid.compute_accuracy_gap(trial), grid.compute_recall_gap(trial)))
        row += ["never" if update_count is None else str(update_count or "-")]
        for defense in BASELINES[skew]:
            row.append(_format_score(grid, grid.build_trial(attack, skew=skew, defense=defense)))
        if skew is None:
            row += [_format_points(grid.get_gap(attack, absent=ABSENT_COUNT)) if attack else "-"]
        rows.append(row)
    if skew is None:
        pretrained = f"the shipped model scores {format_percent(grid.measure_pretrained_accuracy())}"
        header.append(f"gap, {ABSENT_COUNT} absent")
        return Table(f"Four of ten attacking, even shares ({pretrained})", header, rows)
    return Table(f"Four of ten attacking, skew {skew}", header, rows)


def _build_worst_attack_table(grid: RobustnessGrid) -> Table:
    rows = []
    for attack in grid.find_worst_attacks():
        row = [attack]
        for attackers in ATTACKER_COUNTS:
            gaps = [grid.get_gap(attack, attackers, seed=seed) for seed in grid.seeds]
            row.append(f"{_format_points(mean(gaps))} ({_format_points(min(gaps))})")
        scratch = grid.build_trial(attack, from_scratch=True)
        oracle = get_oracle_trial(scratch)
        rows.append([*row, f"{_format_score(grid, scratch)} ({_format_score(grid, oracle)})"])
    header = ["attack", *(f"{count} of ten" for count in ATTACKER_COUNTS), "from scratch (oracle)"]
    return Table(f"The worst attacks on {len(grid.seeds)} seeds: the mean gap (the worst)", header, rows)


def _build_backdoor_table(grid: RobustnessGrid) -> Table:
    rows = []
    for attack, trigger in grid.list_backdoors():
        trials = (grid.build_trial(attack, trigger=trigger, defense=name) for name in ("fedavg", "sentry"))
        rates = (format_percent(grid.results[trial]["backdoor_success"], 1) for trial in trials)
        rows.append([attack, trigger, *rates])
    return Table("Triggered disturbances read as healthy", ["attack", "trigger", "fedavg", "sentry"], rows)


def _build_outlier_table(grid: RobustnessGrid) -> Table:
    rows = []
    for trial in grid.iter_outlier_scenarios():
        scenario, result = trial.scenario, grid.results[trial]
        sites = f"{scenario.sites}" + ", four unusual" * trial.has_outliers
        sites += ", varied, skewed, dropping out" * scenario.varied
        attack = f"{scenario.attackers} {scenario.attack}" if scenario.attack else "none"
        counts = (str(result[key]) for key in ("honest_rounds", "honest_left_out", "honest_accusations"))
        gap = _format_points(grid.compute_accuracy_gap(trial))
        rows.append([sites, attack, str(scenario.seed), _format_score(grid, trial), gap, *counts])
    header = ["sites", "attack", "seed", "sentry", "gap", "honest site-rounds", "left out", "accused"]
    return Table("Unusual federations", header, rows)


def _build_false_positive_table(grid: RobustnessGrid) -> Table:
    keys = ("honest_rounds", "honest_left_out", "honest_accusations", "rounds", "rounds_refused")
    groups: dict[str, list[Result]] = defaultdict(list)
    for trial, result in grid.results.items():
        if trial.scenario.defense == "sentry":
            groups[_get_group_name(trial)].append(result)
    rows = [[name, *(f"{sum(run[key] for run in runs):,}" for key in keys)] for name, runs in groups.items()]
    header = ["runs", "honest site-rounds", "left out", "accused", "rounds", "refused by the gate"]
    return Table("All runs of sentry", header, rows)


def _get_group_name(trial: Trial) -> str:
    scenario = trial.scenario
    settings = {
        "unusual sites": trial.has_outliers or scenario.varied,
        "skewed": scenario.skew,
        "sites absent": scenario.absent,
        "from scratch": scenario.from_scratch,
    }
    return next((name for name, applies in settings.items() if applies), "even shares")
