"""Runs the effects of a `ClientStateMachine` against the broker, the database and the clock."""

import secrets
import time
from collections.abc import Callable

from pqd_agent.federation.event_upload import EventQueue
from pqd_agent.federation.membership import load_global_model, save_global_model
from pqd_agent.federation.quota import DataQuota
from pqd_agent.federation.state_machine import (
    ClientStateMachine,
    DatasetInfo,
    Effect,
    GlobalModel,
    StartTraining,
    SummariesAcknowledged,
)
from pqd_agent.federation.status import FederationState
from pqd_agent.storage.membership import load_sealed_update, save_sealed_update
from pqd_agent.storage.monitor_database import MonitorDatabase
from pqd_agent.storage.site_store import SiteStore
from pqd_shared.arrays import Vector
from pqd_shared.formatting import format_count
from pqd_shared.mqtt.client import MqttClient
from pqd_shared.mqtt.inbox import Connected, Inbox, Received
from pqd_shared.mqtt.rejection_log import RateLimitedLog
from pqd_shared.protocol.frames import OutgoingMessage, RejectedMessage
from pqd_shared.protocol.invites import Invite
from pqd_shared.protocol.keys import Identity
from pqd_shared.protocol.messages import LEFT, STOPPED
from pqd_shared.protocol.transfer import SealedUpdate

# The heartbeat counter is saved rarely. Each start adds more than a crash can have left unsaved.
_COUNTER_GAP = 100_000


class ClientSession:
    def __init__(
        self,
        name: str,
        identity: Identity,
        invite: Invite,
        store: SiteStore,
        inbox: Inbox,
        quota: DataQuota,
        on_task: Callable[[StartTraining], None],
        uploads_events: bool,
    ) -> None:
        self.invite = invite
        self._store, self._quota, self._on_task = store, quota, on_task
        self._event_queue = EventQueue(store) if uploads_events else None
        # Buffered while the disk is full, so that nothing is downloaded or trained twice.
        self._pending_model: GlobalModel | None = None
        self._pending_update: SealedUpdate | None = None
        model, update = load_global_model(store), load_sealed_update(store)
        store.try_put(counter=(counter := store.get("counter", 0) + _COUNTER_GAP))
        self.state_machine = ClientStateMachine(
            name, identity, invite, model, update, counter, secrets.randbits(62), uploads_events
        )
        self._rejection_log = RateLimitedLog()
        client_id = f"pqd-{invite.federation}-{name}"
        subscription, will = self.state_machine.subscription, self.state_machine.build_will()
        self.mqtt_client = MqttClient(invite.broker, client_id, subscription, inbox, will)

    def handle_item(self, item: object) -> None:
        """Process `item` from the inbox (None after a timeout), then the timers that have expired."""
        now_s = time.monotonic()
        if isinstance(item, Received):
            self._quota.count_message(item.topic, item.payload)
            self._run_effects(self.state_machine.receive_message(item.topic, item.payload, now_s))
            self.mqtt_client.is_standby = self.state_machine.is_rejected
        elif isinstance(item, Connected):
            self._quota.count_connection()
            self._run_effects(self.state_machine.on_connected(now_s))
        if self.mqtt_client.connection_error is None:
            self._run_effects(self.state_machine.on_tick(now_s))

    def submit_update(self, request: StartTraining, delta: Vector) -> None:
        self._pending_update = self.state_machine.seal_update(request, delta)
        self.flush_pending_writes()

    def flush_pending_writes(self) -> None:
        if model := self._pending_model:
            save_global_model(self._store, model)
            self._pending_model = None
            self._run_effects(self.state_machine.on_model_stored(model, time.monotonic()))
        if update := self._pending_update:
            save_sealed_update(self._store, update)
            self._pending_update = None
            self._run_effects(self.state_machine.on_update_stored(update, time.monotonic()))

    def upload_events(self, database: MonitorDatabase) -> None:
        queue = None if self.state_machine.pending_summaries else self._event_queue
        if queue and (summaries := queue.get_next_batch(database)):
            self.state_machine.upload_summaries(summaries, time.monotonic())

    def close(self, is_leaving: bool = False) -> None:
        """Send the final heartbeat and disconnect. With `is_leaving`, the site stops being a participant."""
        if is_leaving:
            note = "It has left the federation."
            self.state_machine.set_status(DatasetInfo(), note, time.monotonic(), can_download=False)
        self._run_effects([self.state_machine.build_goodbye(LEFT if is_leaving else STOPPED)])
        self.mqtt_client.close()

    def get_state(self) -> tuple[FederationState, str]:
        """Return the state, and the text of `ClientStatus.detail`."""
        machine = self.state_machine
        if machine.is_rejected and machine.error:
            return FederationState.REJECTED, machine.error
        if error := self.mqtt_client.connection_error:
            return FederationState.NO_BROKER, f"the broker at {self.mqtt_client.broker} {error}"
        if machine.error:
            return FederationState.UPGRADE_NEEDED, machine.error
        if machine.manifest is None or machine.is_coordinator_silent(time.monotonic()):
            return FederationState.NO_COORDINATOR, "the coordinator has not answered yet"
        if assignment := machine.manifest.assignment:
            action = "training for" if assignment.missing else "answered"
            sites = format_count(assignment.roster_size, "site")
            return FederationState.JOINED, f"{action} round {assignment.round}, of {sites}"
        return FederationState.JOINED, f"the coordinator is {machine.manifest.state}"

    def describe_exclusion(self) -> str | None:
        """Return when and why the site's updates were left out, or None if its latest was used."""
        if not (exclusion := self.state_machine.exclusion):
            return None
        subject = "update was left out of"
        if exclusion.round_count != 1:
            subject = f"last {exclusion.round_count:,} updates were left out, up to"
        return f"This site's {subject} round {exclusion.round}. {exclusion.reason}"

    def _run_effects(self, effects: list[Effect]) -> None:
        for effect in effects:
            match effect:
                case OutgoingMessage():
                    self._quota.count_message(effect.topic, effect.payload)
                    self.mqtt_client.publish_if_connected(effect)
                case RejectedMessage():
                    self._rejection_log.add(effect)
                case StartTraining():
                    self._on_task(effect)
                case SummariesAcknowledged(summaries) if self._event_queue:
                    self._event_queue.record_delivery(summaries)
                case GlobalModel():
                    self._pending_model = effect
                    self.flush_pending_writes()
