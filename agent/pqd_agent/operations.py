"""Operator commands for a site. They write to its database, so they also affect a running agent."""

from pathlib import Path

from pqd_agent.models import get_pretrained_model, is_compatible, resolve_compatible_model
from pqd_agent.storage.site_store import SiteStore, StoredModel
from pqd_shared.errors import InputError


def pin_model(directory: Path, version: str | None = None) -> StoredModel:
    """Pin `version`, by default the model in use. Training still starts from each round's base model."""
    with SiteStore(directory) as store, store.transaction():
        stored = (*store.list_models(), get_pretrained_model())
        available = {model.version: model for model in stored if is_compatible(model)}
        in_use = resolve_compatible_model(store.get_model_by_role("in_use"))
        if (model := available.get(version.lower()) if version else in_use) is None:
            raise InputError(
                f"Site {directory.name} does not hold model {version}. It has {', '.join(available)}."
            )
        store.set_model_roles(pinned=model, in_use=model)
    return model


def unpin_model(directory: Path) -> None:
    with SiteStore(directory) as store, store.transaction():
        store.set_model_roles(pinned=None)


def leave_federation(directory: Path) -> None:
    """Leave the federation, and keep monitoring with the model in use."""
    with SiteStore(directory) as store, store.transaction():
        store.put(left=store.get("invite") or store.get("left") or True)
        store.clear_federation_state()
