"""Many stub clients in one thread, each with its own MQTT connection."""

import selectors
import time
from collections.abc import Callable
from typing import Any

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from pqd_lab.testing.stub_client import StubClient
from pqd_shared.errors import PqdError
from pqd_shared.mqtt.client import KEEPALIVE_S
from pqd_shared.protocol.invites import Invite

_TICK_S = 0.25


class SimulatedClientPool:
    def __init__(self, invite: Invite) -> None:
        self._invite, self._selector = invite, selectors.DefaultSelector()
        self._members: list[tuple[StubClient, Client]] = []

    def close(self) -> None:
        for _, client in self._members:
            client.disconnect()
        self._selector.close()

    def add_site(self, name: str) -> StubClient:
        client = Client(CallbackAPIVersion.VERSION2, name)

        def publish(message: Any) -> None:
            client.publish(message.topic, message.payload, qos=1)

        def subscribe(*_: object) -> None:
            client.subscribe(site.state_machine.subscription, qos=1)

        site = StubClient(name, self._invite, publish)
        client.max_queued_messages = 1000
        client.on_socket_open, client.on_socket_close = self._add_socket, self._remove_socket
        client.on_connect = subscribe
        client.on_subscribe = lambda *_: site.on_connected(time.monotonic())
        client.on_message = lambda _c, _d, message: site.receive_message(
            message.topic, bytes(message.payload), time.monotonic()
        )
        client.connect(self._invite.broker.host, self._invite.broker.port, KEEPALIVE_S)
        self._members.append((site, client))
        self._poll_sockets(0)
        return site

    def run_until(self, condition: Callable[[], object], timeout_s: float) -> None:
        """Run the clients until `condition`, which is evaluated before each poll, is true."""
        tick_s, end_s = 0.0, time.monotonic() + timeout_s
        while not condition():
            self._poll_sockets(0.01)
            if (now_s := time.monotonic()) > end_s:
                raise PqdError(f"The rounds took over {timeout_s:g} s. Give --keep DIR to read the logs.")
            if now_s >= tick_s:
                tick_s = now_s + _TICK_S
                for site, client in self._members:
                    site.on_tick(now_s)
                    client.loop_misc()
                    if client.want_write():
                        client.loop_write()

    def _add_socket(self, client: Client, _data: object, connection: Any) -> None:
        self._selector.register(connection, selectors.EVENT_READ, client)

    def _remove_socket(self, _client: Client, _data: object, connection: Any) -> None:
        self._selector.unregister(connection)

    def _poll_sockets(self, timeout_s: float) -> None:
        for key, _ in self._selector.select(timeout_s):
            key.data.loop_read()
            key.data.loop_write()
