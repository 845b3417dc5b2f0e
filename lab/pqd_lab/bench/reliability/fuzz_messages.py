"""Sends mutated messages, with and without a valid signature, to both sides of an open round."""

import tempfile
from collections import defaultdict
from pathlib import Path
from random import Random
from typing import Any

import msgpack

from pqd_coordinator.rounds.state_machine import RoundConfig
from pqd_lab.bench.reliability.mutation import FuzzReport, mutate_bytes, mutate_value
from pqd_lab.testing.harness import FederationHarness
from pqd_shared.protocol.frames import OutgoingMessage, RejectedMessage, decode_frame, sign_body
from pqd_shared.protocol.keys import SIGNATURE_BYTES, Identity, seal
from pqd_shared.protocol.messages import PROTOCOL, Rejection
from pqd_shared.protocol.summaries import EventSummary, build_events_context

_CASES_PER_HARNESS = 2_000  # Invalid signed messages get a site blocked, which would hide the code behind.
_STEP_S = 0.1  # Long enough for most heartbeats to pass the rate limit.
_SUMMARY = EventSummary(
    event_id=1,
    at=1.8e9,
    kind="sag",
    circuit=0,
    phases="AB",
    duration_s=0.2,
    open=False,
    end_unknown=False,
    magnitude_pu=0.6,
    label="Sag",
    itic="outside",
)


class AcceptedForgeryError(Exception):
    pass


def fuzz_messages(cases: int, seed: int) -> FuzzReport:
    report, rng = FuzzReport(), Random(seed)
    while report.cases < cases:
        with (
            tempfile.TemporaryDirectory() as directory,
            FederationHarness(Path(directory), (), RoundConfig(min_sites=2)) as harness,
        ):
            fuzzer = _Fuzzer(harness, rng)
            for _ in range(min(_CASES_PER_HARNESS, cases - report.cases)):
                with report.run_case(f"message {report.cases}"):
                    report.outcomes[fuzzer.send_mutation()] += 1
    return report


class _Fuzzer:
    """Holds a federation in an open round, with one site's chunks undelivered in each direction."""

    def __init__(self, harness: FederationHarness, rng: Random) -> None:
        self._harness, self._rng = harness, rng
        self._frames: dict[str, list[OutgoingMessage]] = defaultdict(list)
        harness.message_filter = self._record_message
        harness.add_site("uploads").state_machine.upload_summaries([_SUMMARY], 0)
        harness.add_site("downloads")
        wrong_invite = harness.invite.model_copy(update={"secret": Identity.generate().secret})
        harness.add_site("uninvited", wrong_invite)
        harness.run(5)
        harness.publish_if_connected(harness.coordinator.on_connected()[0])
        harness.run(0)
        self._kinds = sorted(self._frames)

    def send_mutation(self) -> str:
        original = self._rng.choice(self._frames[self._rng.choice(self._kinds)])
        self._harness.advance_clock(_STEP_S)
        self._harness.message_queue.clear()
        return self._send_forgery(original) if self._rng.random() < 0.5 else self._send_signed(original)

    def _record_message(self, message: OutgoingMessage) -> bool:
        kind, name = _decode_fields(message)["kind"], message.topic.rpartition("/")[2]
        if name != "uninvited" or kind == "rejection":
            self._frames[kind].append(message)
        return (kind, name) not in (("update", "uploads"), ("model", "downloads"))

    def _send_forgery(self, original: OutgoingMessage) -> str:
        """Send `original` with its old signature, but mutated bytes, a mutated field or another topic."""
        harness, (topic, payload) = self._harness, (original.topic, original.payload)
        prefix, _, name = topic.rpartition("/")
        if self._rng.random() < 0.1:
            name = self._rng.choice([other for other in harness.sites if other != name])
        elif self._rng.random() < 0.5:
            payload = payload[:SIGNATURE_BYTES] + self._mutate_body(_decode_fields(original))
        if payload == original.payload and f"{prefix}/{name}" == topic:
            payload = mutate_bytes(payload, self._rng)
        receiver = harness.coordinator if prefix.endswith("/up") else harness.sites[name].state_machine
        first_effect, *other_effects = receiver.receive_message(f"{prefix}/{name}", payload, harness.now_s)
        if not isinstance(first_effect, RejectedMessage) or not all(map(self._is_rejection, other_effects)):
            raise AcceptedForgeryError(f"{prefix}/{name} {payload[:100].hex()}")
        return "forged and refused"

    def _send_signed(self, original: OutgoingMessage) -> str:
        """Send a mutation of `original` with a valid signature, to reach the parser and the round logic."""
        harness, fields = self._harness, _decode_fields(original)
        *_, direction, name = original.topic.split("/")
        site = harness.sites[name]
        signer = harness.store.identity if direction == "down" else site.identity
        if fields["kind"] == "join":
            signer = Identity(site.invite.secret)
        elif fields["kind"] == "manifest":
            fields |= {"heard": site.state_machine.counter, "serial": round(harness.now_s / _STEP_S) + 1000}
        elif fields["kind"] == "hello":
            fields["counter"] = min(harness.coordinator.sites[name].status.acked_sequence + 1, 2**63)
            if self._rng.random() < 0.3:
                events = self._mutate_body([_SUMMARY.model_dump()])[1:]
                context = build_events_context(original.topic)
                fields["events"] = seal(harness.invite.sealing_key, events, context)
        rejection_count, site.last_rejection = harness.service.rejection_log.total, None
        body = self._mutate_body(fields) if not fields.get("events") else _encode_body(fields)
        harness.deliver(sign_body(signer, original.topic, body))
        if self._rng.random() < 0.01:
            harness.service.save_status()
        is_rejected = site.last_rejection or harness.service.rejection_log.total > rejection_count
        return "signed and refused" if is_rejected else "signed and valid"

    def _mutate_body(self, fields: Any) -> bytes:
        if self._rng.random() < 0.3:
            return mutate_bytes(_encode_body(fields), self._rng)
        return _encode_body(mutate_value(fields, self._rng))

    def _is_rejection(self, effect: object) -> bool:
        keys = [self._harness.invite.signing_key]
        return isinstance(effect, OutgoingMessage) and isinstance(
            decode_frame(keys, effect.topic, effect.payload)[1], Rejection
        )


def _decode_fields(message: OutgoingMessage) -> Any:
    return msgpack.unpackb(message.payload[SIGNATURE_BYTES + 1 :])


def _encode_body(fields: Any) -> bytes:
    return bytes([PROTOCOL]) + bytes(msgpack.packb(fields))
