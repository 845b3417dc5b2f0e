import numpy as np

from pqd_lab.pretraining import pretrain_weights
from pqd_shared.model.classifier import Classifier
from pqd_shared.model.registry import load_network
from pqd_shared.synthesis.windows import generate_windows

RNG = np.random.default_rng(0)
GENERATED = generate_windows(RNG.integers(17, size=1000), RNG)


def test_short_pretraining_learns_from_generated_windows():
    weights = pretrain_weights("compact", 0, lambda _: None, steps=120)

    labels = Classifier(load_network("compact").export(weights)).predict_labels(GENERATED.windows)
    assert np.mean(labels == GENERATED.labels) > 0.6


def test_resumed_pretraining_starts_from_the_start_weights():
    start = load_network("compact").load_pretrained_weights()

    weights = pretrain_weights("compact", 0, lambda _: None, steps=2, start=start)

    assert 0 < np.abs(weights - start).max() < 0.01
