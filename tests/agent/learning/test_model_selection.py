"""A site's training data, model validation and personalization."""

import numpy as np
import pytest

from pqd_agent.learning.model_selection import ModelSelector, find_misclassified, get_rejection_reason
from pqd_agent.learning.training_data import SiteData
from pqd_agent.models import load_classifier
from pqd_agent.storage.site_store import SiteStore
from pqd_lab.testing.monitor_trials import score_disturbances
from pqd_lab.testing.stub_classifier import AlwaysHealthy
from pqd_lab.testing.unseen_waveforms import generate_unseen_windows
from pqd_shared.arrays import Dataset
from pqd_shared.model.classes import CLASSES, HEALTHY
from pqd_shared.synthesis.windows import generate_ideal_windows, generate_windows, make_balanced_labels
from pqd_shared.synthesis.windows.patterns import compute_residuals

RNG = np.random.default_rng(0)
LABELLED = generate_ideal_windows(make_balanced_labels(60), RNG)
BASELINE = generate_unseen_windows("inverter ripple", 200, RNG).windows


def to_row_set(data):
    return {window.tobytes() for window in data.windows}


def test_baseline_windows_alone_yield_training_data_for_every_class():
    data = SiteData(baseline_windows=BASELINE).sample_training_set(0)

    assert set(data.labels) == set(range(len(CLASSES)))
    ripple = np.linalg.norm(compute_residuals(data[data.labels == HEALTHY].windows), axis=1)
    assert np.median(ripple) == pytest.approx(
        np.median(np.linalg.norm(compute_residuals(BASELINE), axis=1)), rel=0.1
    )


def test_training_set_oversamples_corrections_and_excludes_held_out_windows():
    corrections = generate_unseen_windows("arcing", 3, RNG)
    site = SiteData(LABELLED, corrections)

    data = site.sample_training_set(0)

    assert np.mean([window.tobytes() in to_row_set(corrections) for window in data.windows]) > 0.25
    assert len(site.held_out) > 50
    assert not to_row_set(site.held_out[site.held_out.labels != HEALTHY]) & to_row_set(data)


def test_revision_changes_with_labels_but_not_with_baseline_windows():
    site = SiteData(LABELLED, baseline_windows=BASELINE[:100])

    assert SiteData(LABELLED, baseline_windows=BASELINE[100:]).revision == site.revision
    assert SiteData(LABELLED, LABELLED[:1], BASELINE[:100]).revision != site.revision
    assert SiteData().revision == ""


def test_only_a_clearly_worse_model_is_rejected():
    good, held_out = load_classifier(), SiteData(LABELLED).held_out

    assert "held-out windows wrong" in get_rejection_reason(AlwaysHealthy(), good, held_out)
    assert get_rejection_reason(good, AlwaysHealthy(), held_out) is None
    assert get_rejection_reason(good, good, held_out) is None


@pytest.mark.parametrize("kind", ["inverter ripple", "arcing"])
def test_personalization_learns_fifty_corrections_without_forgetting(tmp_path, kind):
    rng = np.random.default_rng(1)
    unseen, known = generate_unseen_windows(kind, 500, rng), generate_windows(make_balanced_labels(40), rng)

    def compute_accuracy(data):
        return np.mean(selector.get_classifier().predict_labels(data.windows) == data.labels)

    with SiteStore(tmp_path) as store:
        selector = ModelSelector(store)
        before = compute_accuracy(unseen), compute_accuracy(known)

        selector.on_fine_tuned(
            selector.select_model(SiteData(corrections=generate_unseen_windows(kind, 50, rng)))()
        )

        assert before[0] < 0.5
        assert compute_accuracy(unseen) >= 0.9
        assert compute_accuracy(known) > before[1] - 0.03
        assert score_disturbances(selector.get_classifier(), 5, 0, ("Sag",)).misses == []
        assert ModelSelector(store).in_use.model.fine_tuned

        assert (
            selector.select_model(SiteData(corrections=Dataset.join([]))) is None
        )  # The labels were undone.
        assert compute_accuracy(unseen) == before[0]


def make_supply_cycles(amplitude_pu, count, rng):
    """Cycles of one supply, with 2 % fifth harmonic and a little noise."""
    angle = 2 * np.pi * np.arange(100) / 100 + rng.uniform(0, 2 * np.pi, (count, 1))
    waves = amplitude_pu * (np.sin(angle) + 0.02 * np.sin(5 * angle + 1))
    return (waves + rng.normal(0, 0.002, waves.shape)).astype(np.float32)


@pytest.mark.parametrize(
    ("label", "healthy_count", "baseline_count"), [("Sag", 51, 0), ("Sag", 51, 200), ("Transient", 3, 0)]
)
def test_a_personalized_model_that_fails_on_healthy_cycles_is_rejected(
    tmp_path, label, healthy_count, baseline_count
):
    rng = np.random.default_rng(2)
    healthy, sags, de_energized = (
        make_supply_cycles(pu, count, rng) for pu, count in ((1, healthy_count), (0.6, 27), (0, 93))
    )
    corrections = Dataset(
        np.concatenate([healthy, sags, de_energized]), np.full(healthy_count + 120, CLASSES.index(label))
    )
    data = SiteData(corrections=corrections, baseline_windows=make_supply_cycles(1, baseline_count, rng))

    with SiteStore(tmp_path) as store:
        selector = ModelSelector(store)
        selector.on_fine_tuned(selector.select_model(data)())

        assert (
            np.mean(selector.get_classifier().predict_labels(make_supply_cycles(1, 600, rng)) == HEALTHY)
            > 0.99
        )
        assert not selector.in_use.model.fine_tuned
        assert "personalized model was rejected" in selector.status_message
        assert f"mostly {label}" in selector.status_message
        assert selector.select_model(data) is None  # The same labels are not trained on again.

        selector.select_model(SiteData(corrections=Dataset(sags, np.full(27, CLASSES.index("Sag")))))
        assert selector.status_message == ""


def test_only_a_class_with_a_high_error_rate_is_fine_tuned_on():
    arcing = generate_unseen_windows("arcing", 100, np.random.default_rng(3))
    labelled = Dataset.join([LABELLED, arcing])

    misclassified = find_misclassified(load_classifier(), SiteData(labelled))

    assert to_row_set(misclassified) == to_row_set(labelled[labelled.labels == arcing.labels[0]])
    assert len(find_misclassified(load_classifier(), SiteData(LABELLED))) == 0
