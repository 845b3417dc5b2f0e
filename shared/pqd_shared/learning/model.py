"""A network in torch, with its weights as one flat vector."""

from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from pqd_shared.arrays import Floats, Vector, Windows
from pqd_shared.learning import objectives
from pqd_shared.learning.architectures import ARCHITECTURES
from pqd_shared.learning.batches import Batch


class Model:
    """Every parameter and gradient is a view of one tensor, so loading or stepping is one operation."""

    def __init__(self, network: str, seed: int = 0) -> None:
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.module = ARCHITECTURES[network]()
        self.flat = nn.Parameter(nn.utils.parameters_to_vector(self.module.parameters()).detach())
        self.flat.grad = self._gradient = torch.zeros_like(self.flat)
        start = 0
        for parameter in self.module.parameters():
            span = slice(start, start := start + parameter.numel())
            parameter.data = self.flat.data[span].view_as(parameter)
            parameter.grad = self._gradient[span].view_as(parameter)

    def __call__(self, windows: Tensor) -> Tensor:
        logits: Tensor = self.module(windows)
        return logits

    def compute_loss(self, batch: Batch) -> Tensor:
        inputs = {name: _to_tensor(values) for name, values in batch.to_loss_inputs().items()}
        return objectives.compute_loss(self(inputs.pop("windows")), **inputs)

    def get_weights(self) -> Vector:
        return self.flat.detach().numpy().copy()

    def load_weights(self, weights: Vector) -> None:
        self.flat.detach().numpy()[:] = weights

    def compute_gradients(self, loss: Tensor) -> Vector:
        """Return the gradient of `loss`, as a view that the next call overwrites."""
        self._gradient.zero_()
        torch.autograd.backward(loss)
        return self._gradient.numpy()


@cache
def _get_cached_model(network: str) -> Model:
    torch.set_num_threads(1)  # More threads are slower at this size, and nondeterministic.
    return Model(network)


def load_cached_model(network: str, weights: Vector) -> Model:
    """Return the process's shared model of `network`. It has `weights` until the next call."""
    model = _get_cached_model(network)
    model.load_weights(weights)
    return model


class TorchBackend:
    """The `Backend` of a network that has no exported graphs."""

    def __init__(self, network_name: str) -> None:
        self._network_name = network_name

    def compute_scores(self, weights: Vector, windows: Windows) -> tuple[Floats, Floats]:
        model = load_cached_model(self._network_name, weights)
        with torch.no_grad():
            log_probabilities, healthy_log_odds = objectives.compute_scores(model(_to_tensor(windows)))
        return log_probabilities.numpy(), healthy_log_odds.numpy()

    def compute_loss_gradient(self, weights: Vector, batch: Batch) -> Vector:
        model = load_cached_model(self._network_name, weights)
        return model.compute_gradients(model.compute_loss(batch)).copy()

    def compute_input_gradient(self, weights: Vector, windows: Windows) -> Windows:
        model, inputs = load_cached_model(self._network_name, weights), _to_tensor(windows).requires_grad_()
        return torch.autograd.grad(objectives.compute_scores(model(inputs))[1].sum(), inputs)[0].numpy()

    def create_random_weights(self, seed: int) -> Vector:
        return Model(self._network_name, seed).get_weights()


def _to_tensor(values: Floats) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32))
