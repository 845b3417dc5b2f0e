"""The site's side of the protocol, without I/O. Methods take messages and the time, and return effects.

The caller stores each `GlobalModel` effect and each sealed update, then calls `on_model_stored` or
`on_update_stored`.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from pqd_agent.federation.timers import HeartbeatTimer, RetransmitTimer
from pqd_shared.arrays import Vector
from pqd_shared.learning.task import Task
from pqd_shared.limits import HEARTBEAT_REQUEST_BURST, HEARTBEAT_REQUESTS_PER_S
from pqd_shared.model.registry import WEIGHT_TYPE, list_network_names, load_network
from pqd_shared.protocol import transfer
from pqd_shared.protocol.exclusions import unseal_exclusion
from pqd_shared.protocol.frames import (
    InvalidMessageError,
    OutgoingMessage,
    ProtocolVersionError,
    RejectedMessage,
    build_topic,
    decode_frame,
    encode_frame,
)
from pqd_shared.protocol.invites import Invite
from pqd_shared.protocol.keys import Identity, seal
from pqd_shared.protocol.messages import (
    Assignment,
    Disconnected,
    EventReceipt,
    Exclusion,
    Heartbeat,
    HeartbeatRequest,
    Join,
    Manifest,
    ModelChunk,
    Rejection,
    Release,
    UpdateChunk,
    compute_digest,
    truncate_fingerprint,
)
from pqd_shared.protocol.rate_limits import FIRST_RETRY_S, Backoff, TokenBucket
from pqd_shared.protocol.summaries import EventSummary, seal_summaries
from pqd_shared.protocol.transfer import ChunkAssembler, SealedUpdate
from pqd_shared.protocol.versions import Version

_MAX_UNANSWERED_HEARTBEATS = 3  # Beyond this, the coordinator is down or has lost the site's enrolment.
_MAX_RESTORED_COUNTER = 2**61  # Leaves room for increments below the wire's limit of 2**62.


@dataclass(frozen=True)
class DatasetInfo:
    """The site's training data. `revision` changes with its labels, and is empty if it cannot train."""

    revision: str = ""
    sample_count: int = 0


@dataclass(frozen=True)
class GlobalModel:
    release: Release
    weights: Vector


@dataclass(frozen=True)
class StartTraining:
    task: Task
    base: Version


@dataclass(frozen=True)
class SummariesAcknowledged:
    summaries: Sequence[EventSummary]


Effect = OutgoingMessage | RejectedMessage | StartTraining | GlobalModel | SummariesAcknowledged


