"""`ClientStateMachine`, with an untrusted broker and a metered, lossy link."""

import pytest

from pqd_agent.federation.state_machine import DatasetInfo
from pqd_shared.protocol.frames import RejectedMessage, encode_frame
from pqd_shared.protocol.keys import Identity
from pqd_shared.protocol.messages import HeartbeatRequest, Rejection
from support.federation import (
    build_summary,
    capture_messages,
    clear_message_filter,
    decode_body,
    deliver_to_site,
    get_accepted_sites,
    run_until_idle,
    run_until_waiting_for,
)

HOUR_S = 3600


@pytest.fixture
def harness(make_harness):
    return make_harness(("mg3",))


def test_message_not_signed_by_the_coordinator_is_rejected(harness):
    forged = encode_frame(
        Identity.generate(), harness.sites["mg3"].state_machine.subscription, HeartbeatRequest(heard=1)
    )

    (rejection,) = deliver_to_site(harness, forged)

    assert "not signed" in rejection.reason


@pytest.mark.parametrize("restarted", [False, True])
def test_replays_cannot_take_a_site_back_to_an_older_model(harness, restarted):
    manifests, chunks = capture_messages(harness, "manifest"), capture_messages(harness, "model")
    harness.run_next_round()
    run_until_waiting_for(harness)
    if restarted:
        harness.start_site("mg3")

    effects = [effect for message in manifests + chunks for effect in deliver_to_site(harness, message)]

    assert {type(effect) for effect in effects} == {RejectedMessage}
    assert harness.sites["mg3"].state_machine.global_model.release.version == (1, 1)


def test_rejection_of_another_frame_is_ignored(harness):
    site = harness.sites["mg3"].state_machine

    rejection = Rejection(answers=bytes(32), reason="No.")

    assert deliver_to_site(harness, encode_frame(harness.store.identity, site.subscription, rejection)) == []
    assert site.error is None


def test_replayed_heartbeat_requests_are_rate_limited(harness):
    run_until_idle(harness)
    request, heartbeats = harness.coordinator.on_connected()[0], capture_messages(harness, "hello")

    for _ in range(300):
        harness.publish_if_connected(request)
        harness.run(2, step_s=2)

    assert len(heartbeats) <= 32


def test_status_change_is_sent_when_a_manifest_arrives_first(harness):
    run_until_idle(harness)
    site = harness.sites["mg3"]
    site.on_connected(harness.now_s)
    site.dataset_info = DatasetInfo("more", 1)
    site.on_tick(harness.now_s)

    harness.run(3)

    assert harness.coordinator.sites["mg3"].status.dataset_revision == "more"


@pytest.mark.parametrize("kind", ["update", "model"])
def test_lost_chunks_are_resent_with_backoff(harness, kind):
    lost = capture_messages(harness, kind, lose=True)

    harness.run(HOUR_S, step_s=2)

    assert 5 < sum(decode_body(chunk)["index"] == 0 for chunk in lost) < 20
    clear_message_filter(harness)
    assert get_accepted_sites(harness.run_next_round(700)) == ["mg3"]


def test_delayed_chunks_are_not_resent(harness):
    chunks = capture_messages(harness, "update")
    harness.run_until(lambda: chunks)

    while not harness.rounds:  # One message every five seconds, as at 3 kB/s.
        harness.advance_clock(5)
        if harness.message_queue and harness.message_filter(message := harness.message_queue.popleft()):
            harness.deliver(message)

    assert len(chunks) == decode_body(chunks[0])["count"]


def test_unanswered_heartbeats_back_off_and_omit_events(harness):
    run_until_idle(harness)
    harness.stop_coordinator()
    harness.sites["mg3"].state_machine.upload_summaries([build_summary()], harness.now_s)
    heartbeats = capture_messages(harness, "hello")

    harness.run(HOUR_S, step_s=2)
    assert len(heartbeats) < 16
    assert sum(bool(decode_body(heartbeat)["events"]) for heartbeat in heartbeats) == 1

    harness.start_coordinator()
    assert harness.run_until(lambda: not harness.sites["mg3"].state_machine.pending_summaries, 6)


def test_site_without_data_downloads_models_at_the_idle_heartbeat_interval(make_harness):
    harness = make_harness()
    harness.sites["mg2"].train = lambda _: None
    harness.add_site("watcher").dataset_info = DatasetInfo()
    harness.run(5)
    heartbeats = capture_messages(harness, "hello", "watcher")

    harness.run_next_round()
    assert heartbeats == []

    harness.run(1)
    assert harness.sites["watcher"].state_machine.global_model.release.version == (1, 1)
