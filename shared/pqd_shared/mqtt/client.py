"""The MQTT connection. Callbacks only enqueue, so that they never block paho's thread."""

import logging
import os
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any

from paho.mqtt.client import Client, MQTTMessage, MQTTMessageInfo
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode

from pqd_shared.errors import InputError
from pqd_shared.limits import MAX_MESSAGE_BYTES, OUTBOX_MESSAGES
from pqd_shared.mqtt.connection_errors import describe_error, describe_refusal
from pqd_shared.mqtt.inbox import Connected, Inbox, Received
from pqd_shared.protocol.frames import OutgoingMessage
from pqd_shared.protocol.invites import BrokerConfig

log = logging.getLogger(__name__)

KEEPALIVE_S = 60
_MAX_RETRY_S = 15  # paho's default of two minutes would outlast a round.
_FAILURE_RETRY_S = 5.0
_MAX_IN_FLIGHT = 100
_FLUSH_TIMEOUT_S = 2.0
# Two clients with one id evict each other, and each TLS handshake is metered. A few short connections in a
# row are normal while a broker restarts; after that, each doubles the delay.
_SHORT_CONNECTION_S = 30.0
_MAX_SHORT_CONNECTIONS = 5
_MAX_EVICTION_DELAY_S = 1800


class ConnectionState(StrEnum):
    CONNECTING = auto()  # The first attempt has not ended.
    CONNECTED = auto()
    FAILED = auto()  # `MqttClient.connection_error` has the cause. The client keeps retrying.


@dataclass(frozen=True)
class Acknowledged:
    """The broker has acknowledged a message from `MqttClient.publish`."""

    message_id: int


class _PersistentClient(Client):
    """Reconnects after an exception, such as for a malformed topic, which would end paho's thread."""

    def __init__(self, client_id: str, on_failure: Callable[[Exception], None]) -> None:
        super().__init__(CallbackAPIVersion.VERSION2, client_id)
        self.closed = threading.Event()
        self._on_failure = on_failure

    def loop_forever(self, timeout: float = 1.0, retry_first_connection: bool = False) -> MQTTErrorCode:
        while not self.closed.is_set():
            try:
                return super().loop_forever(timeout, retry_first_connection)
            except Exception as error:
                self._on_failure(error)
                self.connect_async(self.host, self.port, self.keepalive)
                self.closed.wait(_FAILURE_RETRY_S)
        return MQTTErrorCode.MQTT_ERR_SUCCESS


