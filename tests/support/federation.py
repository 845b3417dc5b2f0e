"""Helpers for the tests that drive a `pqd_lab.testing.harness.FederationHarness`."""

import shutil
import sqlite3
from contextlib import closing

import msgpack

from pqd_coordinator.storage.schema import DATABASE
from pqd_shared.protocol.frames import build_topic, encode_frame
from pqd_shared.protocol.keys import SIGNATURE_BYTES
from pqd_shared.protocol.summaries import EventSummary


def decode_body(message):
    return msgpack.unpackb(message.payload[SIGNATURE_BYTES + 1 :])


def matches_message(message, kind, site=None):
    return decode_body(message)["kind"] == kind and site in (None, message.topic.rpartition("/")[2])


def capture_messages(harness, kind, site=None, lose=False):
    """Return a list that collects later messages of `kind` to or from `site`. `lose` also drops them."""
    captured, previous_filter = [], harness.message_filter

    def filter_message(message):
        if matches_message(message, kind, site):
            captured.append(message)
            if lose:
                return False
        return previous_filter(message)

    harness.message_filter = filter_message
    return captured


def clear_message_filter(harness):
    harness.message_filter = lambda _: True


def run_until_waiting_for(harness, site="mg3"):
    """Run until the round lacks only the update of `site`, and return its undelivered chunks."""
    chunks = capture_messages(harness, "update", site, lose=True)
    assert harness.run_until(lambda: chunks and not harness.message_queue)
    clear_message_filter(harness)
    return chunks


def deliver_to_coordinator(harness, message):
    """Return the server state machine's effects for `message`, without running them."""
    return harness.coordinator.receive_message(message.topic, message.payload, harness.now_s)


def deliver_to_site(harness, message):
    """Return the client state machine's effects for `message`, without running them."""
    site = harness.sites[message.topic.rpartition("/")[2]]
    return site.state_machine.receive_message(message.topic, message.payload, harness.now_s)


def encode_site_message(harness, site, message, signer=None):
    topic = build_topic(harness.invite.federation, "up", site)
    return encode_frame(signer or harness.sites[site].identity, topic, message)


def get_accepted_sites(result):
    return sorted(site for site, verdict in result.verdicts.items() if verdict.standing == "used")


def run_until_idle(harness):
    assert harness.run_until(lambda: harness.coordinator.state == "idle" and not harness.message_queue)


def restart_coordinator(harness):
    harness.stop_coordinator()
    harness.start_coordinator()


def copy_state(harness, destination):
    shutil.copytree(harness.directory, destination, ignore=shutil.ignore_patterns(f"{DATABASE}*"))
    with closing(sqlite3.connect(destination / DATABASE)) as copy:
        harness.store.db.backup(copy)
    return destination


def restore_state(harness, copy):
    """Replace the state directory with `copy`, bypassing `restore` and so its new epoch."""
    harness.stop_coordinator()
    shutil.rmtree(harness.directory)
    shutil.copytree(copy, harness.directory)
    harness.start_coordinator()


def build_summary(event_id=1, **changes):
    defaults = {"at": 1.8e9 + event_id, "kind": "sag", "circuit": 0, "phases": "A", "duration_s": 0.2}
    defaults |= {"open": False, "end_unknown": False, "magnitude_pu": 0.6, "label": "Sag", "itic": "outside"}
    return EventSummary(event_id=event_id, **defaults | changes)
