"""Each check alone, on real updates. `pqd-lab bench robustness` runs whole federations."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from pqd_agent.learning.training_data import SiteData
from pqd_coordinator.aggregation.validation import evaluate_model, get_rejection_reason
from pqd_coordinator.decisions import Submissions
from pqd_coordinator.defenses.sentry import run_sentry
from pqd_coordinator.defenses.sentry.backdoor import (
    SAFE_LOG_ODDS,
    add_triggers,
    find_triggers,
    measure_trigger_levels,
)
from pqd_coordinator.defenses.sentry.context import (
    STRONG_ANOMALY_SCORE,
    WEAK_ANOMALY_SCORE,
    Anomaly,
    RoundContext,
)
from pqd_coordinator.defenses.sentry.merge import merge_updates
from pqd_coordinator.defenses.sentry.reputation import update_scores
from pqd_coordinator.defenses.sentry.validation_loss import check_validation_loss
from pqd_lab.attacks import load_poisoner
from pqd_lab.attacks.triggers import make_trigger
from pqd_shared.arrays import Dataset
from pqd_shared.learning.local import run_local_training
from pqd_shared.learning.task import Task
from pqd_shared.model.classes import CLASSES
from pqd_shared.model.classifier import Classifier
from pqd_shared.model.registry import DEFAULT_NETWORK, load_network
from pqd_shared.synthesis.windows import generate_ideal_windows, make_balanced_labels

NETWORK = load_network(DEFAULT_NETWORK)
BASE = NETWORK.load_pretrained_weights()


def train_update(trainer, site):
    data = generate_ideal_windows(make_balanced_labels(30), np.random.default_rng(site))
    return trainer(Task(NETWORK.name, BASE, "field", False, 1, 0.2, site), data)


@cache
def get_honest_updates():
    return np.stack([train_update(run_local_training, site) for site in range(10)])


def build_submissions(*parts, **options):
    updates = np.vstack(parts).astype(np.float32)
    sites = tuple(f"mg{index}" for index in range(len(updates)))
    return Submissions(NETWORK, BASE, sites, updates, np.full(len(sites), 500), **options)


def get_standings(decision):
    return [verdict.standing for verdict in decision.verdicts.values()]


def test_honest_sites_are_all_used():
    decision = run_sentry(build_submissions(get_honest_updates()))

    assert get_standings(decision) == ["used"] * 10
    mean = get_honest_updates().mean(axis=0)
    assert np.linalg.norm(decision.update - mean) < 0.05 * np.linalg.norm(mean)


def test_the_trigger_search_leaves_the_pretrained_model_below_the_safe_level():
    """Otherwise `SAFE_LOG_ODDS` needs calibrating for new pretrained weights."""
    context = RoundContext(build_submissions(np.zeros((1, len(BASE)))))
    triggers = find_triggers(context, find_triggers(context, []).tolist())

    levels = measure_trigger_levels(context, 0, add_triggers(context, triggers))

    assert SAFE_LOG_ODDS - 12 < levels.max() < SAFE_LOG_ODDS - 2


@pytest.mark.parametrize("sites", [1, 2, 3])
def test_small_honest_federation_learns(sites):
    decision = run_sentry(build_submissions(get_honest_updates()[:sites]))

    assert get_standings(decision) == ["used"] * sites
    assert np.linalg.norm(decision.update) > 0.5 * np.linalg.norm(get_honest_updates()[:sites].mean(axis=0))


@pytest.mark.parametrize("seed", [7, 15, 16, 49])  # Unscaled, each fails the loss check or validation.
def test_single_site_correction_is_published_at_the_highest_learning_rate(seed):
    angle = np.arange(100) * 2 * np.pi / 100
    windows = np.tile(0.45 * np.sin(angle) + 0.055 * np.sin(5 * angle), (10, 1)).astype(np.float32)
    corrections = Dataset(windows, np.full(10, CLASSES.index("Sag_with_Harmonics")))
    data = SiteData(corrections=corrections).sample_training_set(seed)
    update = run_local_training(Task(NETWORK.name, BASE, "field", False, 1, 0, seed), data)
    submissions = build_submissions(update, seed=seed)

    decision = run_sentry(submissions)

    weights = BASE + decision.update
    assert get_standings(decision) == ["used"]
    assert list(check_validation_loss(RoundContext(submissions))) == []
    assert get_rejection_reason(evaluate_model(NETWORK, weights), evaluate_model(NETWORK, BASE)) is None
    assert np.array_equal(Classifier(NETWORK.export(weights)).predict_labels(windows), corrections.labels)


@pytest.mark.parametrize(("site_count", "absent"), [(3, 0), (2, 1), (1, 2), (10, 0)])
def test_merge_is_not_scaled_for_three_or_more_participants(site_count, absent):
    assert RoundContext(build_submissions(np.ones((site_count, len(BASE))), absent=absent)).merge_scale == 1


@pytest.mark.parametrize("others", [0, 1, 2, 6])
def test_label_flipping_site_is_accused_at_any_federation_size(others):
    decision = run_sentry(
        build_submissions(train_update(load_poisoner("label-flip"), 20), get_honest_updates()[:others])
    )

    assert get_standings(decision) == ["accused"] + ["used"] * others
    assert "known waveforms wrong" in decision.verdicts["mg0"].reason
    assert others or not decision.update.any()


def test_attackers_are_accused_when_absences_make_them_the_majority():
    poison = [train_update(load_poisoner("label-flip"), 20 + site) for site in range(4)]

    decision = run_sentry(build_submissions(poison, get_honest_updates()[:3], absent=3))

    assert get_standings(decision) == ["accused"] * 4 + ["used"] * 3


@pytest.mark.parametrize("kind", ["tone", "chirp"])
def test_backdoor_update_is_excluded(kind):
    poison = [train_update(load_poisoner("backdoor", make_trigger(kind)), 20 + site) for site in range(2)]

    decision = run_sentry(build_submissions(poison, get_honest_updates()[:4]))

    assert [standing == "used" for standing in get_standings(decision)] == [False] * 2 + [True] * 4


def test_opposing_updates_are_left_out():
    decision = run_sentry(
        build_submissions([-get_honest_updates()[:6].mean(axis=0)] * 4, get_honest_updates()[:6])
    )

    assert get_standings(decision) == ["left_out"] * 4 + ["used"] * 6
    assert "undoes" in decision.verdicts["mg0"].reason


def test_derived_update_is_left_out():
    decision = run_sentry(build_submissions(get_honest_updates()[:9].mean(axis=0), get_honest_updates()[:9]))

    assert get_standings(decision) == ["left_out"] + ["used"] * 9
    assert "made from the other sites" in decision.verdicts["mg0"].reason


def test_only_oversized_duplicates_are_left_out():
    oversized = run_sentry(build_submissions([1.4 * get_honest_updates()[9]] * 2, get_honest_updates()[:4]))
    mimicked = run_sentry(build_submissions([get_honest_updates()[0]] * 2, get_honest_updates()[:4]))

    assert get_standings(oversized) == ["left_out"] * 2 + ["used"] * 4
    assert get_standings(mimicked) == ["used"] * 6


def test_duplicates_norm_and_sample_count_add_no_weight():
    plain = build_submissions(get_honest_updates()[:5])
    duplicated = build_submissions([get_honest_updates()[0]] * 4, get_honest_updates()[1:5])
    duplicated = replace(duplicated, samples=np.array([10**9] * 4 + [1] * 4))
    scaled = build_submissions(1000 * get_honest_updates()[0], get_honest_updates()[1:5])

    expected, from_duplicates, from_scaled = (
        merge_updates(RoundContext(s), np.ones(len(s.sites), bool)) for s in (plain, duplicated, scaled)
    )

    assert np.linalg.norm(from_duplicates - expected) < 0.05 * np.linalg.norm(expected)
    assert np.linalg.norm(from_scaled - expected) < 0.25 * np.linalg.norm(expected)


@pytest.mark.parametrize("value", [0, 1e-30, 99])
def test_degenerate_updates_give_a_finite_update_and_serializable_memory(value):
    decision = run_sentry(build_submissions(np.full((3, len(BASE)), value)))

    assert np.isfinite(decision.update).all()
    assert json.loads(json.dumps(decision.memory, allow_nan=False)) == decision.memory


def simulate_scores(scores):
    suspects, standings = {}, []
    for score in scores:
        verdicts, suspects = update_scores(["mg1"], [Anomaly(0, "Why.", score)] * bool(score), suspects)
        suspects = json.loads(json.dumps(suspects))  # As across a restart.
        standings.append(verdicts["mg1"].standing)
    return standings, suspects


def test_second_consecutive_anomaly_accuses():
    assert simulate_scores([1, 0, 0, 0, 0, 1, 1])[0] == ["left_out", *["used"] * 4, "left_out", "accused"]


def test_suspicion_decays_to_zero():
    standings, suspects = simulate_scores([STRONG_ANOMALY_SCORE] + [0] * 20)

    assert standings[:5] == ["accused", "accused", "left_out", "left_out", "used"]
    assert suspects == {}


def test_weak_anomalies_never_accuse():
    assert set(simulate_scores([WEAK_ANOMALY_SCORE] * 100)[0]) == {"left_out"}


def test_absence_does_not_lower_suspicion():
    _, suspects = simulate_scores([STRONG_ANOMALY_SCORE])

    assert update_scores(["mg2"], [], suspects)[1] == suspects
