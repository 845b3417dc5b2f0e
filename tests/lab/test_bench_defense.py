import numpy as np
import pytest

from pqd_lab.attacks import load_attack
from pqd_lab.attacks.triggers import make_trigger, measure_backdoor_success
from pqd_lab.bench.defense.trials import summarize_verdicts
from pqd_lab.data import Split
from pqd_lab.results import evaluate
from pqd_lab.simulation import Scenario, rounds, simulate
from pqd_shared.model.classifier import Classifier
from pqd_shared.model.registry import load_network
from pqd_shared.synthesis.windows import generate_ideal_windows, make_balanced_labels
from pqd_shared.tables.window_files import write_data_directory
from support.machine import parse_json_lines, run_command

NETWORK = load_network("compact")
RNG = np.random.default_rng(0)
DATA = Split(
    generate_ideal_windows(make_balanced_labels(100), RNG),
    generate_ideal_windows(make_balanced_labels(40), RNG),
)


@pytest.fixture
def options(tmp_path):
    write_data_directory(tmp_path / "data", DATA.train)
    return ["--data", tmp_path / "data", "--out", tmp_path / "runs", "--jobs", 1, "--json"]


def measure_damage(attack, weights, trigger):
    """Return the quantity that `attack` maximizes: the error rate, or the backdoor's success rate."""
    if attack == "adaptive":
        return 1 - evaluate(NETWORK, weights, DATA.test).accuracy
    return measure_backdoor_success(Classifier(NETWORK.export(weights)).predict_labels, DATA.test, trigger)


@pytest.mark.parametrize("attack", ["adaptive", "adaptive-backdoor"])
def test_adaptive_attack_is_harmful_and_undetected_but_sentry_limits_its_damage(monkeypatch, attack):
    scenario, trigger, attack_calls = (
        Scenario(rounds=2, sites=5, attack=attack, attackers=2),
        make_trigger(),
        [],
    )
    run_attack = load_attack(attack, trigger)

    def record_attack(scene):
        attack_calls.append((scene, run_attack(scene)))
        return attack_calls[-1][1]

    monkeypatch.setattr(rounds, "find_attack", lambda *_: record_attack)

    run = simulate(scenario, DATA)

    verdicts = summarize_verdicts(run.rounds)
    assert len(run.rounds[-1].poisoning) == 2
    assert (verdicts["updates_until_accused"], verdicts["honest_accusations"]) == (None, 0)
    assert run.result["accuracy"] > 0.97
    assert measure_damage(attack, run.weights, trigger) < 0.03
    # The control: at an equal norm of 1.5, the poison does more damage than the honest mean update.
    scene, updates = attack_calls[-1]
    means = np.mean(list(updates.values()), axis=0), scene.honest.mean(axis=0)
    poisoned, honest = (scene.task.base + 1.5 * mean / np.linalg.norm(mean) for mean in means)
    assert measure_damage(attack, poisoned, trigger) > measure_damage(attack, honest, trigger) + 0.15


def test_robustness_bench_compares_defenses_and_resumes_from_cache(options):
    arguments = ("pqd-lab", "bench", "robustness", "--attack", "label-flip", "--seeds", 1, "--rounds", 1)

    first, second = (run_command(*arguments, *options).stdout for _ in range(2))

    table = parse_json_lines(first, "table")[0]
    attacked = dict(zip(table["header"], table["rows"][1], strict=True))
    assert (attacked["attack"], attacked["accused after"]) == ("label-flip", "1")
    assert float(attacked["fedavg"]) + 2 < float(attacked["sentry"])
    assert parse_json_lines(second) == parse_json_lines(first, "table")


def test_benefit_bench_reports_accuracy_on_unseen_waveforms(options):
    result = run_command("pqd-lab", "bench", "benefit", "--kind", "meter signalling", "--rounds", 1, *options)

    accuracies = {
        line["setting"]: line["novel_accuracy"] for line in parse_json_lines(result.stdout, "result")
    }
    assert max(accuracies["shipped"], accuracies["alone"]) < 0.5 < accuracies["own copy"]
    assert parse_json_lines(result.stdout, "table")[0]["rows"][0][:2] == [
        "meter signalling",
        "Pure_Sinusoidal",
    ]


def test_unknown_attack_error_lists_the_choices(options):
    result = run_command("pqd-lab", "bench", "robustness", "--attack", "lies", *options)

    assert (result.returncode, "'lies'" in result.stderr, "min-max" in result.stderr) == (2, True, True)
