"""Messages that a misbehaving site or an unauthenticated sender sends to the coordinator."""

import itertools
import os
from collections.abc import Iterator

from pqd_lab.testing.stub_client import StubClient
from pqd_shared.limits import CHUNK_BYTES
from pqd_shared.model.registry import DEFAULT_NETWORK, WEIGHT_TYPE, load_network
from pqd_shared.protocol.frames import OutgoingMessage, build_topic, encode_frame
from pqd_shared.protocol.keys import SEAL_OVERHEAD_BYTES
from pqd_shared.protocol.messages import Heartbeat, Message, UpdateChunk
from pqd_shared.protocol.transfer import count_chunks, split_chunks


def build_update_chunks(site: StubClient, fraction: float = 1) -> list[OutgoingMessage]:
    """Return the first `fraction` of the signed chunks of a random update for the open round, if any."""
    manifest = site.state_machine.manifest
    if not (manifest and manifest.assignment):
        return []
    payload = os.urandom(load_network(DEFAULT_NETWORK).size * WEIGHT_TYPE.itemsize + SEAL_OVERHEAD_BYTES)
    chunks = split_chunks(payload, range(int(count_chunks(len(payload)) * fraction)))
    header = {"round": manifest.assignment.round, "base": manifest.release.version, "samples": 1}
    return [_sign_message(site, UpdateChunk.model_validate(header | chunk)) for chunk in chunks]


def build_heartbeats(site: StubClient) -> list[OutgoingMessage]:
    """Return one heartbeat that requests every chunk of the model."""
    client = site.state_machine
    client.counter += 1
    fingerprints = (client.global_model.release.fingerprint[:12],) if client.global_model else ()
    heartbeat = Heartbeat(counter=client.counter, fingerprints=fingerprints, offer="x", wants=(*range(64),))
    return [_sign_message(site, heartbeat)]


def generate_junk_messages(federation: str, victim: str) -> Iterator[OutgoingMessage]:
    """Yield unsigned messages in rotation: under a new name, under `victim`, and over the size limit."""
    for index in itertools.count():
        yield OutgoingMessage(build_topic(federation, "up", f"nobody{index}"), os.urandom(CHUNK_BYTES))
        yield OutgoingMessage(build_topic(federation, "up", victim), os.urandom(CHUNK_BYTES))
        yield OutgoingMessage(build_topic(federation, "up", "nobody"), bytes(4 * CHUNK_BYTES))


def _sign_message(site: StubClient, message: Message) -> OutgoingMessage:
    return encode_frame(site.identity, build_topic(site.invite.federation, "up", site.name), message)
