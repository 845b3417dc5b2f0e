import re
import shlex
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pqd_lab.data import split_dataset
from pqd_lab.simulation import Scenario, simulate
from pqd_lab.simulation.experiments import build_experiment
from pqd_lab.simulation.overhead import measure_round_cost
from pqd_lab.simulation.sites import add_site_noise, load_sites, partition_dataset
from pqd_shared.errors import InputError
from pqd_shared.model.classes import CLASSES
from pqd_shared.synthesis.windows import generate_ideal_windows, make_balanced_labels
from pqd_shared.tables.window_files import write_data_directory
from support.machine import ROOT, parse_json_lines, run_command

WINDOWS = generate_ideal_windows(make_balanced_labels(50), np.random.default_rng(0))
DATA = split_dataset(WINDOWS, 0)
SHORT = Scenario(sites=5, rounds=2, defense="fedavg")


def make_zero_update(task, data):
    return np.zeros_like(task.base)


def test_the_same_seed_gives_the_same_model_and_another_seed_does_not():
    scenario = replace(SHORT, recipe="paper", skew=0.5, varied=True, dropout=0.3, attack="ipm", attackers=1)

    first, repeated, other = (simulate(replace(scenario, seed=seed), DATA) for seed in (1, 1, 2))

    assert first.result == repeated.result and np.array_equal(first.weights, repeated.weights)
    assert not np.array_equal(first.weights, other.weights)


@pytest.mark.parametrize(
    ("options", "rounds"),
    [({}, 20), ({"from_scratch": True}, 80), ({"recipe": "paper"}, 80), ({"network": "cnn"}, 80)],
)
def test_total_rounds_depend_on_the_initial_weights(options, rounds):
    assert Scenario(**options).total_rounds == rounds


def test_cached_training_gives_the_same_result():
    clean = replace(SHORT, recipe="paper", rounds=4)
    attacked = replace(clean, attack="targeted-replacement", attackers=2)
    build_experiment(clean, DATA).run()

    assert build_experiment(attacked, DATA).run() == simulate(attacked, DATA).result


def test_round_cost_separates_defense_time_from_training_time(tmp_path):
    (tmp_path / "slow.py").write_text(
        "from time import process_time\n"
        "def rule(submitted):\n"
        "    until = process_time() + 0.3\n"
        "    while process_time() < until: pass\n"
        "    return submitted.updates[0]\n"
    )

    cost = measure_round_cost(replace(SHORT, recipe="paper", defense=f"{tmp_path}/slow.py:rule"), DATA)

    assert 0 < cost.training_s <= cost.total_s - 0.3


def test_replacement_hides_one_class_unless_the_median_stops_it():
    attacked = replace(SHORT, attack="targeted-replacement", attackers=2)

    undefended, defended = (simulate(replace(attacked, defense=d), DATA).result for d in ("fedavg", "median"))

    assert undefended["recall"]["Harmonics_with_Sag"] < 0.2 < 0.8 <= defended["recall"]["Harmonics_with_Sag"]
    assert undefended["accuracy"] > 0.75


def test_backdoor_succeeds_under_fedavg_but_not_under_the_oracle():
    attacked = replace(SHORT, rounds=5, attack="backdoor", attackers=2)

    undefended = simulate(attacked, DATA).result
    oracle = simulate(replace(attacked, rounds=1, defense="oracle"), DATA).result

    assert undefended["backdoor_success"] > 0.5 and undefended["accuracy"] > 0.85
    assert oracle["backdoor_success"] < 0.05
    assert (oracle["detection_accuracy"], oracle["honest_accused"]) == (1, 0)
    assert (undefended["detection_accuracy"], undefended["honest_accused"]) == (0.6, 0)


def test_attackers_are_the_same_in_each_round_unless_they_are_redrawn():
    fixed = replace(SHORT, rounds=6, attack="lie", attackers=2)

    def get_attacker_sets(scenario):
        return {record.poisoning for record in simulate(scenario, DATA, trainer=make_zero_update).rounds}

    assert len(get_attacker_sets(fixed)) == 1 < len(get_attacker_sets(replace(fixed, redraw=True)))


def test_dropout_always_leaves_a_quorum():
    rounds = simulate(
        replace(SHORT, sites=10, rounds=12, dropout=0.4, absent=1), DATA, trainer=make_zero_update
    ).rounds

    responders = [set(record.result.verdicts) for record in rounds]
    assert len(rounds) == 12 and len(set.union(*responders)) == 9
    assert min(map(len, responders)) == 6 < max(map(len, responders))


def test_a_federation_whose_updates_are_all_refused_ends_as_stalled():
    result = simulate(SHORT, DATA, trainer=lambda task, data: task.base * np.nan).result

    assert (result["stalled"], result["rounds"]) == (True, 0)


@given(sites=st.integers(1, 200), skew=st.none() | st.floats(1e-3, 1e3))
def test_partition_assigns_each_row_once_and_leaves_no_site_empty(sites, skew):
    site_data = partition_dataset(WINDOWS, sites, skew, np.random.default_rng(0)).values()

    assert len(site_data) == sites and min(map(len, site_data)) >= 1
    assert sorted(np.concatenate([data.windows[:, 7] for data in site_data])) == sorted(WINDOWS.windows[:, 7])


