import socket
from contextlib import closing

import pytest
from paho.mqtt.client import Client

from pqd_shared.mqtt import client as client_module
from pqd_shared.mqtt.client import MqttClient
from pqd_shared.mqtt.inbox import Connected, Inbox
from pqd_shared.protocol.frames import OutgoingMessage
from pqd_shared.protocol.invites import BrokerConfig
from support.brokers import connect_client
from support.live import find_free_port, start_mosquitto, wait_until

ACCEPTED = b"\x20\x02\x00\x00"
TOPIC_THAT_IS_NOT_UTF8 = b"\x30\x04\x00\x01\xffx"


def test_client_reconnects_after_a_malformed_packet(monkeypatch):
    monkeypatch.setattr(client_module, "_FAILURE_RETRY_S", 0)
    with socket.create_server(("127.0.0.1", 0)) as broker:
        broker.settimeout(20)
        config, inbox = BrokerConfig(host="127.0.0.1", port=broker.getsockname()[1]), Inbox()
        with closing(MqttClient(config, "test", None, inbox)) as client, broker.accept()[0] as first:
            first.sendall(ACCEPTED + TOPIC_THAT_IS_NOT_UTF8)
            assert inbox.get(20) == Connected()

            with broker.accept()[0] as second:
                assert client.connection_error.startswith("cannot be used")
                second.sendall(ACCEPTED)
                assert inbox.get(20) == Connected()


def accept_subscriber(broker, inbox):
    """Answer one client's CONNECT and SUBSCRIBE. Return its socket and the bytes that followed CONNACK."""
    connection = broker.accept()[0]
    connection.settimeout(20)
    connection.recv(1000)
    connection.sendall(ACCEPTED)
    received = connection.recv(1000)
    connection.sendall(b"\x90\x03" + received[2:4] + b"\x01")
    assert inbox.get(20) == Connected()
    return connection, received


@pytest.fixture
def subscriber(monkeypatch):
    """A client, the socket that it connects to, its inbox, and the minimum delays that it would wait."""
    delays_s = []
    monkeypatch.setattr(
        Client, "_reconnect_wait", lambda client: delays_s.append(client._reconnect_min_delay)
    )
    monkeypatch.setattr(client_module, "_FLUSH_TIMEOUT_S", 0)
    with socket.create_server(("127.0.0.1", 0)) as broker:
        broker.settimeout(20)
        config, inbox = BrokerConfig(host="127.0.0.1", port=broker.getsockname()[1]), Inbox()
        with closing(MqttClient(config, "test", "down", inbox)) as client:
            yield client, broker, inbox, delays_s


def test_unacknowledged_messages_are_not_resent_after_a_reconnection(subscriber):
    client, broker, inbox, _ = subscriber
    with accept_subscriber(broker, inbox)[0]:
        for _ in range(500):
            client.publish_if_connected(OutgoingMessage("up", b"stale"))

    connection, received = accept_subscriber(broker, inbox)
    with connection:
        client.publish_if_connected(OutgoingMessage("up", b"fresh"))
        while b"fresh" not in received:
            received += connection.recv(100_000)

    assert b"stale" not in received


def test_repeated_evictions_double_the_reconnection_delay(subscriber):
    client, broker, inbox, delays_s = subscriber
    for _ in range(13):
        accept_subscriber(broker, inbox)[0].close()
    wait_until(lambda: len(delays_s) == 13)

    assert delays_s == [1] * 5 + [30, 60, 120, 240, 480, 960, 1800, 1800]
    assert "no other device uses this name" in client.connection_error


def test_rejected_device_waits_half_an_hour_after_its_first_eviction(subscriber):
    client, broker, inbox, delays_s = subscriber
    with accept_subscriber(broker, inbox)[0]:
        client.is_standby = True

    assert wait_until(lambda: delays_s) == [1800]


def test_broker_publishes_the_will_when_the_connection_is_lost(process_group):
    start_mosquitto(process_group, port := find_free_port())
    config, inbox = BrokerConfig(host="127.0.0.1", port=port), Inbox()

    with (
        connect_client(config, "up") as (_, get_messages),
        closing(MqttClient(config, "site", "down", inbox, OutgoingMessage("up", b"will"))) as client,
    ):
        assert inbox.get(20) == Connected()
        client._client.socket().shutdown(socket.SHUT_RDWR)

        assert wait_until(get_messages)[0].payload == b"will"