class ClientStateMachine:
    def __init__(
        self,
        name: str,
        identity: Identity,
        invite: Invite,
        model: GlobalModel | None = None,
        update: SealedUpdate | None = None,
        counter: int = 0,
        seed: int = 0,
        shares_events: bool = False,
    ) -> None:
        self.name, self.global_model, self.counter = name, model, counter
        self.manifest: Manifest | None = None
        self.exclusion: Exclusion | None = None  # From `manifest`.
        self.error: str | None = None  # Why the site cannot participate.
        self.pending_summaries: Sequence[EventSummary] = ()  # Sent, and not yet acknowledged.
        self.heartbeat_timer = HeartbeatTimer()
        self.subscription = build_topic(invite.federation, "down", name)
        self._up_topic = build_topic(invite.federation, "up", name)
        self._identity, self._invite, self._seed, self._uploads_events = identity, invite, seed, shares_events
        self._fingerprints = {name: load_network(name).fingerprint for name in list_network_names()}
        self._dataset, self._note, self._can_download, self._in_use = DatasetInfo(), "", True, ""
        self._sealed_events = b""
        self._update, self._upload_timer = update, RetransmitTimer()
        self._assembler: ChunkAssembler | None = None
        self._download_timer = RetransmitTimer()
        self._training_key: tuple[int, Version] | None = None  # (round, base) of the latest `StartTraining`.
        self._training_backoff = Backoff()
        self._request_limit = TokenBucket(HEARTBEAT_REQUEST_BURST, HEARTBEAT_REQUESTS_PER_S)
        self._first_counter = counter + 1  # Manifests for earlier heartbeats are replays.
        self._unanswered_digests: deque[bytes] = deque(maxlen=_MAX_UNANSWERED_HEARTBEATS)
        self._is_joining = model is None
        self._invite_identity = Identity(invite.secret)
        self._transfer_until_s = -math.inf  # On a slow link, chunks delay manifests until this time.
        self.is_rejected = False  # The coordinator has rejected its key and its invite.

    def is_coordinator_silent(self, now_s: float) -> bool:
        unanswered_count = self.heartbeat_timer.unanswered_count
        return unanswered_count > _MAX_UNANSWERED_HEARTBEATS and now_s >= self._transfer_until_s

    def on_connected(self, now_s: float) -> list[Effect]:
        self.heartbeat_timer.reset_backoff()
        return self._send_heartbeat(now_s)

    def set_status(
        self, dataset: DatasetInfo, note: str, now_s: float, can_download: bool = True, in_use: str = ""
    ) -> None:
        """Set the fields of later heartbeats. Unless `can_download`, the site requests no model chunks.

        `in_use` is the version that the site classifies with, if that is not the newest that it holds.
        """
        previous = self._dataset.revision, self._note, self._can_download, self._in_use
        if (dataset.revision, note, can_download, in_use) != previous:
            self.heartbeat_timer.request_heartbeat(now_s)
        self._dataset, self._note, self._can_download, self._in_use = dataset, note, can_download, in_use

    def build_goodbye(self, reason: str) -> OutgoingMessage:
        """Return the last heartbeat of a clean stop. `reason` is `STOPPED` or `LEFT`."""
        return self._build_heartbeat(goodbye=reason)

    def build_will(self) -> OutgoingMessage:
        return encode_frame(self._identity, self._up_topic, Disconnected())

    def upload_summaries(self, summaries: Sequence[EventSummary], now_s: float) -> None:
        """Attach `summaries` to heartbeats until a `SummariesAcknowledged` effect is returned."""
        self.pending_summaries = summaries
        self._sealed_events = seal_summaries(self._invite.sealing_key, self._up_topic, summaries)
        self.heartbeat_timer.request_heartbeat(now_s)

    def on_tick(self, now_s: float) -> list[Effect]:
        return self._send_heartbeat(now_s) if self.heartbeat_timer.is_due(now_s) else []

    def receive_message(self, topic: str, payload: bytes, now_s: float) -> list[Effect]:
        try:
            if topic != self.subscription:
                raise InvalidMessageError(f"its topic is not {self.subscription}")
            match message := decode_frame([self._invite.signing_key], topic, payload)[1]:
                case Manifest():
                    return self._on_manifest(message, now_s)
                case ModelChunk():
                    return self._on_chunk(message)
                case HeartbeatRequest():
                    return self._on_heartbeat_request(message, now_s)
                case Rejection():
                    return self._on_rejection(message, now_s)
                case EventReceipt():
                    return self._on_receipt(message)
            raise InvalidMessageError(f"the coordinator does not send a {message.kind}")
        except InvalidMessageError as error:
            if isinstance(error, ProtocolVersionError) and self.heartbeat_timer.unanswered_count:
                self.error = f"The coordinator cannot be understood; {error}."
            return [RejectedMessage("the coordinator", str(error))]

    def on_model_stored(self, model: GlobalModel, now_s: float) -> list[Effect]:
        """Call when `model` is on disk."""
        self.global_model = model
        # During a round, the update itself acknowledges the model, so no heartbeat is needed.
        return self._get_next_effects(now_s) or self._send_heartbeat(now_s)

    def seal_update(self, request: StartTraining, delta: Vector) -> SealedUpdate:
        context = transfer.build_sealing_context(self._up_topic, request.task.round, request.base)
        content = seal(self._invite.sealing_key, transfer.to_bytes(delta), context)
        return SealedUpdate(request.task.round, request.base, max(self._dataset.sample_count, 1), content)

    def on_update_stored(self, update: SealedUpdate, now_s: float) -> list[Effect]:
        """Call when `update` is on disk, so that a restart resends the same bytes."""
        self._update, self._upload_timer = update, RetransmitTimer()
        self._training_backoff.reset()
        return self._get_next_effects(now_s)

    def on_training_failed(self, now_s: float) -> None:
        """Schedule another `StartTraining`, with exponential backoff."""
        self._training_key = None
        self._training_backoff.record_attempt(now_s)
        self.heartbeat_timer.set_deadline(self._training_backoff.until_s)

    def _on_heartbeat_request(self, request: HeartbeatRequest, now_s: float) -> list[Effect]:
        if self.counter < request.heard < _MAX_RESTORED_COUNTER:  # The site was restored from a backup.
            self.counter, self._first_counter = request.heard, request.heard + 1
        elif not self._request_limit.try_consume(now_s):
            raise InvalidMessageError("it exceeds the rate limit for heartbeat requests")
        self.heartbeat_timer.reset_backoff()
        self.heartbeat_timer.request_heartbeat(now_s)
        return []

    def _on_rejection(self, rejection: Rejection, now_s: float) -> list[Effect]:
        if rejection.answers not in self._unanswered_digests:
            return []
        if not self._is_joining:  # The invite may still be valid, so try to enrol again.
            self._is_joining = True
            self._unanswered_digests.clear()
            return self._send_heartbeat(now_s)
        self.error, self.manifest, self._first_counter = rejection.reason, None, self.counter
        self.is_rejected, self.exclusion = True, None
        return []

    def _on_receipt(self, receipt: EventReceipt) -> list[Effect]:
        if not self.pending_summaries or receipt.digest != compute_digest(self._sealed_events):
            raise InvalidMessageError("its digest matches no pending event summaries")
        summaries, self.pending_summaries, self._sealed_events = self.pending_summaries, (), b""
        return [SummariesAcknowledged(summaries)]

    def _on_manifest(self, manifest: Manifest, now_s: float) -> list[Effect]:
        last = self.manifest
        is_later = last is None or (manifest.heard, manifest.serial) > (last.heard, last.serial)
        if not (is_later and self._first_counter <= manifest.heard <= self.counter):
            raise InvalidMessageError("it repeats an earlier manifest")
        if last is None or manifest.release != last.release:
            self._assembler = None
        self.manifest, self.error, self._is_joining, self.is_rejected = manifest, None, False, False
        self.exclusion = unseal_exclusion(self._identity, self.subscription, manifest.exclusion)
        if manifest.heard == self.counter:
            # Retried heartbeats omit the summaries, so send them again.
            if self.pending_summaries and self.heartbeat_timer.unanswered_count > 1:
                self.heartbeat_timer.request_heartbeat(now_s)
            self.heartbeat_timer.record_response(manifest.hello_every_s)
            self._unanswered_digests.clear()
        if self._fingerprints.get(manifest.release.network) != manifest.release.fingerprint:
            self.error = f"Upgrade needed: the federation's {manifest.release.network} is not this release's."
        if manifest.unused_invite == self._invite_identity.signing_key:  # Consume it, to prevent its reuse.
            return [self._build_join(), *self._get_next_effects(now_s)]
        return self._get_next_effects(now_s)

    def _get_next_effects(self, now_s: float) -> list[Effect]:
        """Return the effects of the download, training or upload that the latest manifest calls for."""
        if self.manifest is None or self.error:
            return []
        release, assignment = self.manifest.release, self.manifest.assignment
        if self.global_model is None or release.model_version > self.global_model.release.model_version:
            return self._download_model(release, now_s) if self._can_download else []
        if release != self.global_model.release or assignment is None or not assignment.missing:
            self._upload_timer = RetransmitTimer()
            return []
        update = self._update
        if update and update.round == assignment.round and update.base == release.model_version:
            return self._upload_update(update, self.manifest.heard, assignment.missing, now_s)
        return self._start_training(self.global_model, assignment, now_s)

    def _start_training(self, base: GlobalModel, assignment: Assignment, now_s: float) -> list[Effect]:
        training_key = (assignment.round, base.release.model_version)
        if self._training_key == training_key or not self._dataset.revision:
            return []
        if now_s < self._training_backoff.until_s:
            self.heartbeat_timer.set_deadline(self._training_backoff.until_s)
            return []
        self._training_key = training_key
        task = Task(
            network=base.release.network,
            base=base.weights,
            recipe=assignment.recipe,
            from_scratch=assignment.from_scratch,
            round=assignment.round,
            progress=assignment.progress,
            seed=self._seed + assignment.round,
        )
        return [StartTraining(task, base.release.model_version)]

    def _download_model(self, release: Release, now_s: float) -> list[Effect]:
        if self._assembler is None:
            self._assembler = ChunkAssembler(load_network(release.network).size * WEIGHT_TYPE.itemsize)
            self._download_timer = RetransmitTimer()
            return self._send_heartbeat(now_s)
        self.heartbeat_timer.set_deadline(max(self._download_timer.retry_at_s, now_s + FIRST_RETRY_S))
        return []

    def _on_chunk(self, chunk: ModelChunk) -> list[Effect]:
        if self.manifest is None or self._assembler is None or chunk.digest != self.manifest.release.digest:
            raise InvalidMessageError(f"model {chunk.version} is not being downloaded")
        content = self._assembler.add_chunk(chunk)
        self.heartbeat_timer.reset_backoff()  # A chunk proves that the link is up.
        if content is None:
            return []
        self._assembler = None
        return [GlobalModel(self.manifest.release, transfer.from_bytes(content))]

    def _upload_update(
        self, update: SealedUpdate, acked_counter: int, missing: tuple[int, ...], now_s: float
    ) -> list[Effect]:
        effects: list[Effect] = []
        if self._upload_timer.is_due(acked_counter, now_s):
            self._upload_timer.record_attempt(missing, self.counter + 1, now_s)
            self._transfer_until_s = now_s + transfer.estimate_transfer_s(len(missing))
            for chunk in transfer.split_chunks(update.content, missing):
                message = UpdateChunk(
                    round=update.round, base=update.base, samples=update.sample_count, **chunk
                )
                effects.append(encode_frame(self._identity, self._up_topic, message))
        # The manifest that answers the next heartbeat lists the chunks that are still missing.
        self.heartbeat_timer.set_deadline(max(self._upload_timer.retry_at_s, now_s + FIRST_RETRY_S))
        return effects

    def _request_chunks(self, now_s: float) -> tuple[int, ...]:
        if not (self._assembler and self._can_download and self.manifest):
            return ()
        if not self._download_timer.is_due(self.manifest.heard, now_s):
            return ()
        self._download_timer.record_attempt(self._assembler.missing, self.counter + 1, now_s)
        self._transfer_until_s = now_s + transfer.estimate_transfer_s(len(self._assembler.missing))
        return self._assembler.missing

    def _send_heartbeat(self, now_s: float) -> list[Effect]:
        events = b"" if self.heartbeat_timer.unanswered_count else self._sealed_events
        heartbeat = self._build_heartbeat(self._request_chunks(now_s), events)
        self._unanswered_digests.append(compute_digest(heartbeat.payload))
        self.heartbeat_timer.record_sent(now_s)
        if self._is_joining or self.is_coordinator_silent(now_s):
            return [self._build_join(), heartbeat]
        return [heartbeat]

    def _build_heartbeat(
        self, indices: tuple[int, ...] = (), events: bytes = b"", goodbye: str = ""
    ) -> OutgoingMessage:
        self.counter += 1
        heartbeat = Heartbeat(
            counter=self.counter,
            fingerprints=tuple(map(truncate_fingerprint, self._fingerprints.values())),
            offer=self._dataset.revision,
            holds=self.global_model.release if self.global_model else None,
            wants=indices,
            note=self._note[:300],
            shares_events=self._uploads_events,
            events=events,
            in_use=self._in_use,
            goodbye=goodbye,
            sealing_key=self._identity.sealing_key,
        )
        return encode_frame(self._identity, self._up_topic, heartbeat)

    def _build_join(self) -> OutgoingMessage:
        return encode_frame(
            self._invite_identity, self._up_topic, Join(signing_key=self._identity.signing_key)
        )
