import msgpack
import pytest

from pqd_coordinator.storage import store
from pqd_shared.protocol.frames import RejectedMessage, build_topic
from pqd_shared.protocol.keys import seal
from pqd_shared.protocol.messages import Heartbeat
from pqd_shared.protocol.summaries import build_events_context
from support.federation import (
    build_summary,
    capture_messages,
    clear_message_filter,
    deliver_to_coordinator,
    encode_site_message,
)


@pytest.fixture
def harness(make_harness):
    harness = make_harness(("mg1", "mg2"), min_sites=3)
    harness.run(1)
    return harness


def upload_summaries(harness, *summaries, site="mg1"):
    client = harness.sites[site].state_machine
    client.upload_summaries(summaries, harness.now_s)
    return harness.run_until(lambda: not client.pending_summaries, 5)


def read_events(harness, columns):
    return [tuple(row) for row in harness.store.db.execute(f"SELECT {columns} FROM events ORDER BY id")]


def test_summary_is_encrypted_and_stored_under_its_sender(harness):
    heartbeats = capture_messages(harness, "hello")

    assert upload_summaries(harness, build_summary(7, kind="interruption"))

    assert read_events(harness, "site, event_id, kind, magnitude_pu") == [("mg1", 7, "interruption", 0.6)]
    assert not any(b"interruption" in heartbeat.payload for heartbeat in heartbeats)


def test_closed_event_replaces_the_open_one_and_is_final(harness):
    opening, end = build_summary(open=True, duration_s=0.1), build_summary(duration_s=9.0)

    for summary in opening, end, opening:
        assert upload_summaries(harness, summary)

    assert read_events(harness, "open, duration_s") == [(0, 9.0)]


def test_lost_receipt_causes_no_duplicate_row(harness):
    capture_messages(harness, "receipt", lose=True)
    assert not upload_summaries(harness, build_summary())
    clear_message_filter(harness)

    assert harness.run_until(lambda: not harness.sites["mg1"].state_machine.pending_summaries, 700)
    assert read_events(harness, "event_id") == [(1,)]


def test_unstored_summary_gets_no_receipt(harness):
    harness.store.db.execute("PRAGMA query_only = ON")

    assert not upload_summaries(harness, build_summary())


def test_event_limit_applies_per_site(harness, monkeypatch):
    monkeypatch.setattr(store, "EVENTS_PER_SITE", 3)
    upload_summaries(harness, build_summary(1), site="mg2")

    upload_summaries(harness, *map(build_summary, range(1, 11)))

    assert read_events(harness, "site, event_id") == [("mg2", 1), ("mg1", 8), ("mg1", 9), ("mg1", 10)]


def build_heartbeat(harness, events, sealed_by="mg1"):
    context = build_events_context(build_topic(harness.invite.federation, "up", sealed_by))
    sealed = seal(harness.invite.sealing_key, msgpack.packb(events), context)
    return encode_site_message(harness, "mg1", Heartbeat(counter=99, fingerprints=(), events=sealed))


@pytest.mark.parametrize(
    "change",
    [{"kind": "<b>"}, {"label": "=1+1"}, {"kind": "sag\n"}, {"at": 1e300}, {"magnitude_pu": float("nan")}],
)
def test_malformed_summary_is_rejected(harness, change):
    effects = deliver_to_coordinator(
        harness, build_heartbeat(harness, [build_summary().model_dump() | change])
    )

    assert effects[-1] == RejectedMessage("mg1", "its events are not well-formed")


def test_summary_sealed_by_another_site_is_rejected(harness):
    effects = deliver_to_coordinator(
        harness, build_heartbeat(harness, [build_summary().model_dump()], sealed_by="mg2")
    )

    assert effects[-1] == RejectedMessage("mg1", "its events were not sealed by this site")
