"""Publishes events as JSON on the operator's MQTT topic, in order and at least once."""

import json
import secrets
import threading
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

from pqd_agent.alarms.silences import is_silenced
from pqd_agent.alarms.status import AlarmStatus
from pqd_agent.monitor.events import Event
from pqd_agent.storage.alarm_queue import DATABASE, AlarmQueue
from pqd_agent.storage.monitor_database import MonitorDatabase
from pqd_agent.storage.site_store import SiteStore
from pqd_shared.limits import MAX_QUEUED_ALARMS
from pqd_shared.mqtt.client import Acknowledged, MqttClient
from pqd_shared.mqtt.inbox import Inbox
from pqd_shared.protocol.frames import OutgoingMessage
from pqd_shared.protocol.invites import BrokerConfig

_MAX_IN_FLIGHT = 20
_SAVE_DELAY_S = 0.1  # The queue is saved once the inbox has been empty for this long.
_SHUTDOWN_ACK_TIMEOUT_S = 0.5  # For each acknowledgement, once the agent is stopping.


class AlarmPublisher:
    """Create it before the monitor starts, and call `run` in a thread. `publish_event` is thread-safe."""

    def __init__(self, directory: Path, broker: BrokerConfig, topic: str) -> None:
        self._directory, self._broker, self._topic = directory, broker, topic
        self._inbox = Inbox()
        self._queue = AlarmQueue(directory)
        self._client: MqttClient | None = None
        self._in_flight: dict[int, int] = {}  # Sequence numbers by MQTT message id.
        self._sent_sequence = 0
        with MonitorDatabase(directory) as database:
            self._recover_missed_events(database)

    def publish_event(self, event: Event) -> None:
        self._inbox.put(event)

    def get_status(self) -> AlarmStatus:
        """Report alarms as queued only while the broker is unreachable."""
        error = self._client.connection_error if self._client else None
        queued_count = len(self._queue.pending_alarms) if error else 0
        message = error and f"The broker at {self._broker} {error}."
        return AlarmStatus(queued_count, self._queue.dropped_count, message)

    def run(self, stop: threading.Event) -> None:
        self._client = client = MqttClient(self._broker, f"pqd-{secrets.token_hex(8)}", None, self._inbox)
        with closing(client), self._queue as queue, SiteStore(self._directory) as site_store:
            while True:
                is_stopping = stop.is_set()
                item = self._inbox.get(
                    _SHUTDOWN_ACK_TIMEOUT_S if is_stopping and self._in_flight else _SAVE_DELAY_S
                )
                if isinstance(item, Event):
                    queue.add_alarm(item, self._build_payload(item, site_store))
                elif isinstance(item, Acknowledged):
                    queue.acknowledge_alarms(self._in_flight.pop(item.message_id, 0))
                if client.connection_error is None:
                    self._send_pending_alarms(client)
                if item is None:
                    queue.save_changes()
                    if is_stopping:
                        return

    def _recover_missed_events(self, database: MonitorDatabase) -> None:
        """After a crash, publish the events that were stored but not queued, and close the open alarms."""
        queue, newest_id = self._queue, database.get_last_issued_event_id()
        last_id = newest_id if queue.last_event_id is None else queue.last_event_id
        last_id = max(last_id, newest_id - MAX_QUEUED_ALARMS)
        for event_id in sorted({*queue.open_event_ids, *range(last_id + 1, newest_id + 1)}):
            if event := database.events.get_event(event_id):
                self.publish_event(replace(event, end_unknown=event.open))
            else:
                queue.open_event_ids.discard(event_id)
        queue.set_last_event_id(min(last_id, newest_id))

    def _build_payload(self, event: Event, site_store: SiteStore) -> str | None:
        """Return None if `event` is silenced, unless its opening alarm was published before the silence."""
        if event.id not in self._queue.open_event_ids and is_silenced(site_store, event):
            return None
        return json.dumps({"type": "event", "site": self._directory.name, **event.to_json()})

    def _send_pending_alarms(self, client: MqttClient) -> None:
        unsent_alarms = (alarm for alarm in self._queue.pending_alarms if alarm[0] > self._sent_sequence)
        for sequence, payload in islice(unsent_alarms, _MAX_IN_FLIGHT - len(self._in_flight)):
            message_id = client.publish(OutgoingMessage(self._topic, payload.encode()))
            self._in_flight[message_id] = self._sent_sequence = sequence


def disable_alarms(directory: Path) -> None:
    """Record that alarms are off, so that events from now on are not published when they are re-enabled."""
    if (directory / DATABASE).exists():
        with AlarmQueue(directory) as queue:
            queue.set_last_event_id(None)
