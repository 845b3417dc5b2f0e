"""The default network against the paper's `cnn-lstm`, both in onnxruntime on one thread."""

from collections.abc import Callable, Iterator

import numpy as np
import onnx.parser
import torch
from onnx.numpy_helper import from_array
from torch.utils.flop_counter import FlopCounterMode

from pqd_lab.bench.peers.comparison import Comparison, format_accuracy_note
from pqd_lab.bench.timing import Series, time_interleaved
from pqd_shared.arrays import Dataset, Windows
from pqd_shared.learning.architectures import ARCHITECTURES
from pqd_shared.model.classes import WINDOW_SAMPLES
from pqd_shared.model.classifier import Classifier
from pqd_shared.model.registry import DEFAULT_NETWORK

_BATCH_CASES = ((1, "One window", 2.5), (256, "256 windows", 6))  # (batch size, title, target ratio).
_WINDOW_COUNT = 1024  # In one timed run.
_COLUMNS = 512  # Enough for onnxruntime's peak matrix multiplication throughput.
_MATMUL_GRAPH = """
    <ir_version: 8, opset_import: ["": 17]>
    product (float[n, samples] windows) => (float[n, columns] probabilities) {
        probabilities = MatMul(windows, weights)
    }
"""


def compare(ours: Classifier, peer: Classifier, test: Dataset, repeats: int) -> Iterator[Comparison]:
    accuracy = float(np.mean(ours.predict_labels(test.windows) == test.labels))
    peer_accuracy = float(np.mean(peer.predict_labels(test.windows) == test.labels))
    note = format_accuracy_note(accuracy, peer_accuracy)
    windows = np.resize(test.windows, (_WINDOW_COUNT, WINDOW_SAMPLES))
    matmul_ratio = _count_multiplications() / (WINDOW_SAMPLES * _COLUMNS)
    for batch_size, work, target in _BATCH_CASES:
        product, baseline, matmul = time_interleaved(
            repeats,
            1e-6 * _WINDOW_COUNT,
            (DEFAULT_NETWORK, _build_workload(ours, windows, batch_size)),
            ("cnn-lstm", _build_workload(peer, windows, batch_size)),
            ("", _build_workload(_build_matmul_model(), windows, 64)),
        )
        floor = Series("its multiplications, as one product", [run * matmul_ratio for run in matmul.runs])
        is_accurate = accuracy > peer_accuracy
        yield Comparison(work, "µs a window", product, baseline, target, floor, note, is_accurate)


def _build_workload(model: Classifier, windows: Windows, batch_size: int) -> Callable[[], object]:
    batches = np.split(windows, len(windows) // batch_size)
    return lambda: [model.predict_probabilities(batch) for batch in batches]


def _build_matmul_model() -> Classifier:
    model = onnx.parser.parse_model(_MATMUL_GRAPH)
    model.graph.initializer.append(from_array(np.ones((WINDOW_SAMPLES, _COLUMNS), np.float32), "weights"))
    return Classifier(model.SerializeToString())


def _count_multiplications() -> float:
    """Return the number of multiplications in the default network's matrix products for one window."""
    network = ARCHITECTURES[DEFAULT_NETWORK]()
    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, WINDOW_SAMPLES))
    return float(counter.get_total_flops() / 2)
