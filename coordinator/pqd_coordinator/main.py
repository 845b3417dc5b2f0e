"""The entry point of `pqd-coordinator serve`: wires the store, broker, HTTP server and service together."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from pqd_coordinator.aggregation.aggregator import RoundAggregator
from pqd_coordinator.bootstrap import load_or_initialize_model
from pqd_coordinator.brokers import mosquitto
from pqd_coordinator.brokers.embedded import EmbeddedBroker, check_loopback
from pqd_coordinator.defenses import load_defense
from pqd_coordinator.operations import create_local_invite
from pqd_coordinator.service import CoordinatorService, RoundListener
from pqd_coordinator.settings import ServeSettings
from pqd_coordinator.states import CoordinatorState
from pqd_coordinator.storage.store import CoordinatorStore
from pqd_coordinator.web.api import build_routes
from pqd_shared.addresses import Address
from pqd_shared.errors import PqdError
from pqd_shared.files import write_if_changed
from pqd_shared.learning.backends import require_backend
from pqd_shared.model.registry import load_network
from pqd_shared.mqtt.client import MqttClient
from pqd_shared.mqtt.inbox import Inbox
from pqd_shared.protocol.frames import build_topic
from pqd_shared.protocol.invites import LOCAL_ACCOUNT, BrokerConfig
from pqd_shared.protocol.keys import Identity
from pqd_shared.storage.paths import get_coordinator_directory, lock_state_directory
from pqd_shared.watchdog import Watchdog
from pqd_shared.web.server import run_http_server

log = logging.getLogger(__name__)

_REVOCATION_RETRY_S = 5.0


def run_coordinator(
    settings: ServeSettings,
    stop: threading.Event,
    on_listening: Callable[[str], None],
    on_round: RoundListener,
) -> None:
    """Serve until `stop` is set or `settings.rounds` are complete."""
    # Validate the options before creating any state.
    directory = get_coordinator_directory()
    defense = load_defense(settings.defense, settings.attackers)
    listen, http = (Address.parse(text) if text else None for text in (settings.listen, settings.http))
    configured_broker = settings.to_broker_config()
    if listen:
        check_loopback(listen)
    if settings.model:
        require_backend(load_network(settings.model))

    with ExitStack() as stack:
        stack.enter_context(lock_state_directory(directory))
        store = stack.enter_context(CoordinatorStore(directory))
        service: CoordinatorService | None = None
        routes = build_routes(directory, lambda: service.storage_error if service else None)
        url = stack.enter_context(run_http_server(routes, http, directory))
        broker = None if listen else mosquitto.get_coordinator_broker(directory, configured_broker)
        embedded = None
        if broker:
            settings = settings.model_copy(update={"broker": str(broker)})
        else:
            embedded = stack.enter_context(closing(EmbeddedBroker(directory, listen)))
            broker = embedded.config
        network = load_or_initialize_model(store, settings.model, settings.from_scratch)

        # Only the embedded broker's account is shared with sites through the invite.
        invite = create_local_invite(store, broker if embedded else broker.with_account(None))
        _write_local_credentials(directory, configured_broker)
        store.try_put(url=url, activity={"state": CoordinatorState.STARTING})

        inbox = Inbox()
        client_id, subscription = f"pqd-{invite.federation}", build_topic(invite.federation, "up", "+")
        client = stack.enter_context(closing(MqttClient(broker, client_id, subscription, inbox)))
        executor = stack.enter_context(ThreadPoolExecutor(1, "aggregation"))
        config = settings.to_round_config(store.get("from_scratch"))
        aggregator = RoundAggregator(network, defense)
        local_key = Identity(invite.secret).signing_key
        service = CoordinatorService(
            store, config, aggregator, settings.defense, local_key, client, inbox, executor, on_round
        )
        periodic_tasks = PeriodicTasks(directory, service, embedded)
        on_listening(url)
        periodic_tasks.watchdog.notify_ready()
        service.run(stop, periodic_tasks)


@dataclass
class PeriodicTasks:
    directory: Path
    service: CoordinatorService
    embedded: EmbeddedBroker | None
    watchdog: Watchdog = field(default_factory=Watchdog)
    processed_invites: set[tuple[str, bytes]] = field(default_factory=set)
    retry_at_s: float = 0.0

    def __call__(self) -> None:
        if not self.service.is_aggregating:  # So that systemd's watchdog also detects a hung aggregation.
            self.watchdog.notify_alive()
        if self.embedded:
            self.embedded.restart_if_exited()
        elif time.monotonic() >= self.retry_at_s:
            self._revoke_replaced_devices()

    def _revoke_replaced_devices(self) -> None:
        invites = self.service.state_machine.registry.invites.items()
        used_invites = {(site, invite.signing_key) for site, invite in invites if invite.used_by}
        try:
            if new_invites := used_invites - self.processed_invites:
                mosquitto.revoke_replaced_devices(self.directory, new_invites)
        except PqdError as error:  # A full disk must not stop the service.
            if not self.retry_at_s:
                log.warning("Replaced devices keep their certificates for now. %s", error)
            self.retry_at_s = time.monotonic() + _REVOCATION_RETRY_S
        else:
            self.processed_invites, self.retry_at_s = used_invites, 0.0


def _write_local_credentials(directory: Path, configured_broker: BrokerConfig | None) -> None:
    """Write the broker account for sites on this host. They can already read the coordinator's key."""
    if configured_broker and configured_broker.has_account:
        write_if_changed(directory / LOCAL_ACCOUNT, configured_broker.model_dump_json().encode())
    else:
        (directory / LOCAL_ACCOUNT).unlink(missing_ok=True)
