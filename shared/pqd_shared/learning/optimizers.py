"""The optimizers, in NumPy. Each updates the array passed to its constructor, in place."""

import numpy as np

from pqd_shared.arrays import Floats, Vector
from pqd_shared.model.registry import Network

_BETA_1, _EPSILON = 0.9, 1e-8
# The authors' polynomial, which drives singular values to 1.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.775, 2.0315


class Adam:
    """Kingma and Ba, 2015. It minimizes: negate the gradient to maximize."""

    def __init__(self, parameters: Floats, beta_2: float = 0.999) -> None:
        self._parameters, self._beta_2 = parameters, beta_2
        # The moments are stored without their factors (1 - beta), which `apply_gradient` folds into scalars.
        self._gradient_sum, self._square_sum = np.zeros_like(parameters), np.zeros_like(parameters)
        self._step_count = 0

    def apply_gradient(self, gradient: Floats, learning_rate: float) -> None:
        self._step_count += 1
        self._gradient_sum *= _BETA_1
        self._gradient_sum += gradient
        self._square_sum *= self._beta_2
        self._square_sum += np.square(gradient)
        first_scale = (1 - _BETA_1) / (1 - _BETA_1**self._step_count)
        second_scale = ((1 - self._beta_2) / (1 - self._beta_2**self._step_count)) ** 0.5
        step = np.sqrt(self._square_sum)
        step += _EPSILON / second_scale
        np.divide(self._gradient_sum, step, out=step)
        step *= float(learning_rate) * first_scale / second_scale
        self._parameters -= step


class Muon:
    """Jordan et al., 2024: momentum, orthogonalized, on every matrix of `network` but the output layer's."""

    def __init__(self, network: Network, weights: Vector, beta: float = 0.7, iterations: int = 3) -> None:
        """The default `beta` is low, because a round is only some tens of steps."""
        self._beta, self._iterations = beta, iterations
        self._weights, self._momentum = weights, np.zeros_like(weights)
        self._layers = [layer for layer in network.layers if len(layer.shape) == 2][:-1]

    def apply_gradient(self, gradient: Vector, learning_rate: float) -> None:
        """Move each weight by about `learning_rate`, and zero its `gradient`, so that Adam skips it."""
        self._momentum += (1 - self._beta) * (gradient - self._momentum)
        nesterov = gradient + self._beta * (self._momentum - gradient)
        for layer in self._layers:
            direction = _orthogonalize_matrix(nesterov[layer.span].reshape(layer.shape), self._iterations)
            self._weights[layer.span] -= learning_rate * max(layer.shape) ** 0.5 * direction.ravel()
            gradient[layer.span] = 0


def limit_norms(rows: Floats, max_norm: float) -> None:
    """Project each of `rows`, in place, onto the ball of radius `max_norm`."""
    rows *= max_norm / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), max(max_norm, 1e-30))


def _orthogonalize_matrix(matrix: Floats, iterations: int) -> Floats:
    """Approximate the nearest semi-orthogonal matrix by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:  # The Gram matrix of the shorter side is cheaper.
        return _orthogonalize_matrix(matrix.T, iterations).T
    result: Floats = matrix / (np.linalg.norm(matrix) + 1e-7)
    for _ in range(iterations):
        gram = result @ result.T
        result = _LINEAR * result + (_CUBIC * gram + _QUINTIC * (gram @ gram)) @ result
    return result
