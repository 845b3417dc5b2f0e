"""A network's scores and gradients: from its exported graphs in onnxruntime, or else from torch."""

from functools import cache
from typing import Protocol

import numpy as np
import onnxruntime

from pqd_shared.arrays import Floats, Vector, Windows
from pqd_shared.errors import InputError
from pqd_shared.extras import get_missing_extra_message
from pqd_shared.learning.batches import Batch
from pqd_shared.model.classifier import create_session
from pqd_shared.model.registry import Network, load_network

INITIAL_WEIGHTS_FILE = "initial_weights.npy"


class Backend(Protocol):
    """The functions of `objectives`, on NumPy arrays."""

    def compute_scores(self, weights: Vector, windows: Windows) -> tuple[Floats, Floats]:
        """Return the log-probabilities [n, classes] and the healthy log-odds [n] of `windows`."""

    def compute_loss_gradient(self, weights: Vector, batch: Batch) -> Vector:
        """Return the gradient of the loss on `batch` with respect to `weights`."""

    def compute_input_gradient(self, weights: Vector, windows: Windows) -> Windows:
        """Return the gradient of each window's healthy log-odds with respect to that window."""

    def create_random_weights(self, seed: int) -> Vector: ...


class OnnxBackend:
    """Loads each graph on first use, because a site needs only `loss_gradient`."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._sessions: dict[str, onnxruntime.InferenceSession] = {}

    def compute_scores(self, weights: Vector, windows: Windows) -> tuple[Floats, Floats]:
        log_probabilities, healthy_log_odds = self._run_graph("scores", weights=weights, windows=windows)
        return log_probabilities, healthy_log_odds

    def compute_loss_gradient(self, weights: Vector, batch: Batch) -> Vector:
        return self._run_graph("loss_gradient", weights=weights, **batch.to_loss_inputs())[0]

    def compute_input_gradient(self, weights: Vector, windows: Windows) -> Windows:
        return self._run_graph("input_gradient", weights=weights, windows=windows)[0]

    def create_random_weights(self, seed: int) -> Vector:
        """Shuffle one draw of torch's initializer within each layer, which keeps its distribution."""
        weights: Vector = np.load(self._network.graph_directory / INITIAL_WEIGHTS_FILE)
        rng = np.random.default_rng(seed)
        for layer in self._network.layers:
            rng.shuffle(weights[layer.span])
        return weights

    def _run_graph(self, name: str, **inputs: Floats) -> list[Floats]:
        if name not in self._sessions:
            path = self._network.graph_directory / f"{name}.onnx"
            self._sessions[name] = create_session(path.read_bytes())
        feed = {key: np.ascontiguousarray(value, np.float32) for key, value in inputs.items()}
        outputs: list[Floats] = self._sessions[name].run(None, feed)
        return outputs


@cache
def load_backend(network_name: str) -> Backend:
    network = load_network(network_name)
    require_backend(network)
    if network.has_training_graphs:
        return OnnxBackend(network)
    from pqd_shared.learning.model import TorchBackend

    return TorchBackend(network_name)


def get_missing_backend_message(network_name: str) -> str:
    """Return what to install in order to train `network_name`, or "" if nothing is missing."""
    if load_network(network_name).has_training_graphs:
        return ""
    return get_missing_extra_message(f"Training the model {network_name!r}", "torch")


def require_backend(network: Network) -> None:
    """Raise `InputError` if this installation cannot train `network`."""
    if message := get_missing_backend_message(network.name):
        raise InputError(message)
