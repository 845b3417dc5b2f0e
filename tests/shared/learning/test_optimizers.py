import numpy as np
import pytest
import torch

from pqd_shared.learning.optimizers import Adam, Muon, limit_norms
from pqd_shared.model.registry import Layer, Network


@pytest.mark.parametrize("beta_2", [0.999, 0.98])
def test_adam_takes_the_same_steps_as_torch(beta_2):
    actual, expected = np.ones(100, np.float32), torch.ones(100)
    adam, reference = Adam(actual, beta_2), torch.optim.Adam([expected], 0.01, betas=(0.9, beta_2))
    scales = np.logspace(-9, 2, 100, dtype=np.float32)  # The smallest are below epsilon.

    for gradient in scales * np.random.default_rng(0).standard_normal((20, 100), np.float32):
        adam.apply_gradient(gradient, 0.01)
        expected.grad = torch.from_numpy(gradient)
        reference.step()

    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("shape", [(4, 16), (16, 4)])
def test_muon_equalizes_singular_values_and_leaves_the_output_layer_to_adam(shape):
    layers = Layer("hidden", shape, slice(0, 64), 0), Layer("output", (2, 2), slice(64, 68), 0)
    weights, hidden_gradient = np.zeros(68), np.zeros(shape)
    np.fill_diagonal(hidden_gradient, [10, 5, 1, 0.5])
    gradient = np.concatenate([hidden_gradient.ravel(), np.ones(4)])

    Muon(Network("test", "", layers, b""), weights).apply_gradient(gradient, 0.25)

    steps = weights[:64].reshape(shape).diagonal()
    assert ((steps > -1.3) & (steps < -0.6)).all()
    assert not weights[64:].any()
    assert gradient.tolist() == [0] * 64 + [1] * 4


def test_limit_norms_scales_only_rows_over_the_limit():
    rows = np.array([[3.0, 4.0], [0.3, 0.4], [0.0, 0.0]])

    limit_norms(rows, 1)

    np.testing.assert_allclose(rows, [[0.6, 0.8], [0.3, 0.4], [0, 0]])
