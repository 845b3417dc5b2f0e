"""Publication of a federation's initial model, also after an upgrade that changes the network."""

import logging
import secrets

from pqd_coordinator.models import create_initial_weights
from pqd_coordinator.storage.origins import ModelOrigin, OriginKind
from pqd_coordinator.storage.store import CoordinatorStore
from pqd_shared.errors import InputError
from pqd_shared.learning.backends import require_backend
from pqd_shared.model.registry import DEFAULT_NETWORK, Network, load_network

log = logging.getLogger(__name__)


def load_or_initialize_model(store: CoordinatorStore, model: str | None, from_scratch: bool) -> Network:
    """Return the federation's network. Raise `InputError` if the options contradict the stored model."""
    if store.get_newest_version() is None:
        network = load_network(model or DEFAULT_NETWORK)
        with store.transaction():
            store.put(began_from_scratch=from_scratch or not network.has_pretrained_weights)
            _publish_initial_model(store, network, from_scratch, "")
        return network
    release, began_from_scratch = store.load_model().release, store.get("began_from_scratch")
    if model not in (None, release.network) or (from_scratch and not began_from_scratch):
        start = "scratch" if began_from_scratch else "the shipped weights"
        raise InputError(
            f"The federation in {store.directory} trains {release.network} from {start}. "
            "Leave out --model and --from-scratch, or begin another federation under another PQD_HOME."
        )
    network = load_network(release.network)
    require_backend(network)
    if network.fingerprint == release.fingerprint:
        return network
    log.warning("This release changes %s, so the federation starts again from its new weights.", network.name)
    with store.transaction():
        store.clear_defense_state()  # It refers to the previous network's weights.
        _publish_initial_model(store, network, False, f", after an upgrade changed {network.name}")
    return network


def _publish_initial_model(store: CoordinatorStore, network: Network, from_scratch: bool, cause: str) -> None:
    from_scratch = from_scratch or not network.has_pretrained_weights
    weights = create_initial_weights(network, from_scratch, secrets.randbits(32))
    schedule = store.load_schedule().start_initial_run(from_scratch)
    origin = ModelOrigin(OriginKind.RANDOM if from_scratch else OriginKind.PRETRAINED, cause)
    store.publish_model(network, weights, origin, trained=not from_scratch)
    store.put(from_scratch=from_scratch, schedule=schedule.to_json(), best=None, start=None)
