"""Loads the pretrained model, or the model that a site uses."""

from pathlib import Path

import numpy as np

from pqd_agent.storage.site_store import DATABASE, SiteStore, StoredModel
from pqd_shared.arrays import Vector
from pqd_shared.errors import InputError
from pqd_shared.files import write_atomically
from pqd_shared.model.classifier import Classifier
from pqd_shared.model.registry import DEFAULT_NETWORK, WEIGHT_TYPE, list_network_names, load_network
from pqd_shared.storage.paths import require_site_directory


def get_pretrained_model() -> StoredModel:
    return StoredModel("shipped", DEFAULT_NETWORK, load_network(DEFAULT_NETWORK).fingerprint)


def is_compatible(model: StoredModel) -> bool:
    network = model.network
    return network in list_network_names() and load_network(network).fingerprint == model.fingerprint


def resolve_compatible_model(model: StoredModel | None) -> StoredModel:
    """Return `model`, or the pretrained model if it is None or this release has changed its network."""
    return model if model and is_compatible(model) else get_pretrained_model()


def load_weights(model: StoredModel, store: SiteStore) -> Vector:
    if model.digest is None:
        return load_network(model.network).load_pretrained_weights()
    return np.frombuffer(store.files.read(model.digest), WEIGHT_TYPE)


def _load_onnx_model(site: str | None) -> tuple[StoredModel, bytes]:
    """Return the model that `site` uses, or the pretrained model, and its ONNX bytes."""
    if site is None or not (require_site_directory(site) / DATABASE).exists():
        network = load_network(DEFAULT_NETWORK)
        return get_pretrained_model(), network.export(network.load_pretrained_weights())
    with SiteStore(require_site_directory(site)) as store:
        model = resolve_compatible_model(store.get_model_by_role("in_use"))
        return model, load_network(model.network).export(load_weights(model, store))


def export_model(site: str | None, output_path: Path) -> StoredModel:
    model, onnx = _load_onnx_model(site)
    write_atomically(output_path, onnx, mode=0o644)
    return model


def load_classifier(model: Path | None = None, site: str | None = None) -> Classifier:
    """Load the ONNX file `model`, or the model that `site` uses, or by default the pretrained model."""
    if model and site:
        raise InputError("--model and --site each choose the model. Give one of the two.")
    return Classifier.from_file(model) if model else Classifier(_load_onnx_model(site)[1])
