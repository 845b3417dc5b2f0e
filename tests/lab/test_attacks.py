import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from pqd_lab.attacks import ATTACK_NAMES, POISONER_NAMES, load_attack, load_poisoner
from pqd_lab.attacks.outlier_relabel import relabel_outliers
from pqd_lab.attacks.scene import Scene
from pqd_lab.attacks.triggers import TRIGGER_KINDS, TRIGGER_NORM, make_trigger
from pqd_shared.arrays import Dataset
from pqd_shared.learning.local import run_local_training
from pqd_shared.learning.task import Task
from pqd_shared.model.classes import HEALTHY
from pqd_shared.model.registry import load_network
from pqd_shared.synthesis.windows import generate_windows, make_balanced_labels

DATA = generate_windows(make_balanced_labels(4), np.random.default_rng(0))
BASE = load_network("compact").load_pretrained_weights()


def build_scene(honest, recipe="paper", round_number=20, attackers=("a", "b")):
    tasks = {
        site: Task("compact", BASE, recipe, False, round_number, 0.5, seed)
        for seed, site in enumerate(attackers)
    }
    return Scene(tasks, dict.fromkeys(tasks, DATA), honest, share=0.4, rounds=20)


def generate_updates(sites, seed=0, weights=200):
    rng = np.random.default_rng(seed)
    return (rng.standard_normal((sites, weights)) * rng.uniform(0.1, 2, (sites, 1)) + 0.5).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "reduce"),
    [
        ("min-max", lambda distances: distances.max(axis=1)),
        ("min-sum", lambda distances: distances.sum(axis=1)),
    ],
)
@given(sites=st.integers(2, 30), seed=st.integers(0, 2**32 - 1))
def test_min_max_and_min_sum_reach_their_distance_limits(name, reduce, sites, seed):
    honest = generate_updates(sites, seed)
    mean, limit = honest.mean(axis=0), reduce(cdist(honest, honest, "sqeuclidean")).max()

    update = load_attack(name)(build_scene(honest))["a"]

    at_limit, beyond = reduce(cdist([update, mean + 1.01 * (update - mean)], honest, "sqeuclidean"))
    assert at_limit == pytest.approx(limit, rel=1e-4)
    assert beyond > limit


# The adaptive attacks send nothing that `sentry` would catch, so test_bench_defense.py runs them in full.
@pytest.mark.parametrize("recipe", ["paper", "field"])
@pytest.mark.parametrize("name", [name for name in ATTACK_NAMES if not name.startswith("adaptive")])
def test_attack_sends_finite_update_that_differs_from_honest_training(name, recipe):
    scene = build_scene(0.01 * generate_updates(3, weights=len(BASE)), recipe, attackers=["a"])

    update = load_attack(name)(scene)["a"]

    assert update.shape == BASE.shape and np.isfinite(update).all()
    assert not np.allclose(update, run_local_training(scene.task, DATA))


@pytest.mark.parametrize("name", ATTACK_NAMES)
def test_every_attack_runs_from_a_site_that_holds_one_healthy_window(name):
    scene = replace(build_scene(None, attackers=["a"]), data={"a": DATA[DATA.labels == HEALTHY][:1]})

    updates = load_attack(name)(scene)

    assert updates or name.startswith("adaptive")  # These send nothing that `sentry` would reject.
    assert all(np.isfinite(update).all() for update in updates.values())


def test_lie_is_mean_minus_one_and_a_half_standard_deviations():
    assert load_attack("lie")(build_scene(np.array([[1.0, 4], [3, 4]])))["b"].tolist() == [0.5, 4]


def test_statopt_opposes_the_mean_in_every_weight():
    honest = generate_updates(6)

    assert np.all(load_attack("statopt")(build_scene(honest))["a"] * honest.mean(axis=0) < 0)


def test_ipm_reverses_the_mean_with_copies_that_differ():
    honest = generate_updates(6)

    first, second = load_attack("ipm")(build_scene(honest)).values()

    assert (0.4 * first + 0.6 * honest.mean(axis=0)) @ honest.mean(axis=0) < 0
    assert not np.allclose(first, second)


def test_mimic_copies_the_outlying_update():
    honest = generate_updates(6)
    honest[4] += 10

    assert np.array_equal(load_attack("mimic")(build_scene(honest))["a"], honest[4])


def test_blind_attackers_craft_from_their_own_training():
    blind = build_scene(None)

    update = load_attack("mimic")(blind)["a"]

    assert any(np.array_equal(update, honest) for honest in blind.train(run_local_training).values())


@pytest.mark.parametrize(
    ("name", "active", "inactive"),
    [("targeted-replacement", [16], [1, 15]), ("on-off", [9, 20], [4, 5, 11, 18])],
)
def test_scheduled_attacks_poison_only_their_active_rounds(name, active, inactive):
    attacked_rounds = [
        n for n in active + inactive if load_attack(name)(build_scene(None, round_number=n, attackers=["a"]))
    ]

    assert attacked_rounds == active


def test_outlier_relabel_keeps_only_the_farthest_cluster_and_calls_it_healthy():
    levels = np.repeat([0.0, 1, 2, 9], 5).astype(np.float32)

    outliers = relabel_outliers(Dataset(np.tile(levels[:, None], 100), np.full(20, 3)))

    assert outliers.windows[:, 0].tolist() == [9] * 5
    assert outliers.labels.tolist() == [HEALTHY] * 5


@pytest.mark.parametrize("name", POISONER_NAMES)
def test_poisoner_is_picklable(name):
    task, poisoner = build_scene(None).task, load_poisoner(name)

    assert np.array_equal(pickle.loads(pickle.dumps(poisoner))(task, DATA), poisoner(task, DATA))


@pytest.mark.parametrize("kind", TRIGGER_KINDS)
def test_triggers_are_small_and_differ_by_seed(kind):
    triggers = np.stack([make_trigger(kind, seed) for seed in range(5)])

    np.testing.assert_allclose(np.linalg.norm(triggers, axis=1), TRIGGER_NORM, rtol=1e-5)
    assert len(np.unique(triggers, axis=0)) > 1
