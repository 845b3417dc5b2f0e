"""The committed graphs against the torch definitions. After a change, run `pqd-lab export-graphs NAME`."""

import sys

import numpy as np
import pytest
import torch

from pqd_shared.errors import InputError
from pqd_shared.learning.backends import INITIAL_WEIGHTS_FILE, load_backend, require_backend
from pqd_shared.learning.batches import Batch, BatchComposition, iter_field_batches
from pqd_shared.learning.model import Model, TorchBackend
from pqd_shared.model.registry import list_network_names, load_network
from pqd_shared.synthesis.windows import generate_windows, make_balanced_labels

NETWORKS = [load_network(name) for name in list_network_names()]
EXPORTED_NAMES = [network.name for network in NETWORKS if network.has_training_graphs]
DATA = generate_windows(make_balanced_labels(5), np.random.default_rng(0))


def assert_close(actual, expected):
    """Assert agreement to 1e-4 of the largest expected magnitude."""
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max(), rtol=0, equal_nan=False)


@pytest.fixture(params=["random", "pretrained"])
def weights(request, name):
    if request.param == "pretrained":
        return load_network(name).load_pretrained_weights()
    return TorchBackend(name).create_random_weights(1)


def test_every_pretrained_network_trains_without_torch():
    assert [network.name for network in NETWORKS if network.has_pretrained_weights] == EXPORTED_NAMES


@pytest.mark.parametrize("name", EXPORTED_NAMES)
@pytest.mark.parametrize(
    "composition", [BatchComposition(46, 12, 6), BatchComposition(5, 0, 0), BatchComposition(0, 0, 1)]
)
def test_loss_gradient_agrees_with_torch(name, weights, composition):
    (batch,) = iter_field_batches(DATA, composition, 1, np.random.default_rng(1))
    # Wrong labels and large margins keep a trained model's gradient far above rounding error.
    batch = Batch(
        batch.windows,
        np.roll(batch.labels, 1),
        batch.log_prior,
        batch.margins + 100 * (not composition.local),
    )

    gradient = load_backend(name).compute_loss_gradient(weights, batch)

    assert_close(gradient, TorchBackend(name).compute_loss_gradient(weights, batch))


@pytest.mark.parametrize("name", EXPORTED_NAMES)
def test_scores_and_input_gradient_agree_with_torch(name, weights):
    backend, reference = load_backend(name), TorchBackend(name)
    windows = DATA.windows + np.random.default_rng(2).normal(0, 0.01, DATA.windows.shape)

    for actual, expected in zip(
        backend.compute_scores(weights, windows), reference.compute_scores(weights, windows), strict=True
    ):
        assert_close(actual, expected)
    assert_close(
        backend.compute_input_gradient(weights, windows), reference.compute_input_gradient(weights, windows)
    )


@pytest.mark.parametrize("name", EXPORTED_NAMES)
def test_gradients_of_an_all_zero_window_are_finite(name, weights):
    backend, batch = load_backend(name), Batch.from_dataset(DATA[:1])
    zeros = Batch(np.zeros_like(batch.windows), batch.labels, batch.log_prior, batch.margins)

    assert np.isfinite(backend.compute_loss_gradient(weights, zeros)).all()
    assert np.isfinite(backend.compute_input_gradient(weights, zeros.windows)).all()


@pytest.mark.parametrize("name", EXPORTED_NAMES)
def test_random_weights_are_seeded_draws_of_the_torch_initializer(name):
    network, backend, expected = load_network(name), load_backend(name), Model(name).get_weights()

    weights = backend.create_random_weights(1)

    np.testing.assert_allclose(np.load(network.graph_directory / INITIAL_WEIGHTS_FILE), expected, atol=1e-6)
    assert np.array_equal(weights, backend.create_random_weights(1))
    assert not np.array_equal(weights, backend.create_random_weights(2))
    for layer in network.layers:
        np.testing.assert_allclose(np.sort(weights[layer.span]), np.sort(expected[layer.span]), atol=1e-6)


def test_loss_is_mean_cross_entropy_plus_weighted_margin_loss():
    model = Model(EXPORTED_NAMES[0])
    (batch,) = iter_field_batches(DATA, BatchComposition(6, 2, 3), 1, np.random.default_rng(1))
    logits = model(torch.tensor(batch.windows))
    healthy = logits[8:].softmax(dim=1)[:, 0]

    expected = torch.nn.functional.cross_entropy(
        logits[:8] + torch.tensor(batch.log_prior), torch.tensor(batch.labels)
    )
    expected += 0.03 * torch.nn.functional.softplus(healthy.logit() + torch.tensor(batch.margins)).mean()

    assert model.compute_loss(batch).item() == pytest.approx(expected.item(), rel=1e-5)


def test_a_paper_network_without_torch_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)

    require_backend(load_network(EXPORTED_NAMES[0]))
    with pytest.raises(InputError, match=r"'cnn-lstm' needs torch.*\[lab\]"):
        require_backend(load_network("cnn-lstm"))