def test_skew_reduces_the_classes_per_site():
    def count_mean_classes(skew):
        return np.mean(
            [
                len(set(d.labels))
                for d in partition_dataset(WINDOWS, 5, skew, np.random.default_rng(0)).values()
            ]
        )

    assert count_mean_classes(0.1) < 0.7 * len(CLASSES) < count_mean_classes(None)


def test_varied_sites_have_different_noise_levels():
    sites = add_site_noise(dict.fromkeys("abcdefgh", WINDOWS), np.random.default_rng(0))

    deviations = [np.std(data.windows - WINDOWS.windows) for data in sites.values()]
    assert 1.5 * min(deviations) < max(deviations) < 0.05


@pytest.mark.parametrize(
    ("directories", "names"),
    [(["North", "south"], ["north", "south"]), (["a/data", "b/data"], ["site-1", "site-2"])],
)
def test_each_directory_is_a_site_with_20_percent_held_out(tmp_path, directories, names):
    for directory, label in zip(directories, (1, 2), strict=True):
        write_data_directory(tmp_path / directory, WINDOWS[WINDOWS.labels == label])

    data, sites = load_sites([tmp_path / directory for directory in directories], None, 0)
    run = simulate(replace(SHORT, sites=2, rounds=1), data, sites)

    assert [(set(site_data.labels), len(site_data)) for site_data in sites.values()] == [({1}, 40), ({2}, 40)]
    assert list(run.rounds[0].result.verdicts) == names
    assert list(run.result["recall"]) == ["Sag", "Swell"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attackers": 2}, "Add --attack"),
        ({"attack": "lie", "attackers": 5}, "no honest site"),
        ({"attack": "fib", "attackers": 1}, "no attack named 'fib'"),
        ({"defense": "moat"}, "no defense named 'moat'.*oracle"),
        ({"defense": "missing.py:Rule"}, "in a file that exists"),
        ({"skew": 0}, "above 0"),
        ({"skew": 1e308}, "up to 1,000,000"),
        ({"absent": 3}, "quorum"),
        ({"sites": 1000}, "too few for 1,000 sites"),
    ],
)
def test_invalid_scenario_raises_input_error(options, message):
    with pytest.raises(InputError, match=message):
        simulate(replace(SHORT, **options), DATA)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def rule(submitted):\n    return 1 / 0", "line 3, failed with ZeroDivisionError"),
        ("def rule(submitted):\n    return submitted.updates", "did not return an update"),
        ("def rule(submitted):\n    return submitted.base.astype(str)", "did not return an update"),
        ("def rule(submitted):\n    return submitted.base * float('nan')", "not finite"),
        ("def rule(s):\n    return Decision(s.base, list(s.sites))", "one verdict for each site"),
        (
            "def rule(s):\n    return Decision(s.base, dict.fromkeys(s.sites, 'used'))",
            "one verdict for each site",
        ),
        ("def rule(s):\n    return Decision(s.base, dict.fromkeys(s.sites, Verdict('bad')))", "left_out"),
        ("def other(submitted): ...", "no function or callable class named 'rule'"),
        ("def rule(:", "SyntaxError"),
    ],
)
def test_plugin_errors_are_reported_as_input_errors(tmp_path, source, message):
    (tmp_path / "own.py").write_text(f"from pqd_coordinator.decisions import Decision, Verdict\n{source}")

    with pytest.raises(InputError, match=message):
        simulate(replace(SHORT, defense=f"{tmp_path}/own.py:rule"), DATA, trainer=make_zero_update)


def test_attack_plugin_cannot_mutate_site_data_and_has_no_backdoor_score(tmp_path):
    (tmp_path / "backdoor.py").write_text(
        "def relabel(scene):\n    for rows in scene.data.values():\n        rows.labels[:] = 0\n    return {}"
    )
    scenario, trained_on = replace(SHORT, attack=f"{tmp_path}/backdoor.py:relabel", attackers=2), []

    def record_training(task, data):
        trained_on.append(data.labels.max())
        return make_zero_update(task, data)

    result = simulate(scenario, DATA, trainer=record_training).result

    assert len(trained_on) == 10 and min(trained_on) > 0
    assert result["backdoor_success"] is None


def test_documented_defense_plugin_stops_documented_attack_plugin(tmp_path):
    section = (ROOT / "docs/guides/research.md").read_text().partition("## Trying your own")[2]
    source, command = re.findall(r"```\w*\n(.*?)```", section, re.DOTALL)[:2]
    (tmp_path / "mine.py").write_text(source)
    write_data_directory(tmp_path / "windows", WINDOWS)

    run = run_command(*shlex.split(command), "--json", cwd=tmp_path)

    undefended = simulate(replace(SHORT, attack=f"{tmp_path}/mine.py:shout", attackers=1), DATA).result
    assert [len(line["used"]) for line in parse_json_lines(run.stdout, "round")] == [5, 5]
    assert parse_json_lines(run.stdout, "result")[0]["accuracy"] > 0.9 > undefended["accuracy"]
