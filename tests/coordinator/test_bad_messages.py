"""Each invalid message is rejected with its reason, and the round continues."""

import os

import numpy as np
import pytest

from pqd_lab.testing import hostile
from pqd_shared.limits import HEARTBEAT_BURST, MAX_MESSAGE_BYTES, MODEL_BURST, REJECTION_BURST
from pqd_shared.protocol.frames import OutgoingMessage, RejectedMessage, build_topic, sign_body
from pqd_shared.protocol.keys import SIGNATURE_BYTES, Identity
from pqd_shared.protocol.messages import Heartbeat, HeartbeatRequest, UpdateChunk
from support.federation import (
    capture_messages,
    decode_body,
    deliver_to_coordinator,
    encode_site_message,
    get_accepted_sites,
    matches_message,
    run_until_waiting_for,
)

ALL_SITES = ["mg1", "mg2", "mg3"]


@pytest.fixture
def harness(make_harness):
    return make_harness()


def decode_chunk(message, **changes):
    return UpdateChunk(**decode_body(message) | {"base": tuple(decode_body(message)["base"])} | changes)


def test_forged_update_is_rejected_and_logged(harness, caplog):
    for chunk in run_until_waiting_for(harness):
        harness.deliver(encode_site_message(harness, "mg3", decode_chunk(chunk), signer=Identity.generate()))

    assert "mg3" not in harness.coordinator.round.updates
    assert caplog.text.count("Refused a message from mg3: it is not signed with a key that is trusted") == 1
    assert get_accepted_sites(harness.run_next_round()) == ALL_SITES


def test_message_on_another_sites_topic_is_rejected(harness):
    chunk = run_until_waiting_for(harness)[0]

    for message in (
        OutgoingMessage(chunk.topic.replace("mg3", "mg1"), chunk.payload),
        encode_site_message(harness, "mg3", decode_chunk(chunk), signer=harness.sites["mg1"].identity),
    ):
        assert "not signed with a key that is trusted" in deliver_to_coordinator(harness, message)[0].reason


def test_invite_key_can_sign_only_a_join(harness):
    chunk = run_until_waiting_for(harness)[0]

    rejection = deliver_to_coordinator(
        harness,
        encode_site_message(harness, "mg3", decode_chunk(chunk), signer=Identity(harness.invite.secret)),
    )[0]

    assert rejection == RejectedMessage("mg3", "it is not signed with the site's own key")


def test_update_sealed_by_another_site_is_rejected(harness):
    harness.sites["mg2"].train = lambda _: None
    for chunk in run_until_waiting_for(harness):
        harness.deliver(encode_site_message(harness, "mg2", decode_chunk(chunk)))

    result = harness.run_next_round()

    assert get_accepted_sites(result) == ["mg1", "mg3"]
    assert "not sealed by this site" in result.verdicts["mg2"].reason


def test_replayed_update_is_rejected(harness):
    captured = run_until_waiting_for(harness)[0]
    harness.run_next_round()

    assert deliver_to_coordinator(harness, captured) == [
        RejectedMessage("mg3", "it is for round 1; round 2 is open")
    ]


def test_update_after_the_last_round_is_rejected(make_harness):
    harness = make_harness(rounds=1)
    late = capture_messages(harness, "update", "mg3", lose=True)
    assert get_accepted_sites(harness.run_next_round(200)) == ["mg1", "mg2"]

    assert deliver_to_coordinator(harness, late[0]) == [
        RejectedMessage("mg3", "it is for round 1; no round is open")
    ]


def test_duplicate_chunk_is_rejected(harness):
    first, *rest = run_until_waiting_for(harness)
    assert deliver_to_coordinator(harness, first) == []

    assert deliver_to_coordinator(harness, first) == [
        RejectedMessage("mg3", "it repeats a chunk that has already arrived")
    ]
    harness.message_queue.extend(rest)
    assert get_accepted_sites(harness.run_next_round(0)) == ALL_SITES


def test_first_complete_update_is_kept(harness):
    run_until_waiting_for(harness)
    first = harness.coordinator.round.updates["mg1"].update

    effects = [
        deliver_to_coordinator(harness, chunk) for chunk in hostile.build_update_chunks(harness.sites["mg1"])
    ]

    assert all(
        effect == [RejectedMessage("mg1", "the site has already answered round 1")] for effect in effects
    )
    assert harness.coordinator.round.updates["mg1"].update is first


def test_oversized_signed_message_is_rejected(harness):
    chunk = run_until_waiting_for(harness)[0]
    message = sign_body(harness.sites["mg3"].identity, chunk.topic, bytes(MAX_MESSAGE_BYTES))

    assert deliver_to_coordinator(harness, message) == [
        RejectedMessage("mg3", "it is over the limit of 16,000 bytes")
    ]


