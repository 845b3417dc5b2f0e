"""What the coordinator and a site report about each other: liveness, waits and exclusions."""

import time
from collections import deque
from datetime import datetime

import pytest

from pqd_agent.federation.state_machine import DatasetInfo
from pqd_coordinator.rounds.schedule import Schedule
from pqd_coordinator.status import describe_activity, get_federation_status, require_site
from pqd_shared.mqtt.inbox import Connected
from pqd_shared.protocol.exclusions import seal_exclusion
from pqd_shared.protocol.messages import STOPPED, Exclusion
from pqd_shared.storage.paths import lock_state_directory
from support.federation import capture_messages, get_accepted_sites, restart_coordinator, run_until_idle

ALL_SITES = ["mg1", "mg2", "mg3"]


def get_site_status(harness, name):
    harness.service.save_status()
    with lock_state_directory(harness.directory):
        return require_site(get_federation_status(harness.directory), name)


def test_last_seen_is_the_time_of_the_last_message(make_harness, monkeypatch):
    harness = make_harness(min_sites=4)
    monkeypatch.setattr(time, "time", lambda: 1.8e9 + harness.now_s)
    harness.run(0)
    harness.stop_site("mg3")

    for expected_state in "online", "offline":
        harness.run(1000, step_s=50)
        status = get_site_status(harness, "mg3")
        assert status["state"] == expected_state
        assert datetime.fromisoformat(status["last_seen"]).timestamp() == 1.8e9


def test_goodbye_takes_a_site_offline_at_once_and_keeps_it_a_participant(make_harness):
    harness = make_harness(min_sites=4)
    harness.run(1)
    goodbye = harness.sites["mg3"].state_machine.build_goodbye(STOPPED)

    harness.deliver(goodbye)

    assert get_site_status(harness, "mg3")["state"] == "offline"
    assert sorted(harness.coordinator.sites.get_participants()) == ALL_SITES
    harness.start_site("mg3")
    harness.run(0)
    harness.deliver(goodbye)  # A replay.
    assert get_site_status(harness, "mg3")["state"] == "online"


def test_will_takes_an_idle_site_offline_within_40_s_and_a_replay_does_not(make_harness):
    harness = make_harness(min_sites=4)
    harness.run(1)
    wills = [harness.sites[name].state_machine.build_will() for name in ("mg2", "mg3")]
    harness.stop_site("mg3")

    for will in wills * 20:
        harness.deliver(will)
    harness.run(40)

    assert [get_site_status(harness, name)["state"] for name in ALL_SITES] == ["online", "online", "offline"]
    harness.start_site("mg3")
    harness.run(100)
    assert get_site_status(harness, "mg3")["state"] == "online"


def test_site_lost_during_a_broker_outage_is_offline_40_s_after_the_reconnection(make_harness):
    harness = make_harness(min_sites=4)
    harness.run(1)
    harness.stop_site("mg3")

    harness.service.handle_item(Connected())
    harness.run(40)

    assert [get_site_status(harness, name)["state"] for name in ALL_SITES] == ["online", "online", "offline"]


def test_site_on_a_3_kb_per_s_link_is_used_in_every_round_and_stays_online(make_harness):
    harness, link_queue, credit_bytes = make_harness(rounds=3, deadline_s=300), deque(), 0
    # Both directions share the link, so heartbeats queue behind the model's chunks.
    harness.message_filter = lambda message: not message.topic.endswith("/mg3") or link_queue.append(message)

    while len(harness.rounds) < 3 and harness.now_s < 1000:
        harness.run(1)
        credit_bytes = credit_bytes + 3000 if link_queue else 0
        while link_queue and credit_bytes >= len(link_queue[0].payload):
            credit_bytes -= len(link_queue[0].payload)
            harness.deliver(link_queue.popleft())
        assert harness.coordinator.sites["mg3"].is_online(harness.now_s)
        assert not harness.sites["mg3"].state_machine.is_coordinator_silent(harness.now_s)

    assert [get_accepted_sites(result) for result in harness.rounds] == [ALL_SITES] * 3


def test_idle_status_gives_the_time_at_which_the_interval_ends(make_harness, monkeypatch):
    harness = make_harness(("mg1",), interval_s=3600)
    harness.coordinator.schedule = Schedule(completed_rounds=20)
    monkeypatch.setattr(time, "time", lambda: 1.8e9 + harness.now_s)
    assert harness.run_until(lambda: harness.coordinator.state != "idle")
    run_start_s = harness.now_s
    run_until_idle(harness)
    harness.sites["mg1"].dataset_info = DatasetInfo("more", 100)
    harness.run(5)

    activity = harness.store.get("activity")
    assert datetime.fromisoformat(activity["next_run_at"]).timestamp() == 1.8e9 + run_start_s + 3600
    assert describe_activity(activity).startswith("idle: new data will start more rounds from 2027-")
    assert "--interval" in describe_activity(activity)


def test_status_of_a_round_with_one_site_is_singular(make_harness):
    harness = make_harness(("mg1",))
    harness.sites["mg1"].train = lambda _: None
    harness.run(5)

    assert describe_activity(harness.store.get("activity")) == "training: round 1, answered by 0 of 1 site"


def test_exclusion_counts_consecutive_rounds_survives_a_restart_and_ends_with_a_used_update(make_harness):
    harness = make_harness()
    site = harness.sites["mg3"]
    honest_train, site.train = site.train, lambda task: task.base * float("nan")
    harness.run_next_round()
    harness.run_next_round()
    harness.service.save_status()
    site.train = lambda _: None
    restart_coordinator(harness)
    harness.run(3)

    exclusion = site.state_machine.exclusion
    assert (exclusion.round, exclusion.round_count) == (2, 2)
    assert "not finite" in exclusion.reason
    assert harness.sites["mg1"].state_machine.exclusion is None

    harness.run_next_round(200)
    site.train = honest_train
    assert harness.run_until(lambda: site.state_machine.exclusion.round == 3)
    assert site.state_machine.exclusion.reason == "Its update had not arrived when the round closed."
    assert harness.run_until(lambda: site.state_machine.exclusion is None)


def test_exclusion_reason_is_not_readable_on_the_wire(make_harness):
    harness = make_harness()
    site, manifests = harness.sites["mg3"], capture_messages(harness, "manifest", "mg3")
    site.train = lambda task: task.base * float("nan")

    assert harness.run_until(lambda: site.state_machine.exclusion)

    assert "not finite" in site.state_machine.exclusion.reason
    assert manifests and not any(b"finite" in manifest.payload for manifest in manifests)


@pytest.mark.parametrize("sealing_key", [b"", b"short", bytes(32)])
def test_invalid_sealing_key_gives_no_exclusion(sealing_key):
    assert seal_exclusion(sealing_key, "down", Exclusion(round=1, round_count=1, reason="Late.")) == b""


def test_error_of_the_round_listener_is_not_reported_as_a_full_disk(make_harness):
    harness = make_harness()

    def write_to_closed_output(*_):
        raise BrokenPipeError

    harness.service._on_round = write_to_closed_output

    with pytest.raises(BrokenPipeError):
        harness.run(10)
    assert (harness.service.storage_error, harness.store.get_newest_version()) == (None, (1, 1))
