"""Exports a network's ONNX inference template from its torch definition."""

import io
import json
import warnings

import numpy as np
import onnx
import torch
from onnx.numpy_helper import to_array
from torch import nn

from pqd_shared.learning.model import Model
from pqd_shared.model.classes import WINDOW_SAMPLES
from pqd_shared.model.registry import ASSET_DIRECTORY


def write_template(network: str) -> None:
    """Write the template of `network` and its tensors' offsets. A changed template is a new fingerprint."""
    model = Model(network)
    # Random values make the bytes of each tensor unique in the file.
    model.load_weights(np.random.default_rng(0).standard_normal(len(model.flat), np.float32))
    exported, path = _export_model(model), ASSET_DIRECTORY / f"{network}.onnx"
    if path.exists():
        _reuse_constants(exported, onnx.load(path))
    template = bytearray(exported.SerializeToString())
    layout = []
    for name, parameter in model.module.named_parameters():
        marker = parameter.detach().numpy().tobytes()
        offset = template.index(marker)
        template[offset : offset + len(marker)] = bytes(len(marker))
        layout.append({"name": name, "shape": list(parameter.shape), "offset": offset})
    path.write_bytes(template)
    path.with_suffix(".json").write_text("[\n" + ",\n".join(map(json.dumps, layout)) + "\n]\n")


def _reuse_constants(model: onnx.ModelProto, previous: onnx.ModelProto) -> None:
    """Copy the tensors of `previous` that differ from `model`'s only by LAPACK's CPU-dependent rounding."""
    for new, old in zip(model.graph.initializer, previous.graph.initializer, strict=False):
        if (new.name, new.dims) == (old.name, old.dims) and np.allclose(to_array(new), to_array(old), 1e-6):
            new.CopyFrom(old)


def _export_model(model: Model) -> onnx.ModelProto:
    exported = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # The tracing exporter, unfolded, keeps each tensor in torch's own layout.
        torch.onnx.export(
            nn.Sequential(model.module, nn.Softmax(dim=1)),
            (torch.zeros(2, WINDOW_SAMPLES),),
            exported,  # type: ignore[arg-type]
            dynamo=False,
            do_constant_folding=False,
            opset_version=17,
            input_names=["windows"],
            output_names=["probabilities"],
            dynamic_axes={"windows": {0: "n"}, "probabilities": {0: "n"}},
        )
    graph = onnx.load_from_string(exported.getvalue())
    graph.producer_name, graph.producer_version = "pqd", ""
    return graph