@pytest.mark.parametrize(
    ("value", "reason"), [(np.nan, "not finite"), (-np.inf, "not finite"), (1e30, "by more than 10,000")]
)
def test_non_finite_or_huge_value_invalidates_the_update(make_harness, value, reason):
    harness = make_harness(defense="fedavg")
    harness.sites["mg2"].train = lambda task: np.r_[np.zeros(len(task.base) - 1), value]

    result = harness.run_next_round(10)

    assert get_accepted_sites(result) == ["mg1", "mg3"]
    assert reason in result.verdicts["mg2"].reason
    assert np.isfinite(harness.store.load_model().weights).all()


def test_update_of_the_wrong_size_is_rejected(harness, caplog):
    harness.sites["mg2"].train = lambda task: np.zeros(len(task.base) + 1)

    assert get_accepted_sites(harness.run_next_round(200)) == ["mg1", "mg3"]
    assert "mg2: it is the wrong size for the network" in caplog.text


@pytest.mark.parametrize("name", ["coordinator", "MG3", "", "a" * 33, "\x1b[2J"])
def test_invalid_site_name_is_rejected_without_echo(harness, name):
    message = OutgoingMessage(build_topic(harness.invite.federation, "up", name), b"x")

    assert deliver_to_coordinator(harness, message) == [
        RejectedMessage("an unauthenticated sender", "its topic names no site")
    ]


def test_coordinator_message_kind_from_a_site_is_rejected(harness):
    run_until_waiting_for(harness)

    assert deliver_to_coordinator(
        harness, encode_site_message(harness, "mg1", HeartbeatRequest(heard=1))
    ) == [RejectedMessage("mg1", "sites do not send a call")]


def test_replayed_heartbeats_do_not_keep_a_site_online(harness):
    heartbeats = capture_messages(harness, "hello", "mg3")
    harness.run_next_round()
    harness.stop_site("mg3")

    for _ in range(10):
        harness.advance_clock(5)
        assert RejectedMessage("mg3", "it repeats an earlier heartbeat") in deliver_to_coordinator(
            harness, heartbeats[-1]
        )

    assert not harness.coordinator.sites["mg3"].is_online(harness.now_s)


def test_replays_do_not_consume_the_heartbeat_limit(harness):
    heartbeats = capture_messages(harness, "hello", "mg3")
    run_until_waiting_for(harness)
    for _ in range(5 * HEARTBEAT_BURST):
        deliver_to_coordinator(harness, heartbeats[0])

    assert matches_message(
        deliver_to_coordinator(harness, hostile.build_heartbeats(harness.sites["mg3"])[0])[-1], "manifest"
    )


@pytest.mark.parametrize("change", [{"network": "lstm"}, {"trained": False}, {"version": (9, 0)}])
def test_altered_release_does_not_begin_an_epoch(harness, change):
    run_until_waiting_for(harness)
    release = harness.coordinator.model.release

    harness.deliver(
        encode_site_message(
            harness, "mg1", Heartbeat(counter=99, fingerprints=(), holds=release.model_copy(update=change))
        )
    )

    assert harness.store.get_newest_version() == release.version


def test_heartbeat_flood_gets_bounded_replies(harness):
    run_until_waiting_for(harness)

    for _ in range(300):
        harness.deliver(hostile.build_heartbeats(harness.sites["mg1"])[0])

    assert (
        0 < sum(matches_message(message, "manifest") for message in harness.message_queue) <= HEARTBEAT_BURST
    )
    assert sum(len(message.payload) for message in harness.message_queue) < (MODEL_BURST + 1) * len(
        harness.coordinator.model.content
    )


def test_floods_and_partial_updates_do_not_extend_the_round(make_harness):
    harness = make_harness(("mg1", "mg2", "mg3", "flooder", "partial"))
    for name in "flooder", "partial":
        harness.sites[name].train = lambda _: None
    harness.run(3)
    junk_messages = hostile.generate_junk_messages(harness.invite.federation, "mg1")

    for _ in range(98):
        harness.message_queue.extend(hostile.build_update_chunks(harness.sites["partial"], 0.5))
        harness.message_queue.extend(hostile.build_heartbeats(harness.sites["flooder"]))
        harness.message_queue.extend(next(junk_messages) for _ in range(12))
        harness.run(1)

    assert not harness.rounds
    assert get_accepted_sites(harness.run_next_round(2)) == ALL_SITES
    assert len(harness.coordinator.sites) == 5


def test_unauthenticated_senders_get_bounded_rejections_and_log_lines(harness, caplog):
    harness.message_queue.clear()

    for number in range(500):
        harness.deliver(
            OutgoingMessage(
                build_topic(harness.invite.federation, "up", f"s{number}"), os.urandom(2 * SIGNATURE_BYTES)
            )
        )

    assert len(harness.message_queue) == REJECTION_BURST
    assert len(caplog.records) == 100
