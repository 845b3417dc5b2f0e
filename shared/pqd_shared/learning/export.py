"""Exports the functions of `objectives`, and their gradients, as the ONNX graphs that `OnnxBackend` runs."""

import inspect
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxscript.optimizer
import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions
from torch.fx.experimental.proxy_tensor import make_fx

from pqd_shared.learning import objectives
from pqd_shared.learning.backends import INITIAL_WEIGHTS_FILE
from pqd_shared.learning.model import Model
from pqd_shared.model.classes import CLASSES, WINDOW_SAMPLES

_TRACED_ROWS = 211  # A prime that no layer's size equals, so that the batch size stays a free symbol.
_ROW_SHAPES = {"windows": (WINDOW_SAMPLES,), "targets": (len(CLASSES),), "margins": (), "margin_weights": ()}


def write_training_graphs(network_name: str, output_directory: Path) -> None:
    model = Model(network_name)
    parameters = dict(model.module.named_parameters())

    def split_weights(weights: Tensor) -> dict[str, Tensor]:
        parts = torch.split(weights, [parameter.numel() for parameter in parameters.values()])
        return {name: part.view(parameters[name].shape) for name, part in zip(parameters, parts, strict=True)}

    def compute_logits(values: dict[str, Tensor], windows: Tensor) -> Tensor:
        logits: Tensor = torch.func.functional_call(model.module, values, (windows,))
        return logits

    def compute_scores(weights: Tensor, windows: Tensor) -> tuple[Tensor, Tensor]:
        return objectives.compute_scores(compute_logits(split_weights(weights), windows))

    def compute_loss_gradient(
        weights: Tensor,
        windows: Tensor,
        targets: Tensor,
        log_prior: Tensor,
        margins: Tensor,
        margin_weights: Tensor,
    ) -> Tensor:
        inputs = targets, log_prior, margins, margin_weights
        differentiate = torch.func.grad(
            lambda values: objectives.compute_loss(compute_logits(values, windows), *inputs)
        )
        return torch.cat([gradient.flatten() for gradient in differentiate(split_weights(weights)).values()])

    def compute_input_gradient(weights: Tensor, windows: Tensor) -> Tensor:
        gradient: Tensor = torch.func.grad(lambda rows: compute_scores(weights, rows)[1].sum())(windows)
        return gradient

    examples = {name: torch.ones(_TRACED_ROWS, *shape) for name, shape in _ROW_SHAPES.items()}
    examples |= {"weights": model.flat.detach(), "log_prior": torch.zeros(len(CLASSES))}
    graphs = {
        "scores": _export_function(compute_scores, examples),
        "loss_gradient": _export_function(compute_loss_gradient, examples),
        "input_gradient": _export_function(compute_input_gradient, examples),
    }
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, graph in graphs.items():
        (output_directory / f"{name}.onnx").write_bytes(graph)
    np.save(output_directory / INITIAL_WEIGHTS_FILE, model.get_weights())


def _export_function(function: Callable[..., Any], examples: dict[str, Tensor]) -> bytes:
    names = list(inspect.signature(function).parameters)
    inputs = tuple(examples[name] for name in names)
    decompositions = {**core_aten_decompositions(), **_FAST_DECOMPOSITIONS}
    logging.disable(logging.WARNING)  # The exporter logs every pass, and each optional library that it lacks.
    try:
        with warnings.catch_warnings(action="ignore"):
            traced = make_fx(function, decompositions, "symbolic", _allow_non_fake_inputs=True)(*inputs)
            traced.graph.eliminate_dead_code()
            traced.recompile()
            shapes = tuple({0: torch.export.Dim.DYNAMIC} if name in _ROW_SHAPES else None for name in names)
            program = torch.onnx.export(
                traced, inputs, input_names=names, dynamic_shapes=shapes, optimize=False, verbose=False
            )
    finally:
        logging.disable(logging.NOTSET)
    assert program is not None
    # Not the exporter's own optimizer: it drops `x + 1e-12` as a no-op, and a gradient becomes 0 / 0.
    onnxscript.optimizer.fold_constants(program.model)
    onnxscript.optimizer.remove_unused_nodes(program.model)
    return _serialize_graph(program.model_proto)


def _serialize_graph(model: onnx.ModelProto) -> bytes:
    """Serialize `model` without the exporter's metadata, which holds stack traces and local paths."""
    graph = model.graph
    values = [*graph.input, *graph.output, *graph.initializer, *graph.value_info]
    items: list[Any] = [model, graph, *graph.node, *values]
    for item in items:
        item.ClearField("metadata_props")
    model.producer_name, model.producer_version = "pqd", ""
    return bytes(model.SerializeToString())


def _mask_by_multiplication(gradient: Tensor, activation: Tensor, threshold: float) -> Tensor:
    return gradient * (activation > threshold).to(gradient.dtype)


def _add_by_matrix_product(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    selection = (torch.arange(target.shape[dim])[:, None] == index).to(source.dtype)
    return target + (selection @ source.movedim(dim, -2)).movedim(-2, dim)


# The default backward passes of ReLU and index_select become Where and ScatterND, both slow in onnxruntime.
_FAST_DECOMPOSITIONS: dict[Any, Callable[..., Tensor]] = {
    torch.ops.aten.threshold_backward.default: _mask_by_multiplication,
    torch.ops.aten.index_add.default: _add_by_matrix_product,
    torch.ops.aten.index_add_.default: _add_by_matrix_product,
}
