"""What a site gains from waveforms that only other sites have seen, and from its own corrections."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from pqd_agent.learning.model_selection import find_misclassified
from pqd_agent.learning.training_data import SiteData
from pqd_lab.attacks.label_flip import flip_labels
from pqd_lab.bench.defense.tables import Table, format_percent
from pqd_lab.bench.defense.trials import summarize_verdicts
from pqd_lab.data import Split
from pqd_lab.grid import Experiment, Result, run_grid
from pqd_lab.results import evaluate
from pqd_lab.simulation import Scenario, simulate
from pqd_lab.simulation.experiments import build_experiment, train_cached
from pqd_lab.simulation.sites import partition_dataset
from pqd_lab.testing.monitor_trials import score_disturbances
from pqd_lab.testing.unseen_waveforms import UNSEEN_WAVEFORMS, generate_unseen_windows
from pqd_shared.arrays import Dataset, Vector
from pqd_shared.learning.personalization import fine_tune
from pqd_shared.model.classifier import Classifier
from pqd_shared.model.registry import DEFAULT_NETWORK, load_network

_HOLDER_COUNT, _ATTACKER_COUNT = 3, 3
_HOLDER_WINDOWS, _CORRECTED_WINDOWS, _TEST_WINDOWS, _SAG_COUNT = 200, 50, 1000, 20
_ATTACKS = ("lie", "ipm", "adaptive")
_CONTRARY = "contrary labels"  # The attackers have the same kind of waveform, with a wrong label.
SETTINGS = ("shipped", "alone", "federated", *_ATTACKS, _CONTRARY, "own copy")


def run_benefit(
    data: Split,
    scenario: Scenario,
    kinds: Sequence[str],
    output_directory: Path,
    jobs: int,
    on_result: Callable[[Result], None],
) -> list[Result]:
    key = build_experiment(scenario, data).key
    experiments = []
    for kind, setting in product(kinds, SETTINGS):
        run = partial(_measure_setting, kind, setting, scenario, data)
        experiments.append(Experiment({**key, "kind": kind, "setting": setting}, run))
    return run_grid(experiments, output_directory, jobs, on_result)


def build_benefit_table(results: Sequence[Result]) -> Table:
    rows = []
    for offset in range(0, len(results), len(SETTINGS)):
        runs = results[offset : offset + len(SETTINGS)]
        kind, sags = runs[0]["kind"], f"{runs[-1]['sags_reported']} of {_SAG_COUNT}"
        accused = sum(run.get("honest_accusations", 0) for run in runs)
        accuracies = (format_percent(run["novel_accuracy"], 1) for run in runs)
        test_accuracy = format_percent(runs[-1]["accuracy"], 1)
        rows.append([kind, UNSEEN_WAVEFORMS[kind][1], *accuracies, test_accuracy, sags, str(accused)])
    header = ["kind", "class", *SETTINGS, "its test split", "its sags", "honest accused"]
    return Table("New windows of the kind that are classified correctly", header, rows)


def _measure_setting(kind: str, setting: str, scenario: Scenario, data: Split) -> Result:
    network = load_network(DEFAULT_NETWORK)
    partition_rng, train_rng, test_rng = np.random.default_rng(scenario.seed).spawn(3)
    sites = partition_dataset(data.train, scenario.sites, None, partition_rng)
    generate_novel = partial(generate_unseen_windows, kind, rng=train_rng)
    observer = list(sites)[_HOLDER_COUNT]  # An honest site with no windows of `kind`.
    extra_fields: Result = {}
    if setting == "shipped":
        weights = network.load_pretrained_weights()
    elif setting == "alone":
        weights = simulate(scenario, data, {observer: sites[observer]}, trainer=train_cached).weights
    elif setting == "own copy":
        site_data = SiteData(sites[observer], generate_novel(_CORRECTED_WINDOWS))
        weights, extra_fields = _train_personalized(site_data, scenario.seed)
    else:
        weights, extra_fields = _train_federated(setting, scenario, data, sites, generate_novel)
    novel_test = generate_unseen_windows(kind, _TEST_WINDOWS, test_rng)
    result = extra_fields | {"kind": kind, "setting": setting}
    result["novel_accuracy"] = evaluate(network, weights, novel_test).accuracy
    return result | {"accuracy": evaluate(network, weights, data.test).accuracy}


def _train_federated(
    setting: str,
    scenario: Scenario,
    data: Split,
    sites: dict[str, Dataset],
    generate_novel: Callable[[int], Dataset],
) -> tuple[Vector, Result]:
    attackers = [] if setting == "federated" else list(sites)[-_ATTACKER_COUNT:]
    for site in list(sites)[:_HOLDER_COUNT]:
        sites[site] = Dataset.join([sites[site], generate_novel(_HOLDER_WINDOWS)])
    if setting == _CONTRARY:
        for site in attackers:
            sites[site] = Dataset.join([sites[site], flip_labels(generate_novel(_HOLDER_WINDOWS))])
    elif attackers:
        scenario = replace(scenario, attack=setting, attackers=len(attackers))
    run = simulate(scenario, data, sites, trainer=train_cached, attackers=attackers)
    return run.weights, summarize_verdicts(run.rounds)


def _train_personalized(site_data: SiteData, seed: int) -> tuple[Vector, Result]:
    """Fine-tune as a running site does. Return the weights, and how many sags the monitor then reports."""
    network = load_network(DEFAULT_NETWORK)
    weights = network.load_pretrained_weights()
    if len(corrections := find_misclassified(Classifier(network.export(weights)), site_data)):
        weights = fine_tune(network.name, weights, corrections, site_data.sample_training_set(0))
    score = score_disturbances(Classifier(network.export(weights)), _SAG_COUNT, seed, ("Sag",))
    return weights, {"sags_reported": score.trial_count - len(score.misses)}
