"""A model in onnxruntime: windows in, class probabilities out."""

from pathlib import Path
from typing import Self

import numpy as np
import onnxruntime

from pqd_shared.arrays import Floats, Labels, Windows
from pqd_shared.errors import InputError
from pqd_shared.model.classes import CLASSES, WINDOW_SAMPLES

_BATCH_SIZE = 256  # Larger batches exceed the CPU cache, and onnxruntime never frees their memory.


def create_session(model: bytes) -> onnxruntime.InferenceSession:
    """Load `model` into a session that runs on the calling thread alone."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class Classifier:
    def __init__(self, model: bytes, batch_size: int = _BATCH_SIZE) -> None:
        self._session, self._batch_size = create_session(model), batch_size

    @classmethod
    def from_file(cls, path: Path) -> Self:
        model = path.read_bytes()
        try:
            classifier = cls(model)
            output_shape = classifier.predict_probabilities(np.zeros((2, WINDOW_SAMPLES))).shape
        except Exception:  # onnxruntime's errors share no narrower base class.
            output_shape = ()
        if output_shape != (2, len(CLASSES)):
            raise InputError(
                f"{path} is not an ONNX model from `windows` [n, {WINDOW_SAMPLES}] to `probabilities` "
                f"[n, {len(CLASSES)}]. Write one with `pqd-agent export`."
            )
        return classifier

    def predict_probabilities(self, windows: Windows) -> Floats:
        if len(windows) == 0:
            return np.empty((0, len(CLASSES)), np.float32)
        if len(windows) > self._batch_size:
            batches = np.split(windows, range(self._batch_size, len(windows), self._batch_size))
            return np.concatenate([self.predict_probabilities(batch) for batch in batches])
        feed = {"windows": np.ascontiguousarray(windows, np.float32)}
        probabilities: Floats = self._session.run(["probabilities"], feed)[0]
        return probabilities

    def predict_labels(self, windows: Windows) -> Labels:
        labels: Labels = self.predict_probabilities(windows).argmax(axis=1)
        return labels
