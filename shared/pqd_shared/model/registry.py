"""The networks as ONNX templates. A model is exported by copying its weights into one, without torch."""

import hashlib
import json
import math
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np

from pqd_shared.arrays import Vector
from pqd_shared.errors import InputError
from pqd_shared.files import write_atomically

ASSET_DIRECTORY = Path(__file__).with_name("assets")
DEFAULT_NETWORK = "compact"
WEIGHT_TYPE = np.dtype("<f4")


@dataclass(frozen=True)
class Layer:
    """One tensor of weights."""

    name: str
    shape: tuple[int, ...]
    span: slice  # In the flat vector.
    offset: int  # In the template, in bytes.


@dataclass(frozen=True)
class Network:
    name: str
    fingerprint: str
    layers: tuple[Layer, ...]
    template: bytes = field(repr=False)

    @property
    def size(self) -> int:
        return int(self.layers[-1].span.stop)

    def export(self, weights: Vector) -> bytes:
        """Return the bytes of an ONNX model with `weights`."""
        model = bytearray(self.template)
        flat = np.asarray(weights, WEIGHT_TYPE).reshape(self.size)
        for layer in self.layers:
            values = flat[layer.span].tobytes()
            model[layer.offset : layer.offset + len(values)] = values
        return bytes(model)

    def export_to(self, path: Path, weights: Vector) -> None:
        write_atomically(path, self.export(weights), mode=0o644)

    @property
    def pretrained_path(self) -> Path:
        return ASSET_DIRECTORY / f"{self.name}.npy"

    @property
    def has_pretrained_weights(self) -> bool:
        return self.pretrained_path.exists()

    @property
    def graph_directory(self) -> Path:
        return ASSET_DIRECTORY / "training" / self.name

    @property
    def has_training_graphs(self) -> bool:
        """Whether this network trains in onnxruntime. The others need torch."""
        return self.graph_directory.is_dir()

    def load_pretrained_weights(self) -> Vector:
        weights: Vector = np.load(self.pretrained_path)
        return weights


def list_network_names() -> list[str]:
    return sorted(path.stem for path in ASSET_DIRECTORY.glob("*.onnx"))


@cache
def load_network(name: str) -> Network:
    if name not in list_network_names():
        raise InputError(f"There is no model named {name!r}. Choose from {', '.join(list_network_names())}.")
    template = (ASSET_DIRECTORY / f"{name}.onnx").read_bytes()
    layers, start = [], 0
    for entry in json.loads((ASSET_DIRECTORY / f"{name}.json").read_bytes()):
        span = slice(start, start := start + math.prod(entry["shape"]))
        layers.append(Layer(entry["name"], tuple(entry["shape"]), span, entry["offset"]))
    return Network(name, hashlib.sha256(template).hexdigest(), tuple(layers), template)
