import json
import signal
import threading
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from pqd_agent.alarms.publisher import AlarmPublisher, disable_alarms
from pqd_agent.alarms.silences import add_silence
from pqd_agent.monitor.events import Event
from pqd_agent.monitor.records import MonitorOutput
from pqd_agent.settings import StartSettings
from pqd_agent.storage.alarm_queue import AlarmQueue
from pqd_agent.storage.monitor_writer import MonitorWriter
from pqd_agent.storage.site_store import SiteStore
from pqd_shared.errors import InputError
from pqd_shared.protocol.invites import BrokerConfig
from pqd_shared.settings import load_settings
from pqd_shared.storage.database import StorageUnavailableError
from support.brokers import connect_client, start_broker
from support.live import find_free_port, start_mosquitto, wait_until

UNREACHABLE_BROKER = BrokerConfig(host="127.0.0.1", port=find_free_port())


def make_event(event_id, kind="sag", **fields):
    return Event(event_id, kind, 0, ("A",), float(event_id), 0.1, datetime.now(UTC), **fields)


def store_events(directory, *events):
    with MonitorWriter(directory) as writer:
        writer.store_output(MonitorOutput(events))
    return events


@contextmanager
def run_publisher(directory, broker_config):
    publisher, stop = AlarmPublisher(directory, broker_config, "plant/voltage"), threading.Event()
    thread = threading.Thread(target=publisher.run, args=(stop,))
    thread.start()
    try:
        yield publisher
    finally:
        stop.set()
        thread.join()


def read_queue(directory):
    with AlarmQueue(directory) as queue:
        payloads = [json.loads(payload) for _, payload in queue.pending_alarms]
    return [(alarm["id"], alarm["open"], alarm["end_unknown"]) for alarm in payloads]


@pytest.fixture
def broker(process_group):
    start_mosquitto(process_group, port := find_free_port())
    broker_config = BrokerConfig(host="127.0.0.1", port=port)
    with connect_client(broker_config, "plant/voltage") as (_, get_alarms):
        yield broker_config, lambda: [json.loads(message.payload) for message in get_alarms()]


def test_published_alarms_equal_printed_events(process_group, broker):
    broker_config, get_alarms = broker
    agent = process_group.start_agent(
        "mg3", "--source", "demo", "--alarm-topic", "plant/voltage", "--alarm-broker", broker_config
    )

    event_lines = [agent.read_line("event"), agent.read_line("event")]

    wait_until(lambda: len(get_alarms()) >= 2)
    assert get_alarms()[:2] == [line | {"site": "mg3"} for line in event_lines]
    assert (get_alarms()[0]["circuit_name"], get_alarms()[0]["source"]) == ("Demo supply", "demo")


def test_alarms_survive_outage_and_restart_and_arrive_once_in_order(tmp_path, broker):
    broker_config, get_alarms = broker
    with run_publisher(tmp_path, UNREACHABLE_BROKER) as publisher:
        for event in store_events(tmp_path, *map(make_event, range(1, 101))):
            publisher.publish_event(event)
        wait_until(lambda: publisher.get_status().queued_count == 100)

    with run_publisher(tmp_path, broker_config) as publisher:
        publisher.publish_event(*store_events(tmp_path, make_event(101)))
        wait_until(lambda: len(get_alarms()) > 100)

    assert [alarm["id"] for alarm in get_alarms()] == list(range(1, 102))
    assert read_queue(tmp_path) == []


def test_unacknowledged_alarms_are_republished_after_broker_restart(tmp_path, process_group, broker):
    subscriber_config, get_alarms = broker
    # The bridge forwards to the subscriber's broker, so no alarm can precede the subscription.
    port, config_path = find_free_port(), tmp_path / "bridge.conf"
    config_path.write_text(
        f"listener {port} 127.0.0.1\nallow_anonymous true\n"
        f"connection bridge\naddress 127.0.0.1:{subscriber_config.port}\ntopic plant/voltage out 1\n"
    )
    first_broker = start_broker(process_group, config_path)

    with run_publisher(tmp_path, BrokerConfig(host="127.0.0.1", port=port)) as publisher:
        wait_until(lambda: " as pqd-" in first_broker.log.read_text())
        first_broker.popen.send_signal(signal.SIGSTOP)
        for event_id in range(1, 31):
            publisher.publish_event(make_event(event_id))
        wait_until(lambda: len(read_queue(tmp_path)) == 30)
        first_broker.kill()
        assert get_alarms() == []
        start_broker(process_group, config_path)
        wait_until(lambda: len(get_alarms()) >= 30)

    assert [alarm["id"] for alarm in get_alarms()] == list(range(1, 31))
    assert read_queue(tmp_path) == []