class MqttClient:
    """Connects in the background, and retries until `close`.

    Without a `subscription`, it puts an `Acknowledged` in `inbox` for each message. The broker publishes
    `will` if a connection ends other than by `close`.
    """

    def __init__(
        self,
        broker: BrokerConfig,
        client_id: str,
        subscription: str | None,
        inbox: Inbox,
        will: OutgoingMessage | None = None,
    ) -> None:
        self.broker = broker
        self.state = ConnectionState.CONNECTING
        self.connection_error: str | None = "has not answered yet"  # None while connected.
        self.is_standby = False  # Set while another client has the right to `client_id`.
        self._subscription = subscription
        self._last_publish: MQTTMessageInfo | None = None
        self._connected_at_s: float | None = None
        self._short_connection_count = 0
        self._is_delayed = False
        self._inbox = inbox
        self._is_error_reported = False  # This attempt's error has been reported.
        self._client = client = _PersistentClient(client_id, self._on_error)
        if broker.username is not None:
            client.username_pw_set(broker.username, broker.password)
        if will:
            client.will_set(will.topic, will.payload, qos=1)
        if broker.tls:
            client.tls_set_context(create_tls_context(broker))
        client.max_inflight_messages = _MAX_IN_FLIGHT
        client.max_queued_messages = OUTBOX_MESSAGES
        client.reconnect_delay_set(1, _MAX_RETRY_S)
        client.on_pre_connect = self._on_attempt
        client.on_socket_open = self._on_socket_open
        client.on_connect = self._on_connect
        client.on_subscribe = self._on_subscribe
        client.on_message = self._on_message
        client.on_connect_fail = self._on_connect_fail
        client.on_disconnect = self._on_disconnect
        if subscription is None:
            client.on_publish = lambda _client, _data, mid, *_: inbox.put(Acknowledged(mid))
        client.connect_async(broker.host, broker.port, KEEPALIVE_S)
        client.loop_start()

    def publish_if_connected(self, message: OutgoingMessage) -> None:
        """Publish `message`, or drop it while disconnected."""
        if self.connection_error is None:
            self.publish(message)

    def publish(self, message: OutgoingMessage) -> int:
        """Return the id of `message`. Without a subscription, it is resent until it is acknowledged."""
        self._last_publish = published = self._client.publish(message.topic, message.payload, qos=1)
        return published.mid

    def close(self) -> None:
        if self._last_publish and self.connection_error is None:
            with suppress(ValueError, RuntimeError):  # The message was never queued.
                self._last_publish.wait_for_publish(_FLUSH_TIMEOUT_S)
        self._client.closed.set()
        self._client.on_disconnect = None
        self._client.disconnect()
        if self.connection_error is None:  # Otherwise the thread may be blocked in connect().
            with suppress(AttributeError):  # paho clears `_thread` if the thread exits during this call.
                self._client.loop_stop()

    def _on_error(self, error: BaseException | None) -> None:
        self._report_error(describe_error(error, self.broker))

    def _report_error(self, message: str) -> None:
        if message != self.connection_error:
            log.warning("The broker at %s %s. Trying again.", self.broker, message)
        self.connection_error, self.state, self._is_error_reported = message, ConnectionState.FAILED, True

    def _on_attempt(self, client: Client, _data: object) -> None:
        self._is_error_reported = False
        client.on_log = self._on_log
        if self._is_delayed:
            self._is_delayed = False
            client.reconnect_delay_set(1, _MAX_RETRY_S)
        if self._subscription:
            # paho would resend its whole queue at once, past its in-flight limit. The protocol requests
            # again what is still needed.
            client.drop_out_messages()
            self._last_publish = None

    def _on_connect_fail(self, *_: object) -> None:
        self._short_connection_count = 0  # An outage, not an eviction.
        self._on_error(sys.exception())

    def _on_log(self, _client: Client, _data: object, _level: int, _text: str) -> None:
        """TLS 1.3 refuses a client's certificate after the handshake, where paho only logs the error."""
        if isinstance(error := sys.exception(), ssl.SSLError) and not self._is_error_reported:
            self._on_error(error)

    def _on_socket_open(self, _client: Client, _data: object, connection: Any) -> None:
        with suppress(OSError):  # The broker may have closed it already.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _on_connect(self, client: Client, _data: object, _flags: object, reason: Any, _extra: object) -> None:
        client.on_log = None
        if reason.is_failure:
            self._report_error(describe_refusal(reason))
            return
        self._connected_at_s = time.monotonic()
        if self._subscription:
            client.subscribe(self._subscription, qos=1)
        else:
            self._mark_connected()

    def _on_subscribe(self, _client: Client, _data: object, _id: int, reasons: Any, _extra: object) -> None:
        if reasons[0].is_failure:
            self._report_error(f"refused a subscription to {self._subscription}. Check its topic rules")
        else:
            self._mark_connected()

    def _mark_connected(self) -> None:
        log.info("Connected to the broker at %s.", self.broker)
        self.connection_error, self.state = None, ConnectionState.CONNECTED
        self._inbox.put(Connected())

    def _on_disconnect(self, *_: object) -> None:
        if delay_s := self._compute_eviction_delay_s():
            self._is_delayed = True
            self._client.reconnect_delay_set(delay_s, delay_s)
            self._report_error(
                "keeps closing the connection. Check that no other device uses this name or invite"
            )
        elif self.connection_error is None:
            self._report_error("closed the connection")
        elif not self._is_error_reported:
            self._on_error(None)

    def _compute_eviction_delay_s(self) -> int:
        """Count the connection that has just ended. Return 0 if the default reconnection delay applies."""
        connected_at_s, self._connected_at_s = self._connected_at_s, None
        if connected_at_s is None:
            return 0
        is_short = time.monotonic() - connected_at_s < _SHORT_CONNECTION_S
        self._short_connection_count = self._short_connection_count + 1 if is_short else 0
        if self.is_standby:
            return _MAX_EVICTION_DELAY_S
        excess_count = self._short_connection_count - _MAX_SHORT_CONNECTIONS
        return min(_MAX_RETRY_S << excess_count, _MAX_EVICTION_DELAY_S) if excess_count > 0 else 0

    def _on_message(self, _client: Client, _data: object, message: MQTTMessage) -> None:
        # One byte past the limit is enough for the receiver to reject it.
        self._inbox.put(Received(message.topic, bytes(message.payload[: MAX_MESSAGE_BYTES + 1])))


def create_tls_context(broker: BrokerConfig) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cadata=broker.ca)
        # Strict mode refuses a CA with no keyUsage, as `openssl req -x509` makes it. The chain and the
        # host name are still verified.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if broker.certificate:
            with _open_secret_pipe(broker.certificate) as chain, _open_secret_pipe(broker.certificate) as key:
                context.load_cert_chain(chain, key, password="")
    except (ssl.SSLError, ValueError, TypeError) as error:
        raise InputError(
            f"The certificates for {broker} cannot be used ({error}). "
            "Give PEM files: the certificate and its key, unencrypted."
        ) from None
    return context


@contextmanager
def _open_secret_pipe(secret: str) -> Iterator[str]:
    """ssl reads a key only from a path. A pipe keeps it off the disk, which may be full."""
    read_fd, write_fd = os.pipe()
    with os.fdopen(read_fd, "rb"):
        with os.fdopen(write_fd, "wb", buffering=0) as pipe:
            os.set_blocking(write_fd, False)
            if pipe.write(content := f"{secret}\n".encode()) != len(content):
                raise ValueError("they are too long")
        yield f"/dev/fd/{read_fd}"
