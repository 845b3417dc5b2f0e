import numpy as np
import pytest

from pqd_shared.learning.model import Model
from pqd_shared.learning.paper import train_paper_round
from pqd_shared.learning.task import Task
from pqd_shared.model.classifier import Classifier
from pqd_shared.model.registry import load_network
from pqd_shared.synthesis.windows import generate_ideal_windows

SIZES = {"cnn": 107_791, "lstm": 61_201, "cnn-lstm": 145_073}
DATA = generate_ideal_windows(np.tile([0, 3], 48), np.random.default_rng(0))


@pytest.mark.parametrize("name", SIZES)
def test_each_network_has_the_papers_number_of_weights(name):
    assert load_network(name).size == pytest.approx(SIZES[name], rel=0.03)


@pytest.mark.parametrize("name", SIZES)
def test_paper_round_increases_the_likelihood_of_the_labels(name):
    base = Model(name, 1).get_weights()

    update = train_paper_round(Task(name, base, "paper", True, 1, 0, 0), DATA)

    def compute_likelihood(weights):
        probabilities = Classifier(load_network(name).export(weights)).predict_probabilities(DATA.windows)
        return probabilities[np.arange(len(DATA)), DATA.labels].mean()

    assert compute_likelihood(base + update) > 2 * compute_likelihood(base)