def test_restart_queues_missed_events_and_closes_open_alarms(tmp_path):
    store_events(tmp_path, make_event(1))  # Before the first publisher starts.
    with run_publisher(tmp_path, UNREACHABLE_BROKER) as publisher:
        publisher.publish_event(*store_events(tmp_path, make_event(2, open=True)))
    store_events(tmp_path, make_event(3))

    with run_publisher(tmp_path, UNREACHABLE_BROKER):
        pass

    assert read_queue(tmp_path) == [(2, True, False), (2, True, True), (3, False, False)]


def test_recovered_alarm_has_circuit_name_and_source(tmp_path):
    with run_publisher(tmp_path, UNREACHABLE_BROKER):
        pass
    store_events(tmp_path, make_event(1, circuit_name="Quay / relay 7", source="/relays/r7.cfg"))

    with run_publisher(tmp_path, UNREACHABLE_BROKER):
        pass

    with AlarmQueue(tmp_path) as queue:
        (alarm,) = (json.loads(payload) for _, payload in queue.pending_alarms)
    assert (alarm["circuit_name"], alarm["source"]) == ("Quay / relay 7", "/relays/r7.cfg")


def test_events_stored_while_alarms_were_disabled_are_not_queued(tmp_path):
    with run_publisher(tmp_path, UNREACHABLE_BROKER):
        pass
    disable_alarms(tmp_path)
    store_events(tmp_path, make_event(1))

    with run_publisher(tmp_path, UNREACHABLE_BROKER):
        pass

    assert read_queue(tmp_path) == []


def test_silence_suppresses_new_alarms_but_closes_open_ones(tmp_path):
    with run_publisher(tmp_path, UNREACHABLE_BROKER) as publisher, SiteStore(tmp_path) as site:
        publisher.publish_event(open_event := make_event(1, open=True))
        wait_until(lambda: publisher.get_status().queued_count)
        add_silence(site, "sag", None, timedelta(hours=1), after_event=0)
        for event in replace(open_event, open=False), make_event(2), make_event(3, "swell"):
            publisher.publish_event(event)

    assert read_queue(tmp_path) == [(1, True, False), (1, False, False), (3, False, False)]


def test_full_queue_drops_oldest_alarms_and_full_disk_drops_none(tmp_path):
    with AlarmQueue(tmp_path, limit=3) as queue:
        queue.db.execute("PRAGMA max_page_count = 1")  # The file cannot grow.
        for event_id in range(1, 6):
            queue.add_alarm(make_event(event_id), str(event_id) * 9000)
            queue.save_changes()
        with pytest.raises(StorageUnavailableError, match="full"), queue.transaction():
            queue.put(proof="x" * 9000)
        queue.db.execute("PRAGMA max_page_count = 1000")
        queue.save_changes()

    with AlarmQueue(tmp_path) as queue:
        assert [payload[0] for _, payload in queue.pending_alarms] == ["3", "4", "5"]
        assert queue.dropped_count == 2


@pytest.mark.parametrize(
    "options",
    [{"alarm_topic": topic} for topic in ("a/#", "+/b", "$SYS/a", "", "a\0", "a" * 300)]
    + [{"alarm_broker": "a"}],
)
def test_invalid_or_missing_alarm_topic_is_rejected(options):
    with pytest.raises(InputError, match="--alarm-topic"):
        load_settings(StartSettings, None, options)


def test_alarms_and_event_upload_are_disabled_by_default():
    assert StartSettings().get_alarm_broker() is None
    assert not StartSettings().share_events
