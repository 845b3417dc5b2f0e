import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import multilabel_confusion_matrix, precision_recall_fscore_support

from pqd_shared.model.metrics import compute_metrics


@given(st.lists(st.tuples(st.integers(0, 16), st.integers(0, 16)), min_size=1, max_size=200))
def test_the_macro_averages_agree_with_scikit_learn(pairs):
    truth, predicted = np.array(pairs).T
    tested = np.unique(truth)

    metrics = compute_metrics(truth, predicted)

    expected = precision_recall_fscore_support(
        truth, predicted, labels=tested, average="macro", zero_division=0
    )
    assert (metrics.precision, metrics.macro_recall, metrics.f1) == pytest.approx(expected[:3])
    true_negatives, false_positives = multilabel_confusion_matrix(truth, predicted, labels=tested)[:, 0].T
    assert metrics.false_alarm == pytest.approx(
        np.mean(false_positives / np.maximum(true_negatives + false_positives, 1))
    )
    assert metrics.hd == pytest.approx(np.mean(truth == predicted) - metrics.false_alarm)


def test_false_alarms_and_misses_are_counted_separately():
    metrics = compute_metrics(np.array([0, 0, 0, 0, 1, 2]), np.array([0, 0, 0, 5, 0, 1]))

    assert (metrics.healthy_called_disturbed, metrics.disturbed_called_healthy) == (0.25, 0.5)
    assert metrics.recall == {"Pure_Sinusoidal": 0.75, "Sag": 0, "Swell": 0}
