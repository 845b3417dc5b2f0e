"""Mosquitto with a given configuration file, and MQTT clients that record what they receive."""

from contextlib import closing, contextmanager

from pqd_shared.mqtt.client import ConnectionState, MqttClient
from pqd_shared.mqtt.inbox import Inbox, Received
from support.live import find_mosquitto, wait_until


def start_broker(process_group, config):
    start_count = (log := process_group.directory / "mosquitto.log").exists() and log.read_text().count(
        " running"
    )
    broker = process_group.start("mosquitto", find_mosquitto(), "-c", config)
    wait_until(lambda: log.read_text().count(" running") > start_count)
    return broker


@contextmanager
def connect_client(broker_config, subscription, name="test"):
    """After the first connection attempt, yield the client and a function that lists its messages."""
    inbox, messages = Inbox(), []

    def get_messages():
        while item := inbox.get(0):
            messages.extend([item] * isinstance(item, Received))
        return messages

    with closing(MqttClient(broker_config, name, subscription, inbox)) as client:
        wait_until(lambda: client.state != ConnectionState.CONNECTING)
        yield client, get_messages


def get_connection_error(broker_config):
    with connect_client(broker_config, None) as (client, _):
        return client.connection_error
