"""The wire messages. Unknown fields are ignored, so a fleet can upgrade one site at a time."""

import hashlib
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from pqd_shared.learning.task import Recipe
from pqd_shared.limits import CHUNK_BYTES, MAX_CLAIMED_SAMPLES
from pqd_shared.protocol.keys import KEY_BYTES, SIGNATURE_BYTES, Identity, verify_signature
from pqd_shared.protocol.versions import Version

PROTOCOL = 1
STOPPED, LEFT = "stopped", "left"  # The values of `Heartbeat.goodbye`.

Count = Annotated[int, Field(ge=0, lt=2**62)]
Digest = Annotated[bytes, Field(min_length=32, max_length=32)]
ShortString = Annotated[str, Field(max_length=64)]
LongString = Annotated[str, Field(max_length=300)]
Indices = Annotated[tuple[Count, ...], Field(max_length=256)]
WireVersion = Annotated[tuple[Count, Count], AfterValidator(Version._make)]


class WireModel(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


class Release(WireModel):
    """The coordinator's signed binding of a version to the digest of its weights. Sites may relay it."""

    version: WireVersion
    network: ShortString
    fingerprint: ShortString
    digest: Digest
    trained: bool  # False for random starting weights, which no site should classify with.
    signature: Annotated[bytes, Field(max_length=SIGNATURE_BYTES)] = b""

    @property
    def model_version(self) -> Version:
        return Version(*self.version)

    def with_signature(self, identity: Identity) -> Self:
        return self.model_copy(update={"signature": identity.sign(self.signed_payload)})

    def is_signed_by(self, signing_key: bytes) -> bool:
        return verify_signature(signing_key, self.signature, self.signed_payload)

    @property
    def signed_payload(self) -> bytes:
        """The bytes that `signature` covers: all other fields."""
        fields = f"{self.model_version}\0{self.network}\0{self.fingerprint}\0{self.trained:d}"
        return f"pqd release\0{fields}\0".encode() + self.digest


class Join(WireModel):
    """Enrols a site's key. It is signed with the invite's key."""

    kind: Literal["join"] = "join"
    signing_key: Annotated[bytes, Field(min_length=KEY_BYTES, max_length=KEY_BYTES)]


class Heartbeat(WireModel):
    """A site's status. `holds` also acknowledges the model."""

    kind: Literal["hello"] = "hello"
    counter: Count
    fingerprints: Annotated[tuple[ShortString, ...], Field(max_length=32)]  # Of its networks, truncated.
    offer: ShortString = ""  # Its dataset revision; empty if it cannot train.
    holds: Release | None = None  # The newest global model that it has stored.
    wants: Indices = ()  # The indices of the model chunks that it requests.
    note: LongString = ""  # For the fleet's operator, such as why it kept an older model.
    shares_events: bool = False
    events: bytes = b""  # Sealed summaries that are not yet acknowledged.
    in_use: ShortString = ""  # The version that it classifies with, if that is not the one in `holds`.
    goodbye: ShortString = ""  # STOPPED or LEFT in its last heartbeat, which gets no reply.
    sealing_key: Annotated[bytes, Field(max_length=KEY_BYTES)] = b""  # The recipient of `Manifest.exclusion`.


class Disconnected(WireModel):
    """A site's MQTT will. It is pre-signed and replayable, so it only prompts a `HeartbeatRequest`."""

    kind: Literal["disconnected"] = "disconnected"


class EventReceipt(WireModel):
    """The summaries are on the coordinator's disk."""

    kind: Literal["receipt"] = "receipt"
    digest: Digest  # Of `Heartbeat.events`.


class HeartbeatRequest(WireModel):
    """Asks a site for a heartbeat, with a counter above `heard`."""

    kind: Literal["call"] = "call"
    heard: Count


class Rejection(WireModel):
    """Tells the sender of a frame why it is not in the federation."""

    kind: Literal["rejection"] = "rejection"
    answers: Digest  # The digest of that frame, which prevents replay.
    reason: LongString


class Assignment(WireModel):
    """Makes a site a participant of the open round, and acknowledges the chunks of its update."""

    round: Count
    roster_size: Count  # The number of participants.
    recipe: Recipe
    from_scratch: bool
    progress: Annotated[float, Field(ge=0, le=1)]  # Through the training run; it sets the learning rate.
    deadline_s: Annotated[float, Field(ge=0)]
    missing: Indices  # The chunks of its update that have not arrived.


class Exclusion(WireModel):
    """Why the published model lacks a site's latest update."""

    round: Count
    round_count: Count  # Consecutive rounds of this site that were excluded, up to `round`.
    reason: LongString


class Manifest(WireModel):
    """The federation's state, as it concerns one site."""

    kind: Literal["manifest"] = "manifest"
    heard: Count  # The counter of the site's latest heartbeat. With `serial`, it orders manifests.
    serial: Count
    state: ShortString
    hello_every_s: Annotated[float, Field(ge=1)]  # The heartbeat interval.
    release: Release
    assignment: Assignment | None = None
    exclusion: bytes = b""  # A sealed `Exclusion`, if the site's latest update was left out.
    unused_invite: Annotated[bytes, Field(max_length=KEY_BYTES)] = b""  # Its public key; prompts a `Join`.


class Chunk(WireModel):
    digest: Digest  # Of the complete payload.
    index: Count
    count: Count
    data: Annotated[bytes, Field(max_length=CHUNK_BYTES)]


class ModelChunk(Chunk):
    kind: Literal["model"] = "model"
    version: WireVersion


class UpdateChunk(Chunk):
    kind: Literal["update"] = "update"
    round: Count
    base: WireVersion
    samples: Annotated[int, Field(ge=1, le=MAX_CLAIMED_SAMPLES)]


Message = (
    Join
    | Heartbeat
    | Disconnected
    | HeartbeatRequest
    | EventReceipt
    | Rejection
    | Manifest
    | ModelChunk
    | UpdateChunk
)


def compute_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def truncate_fingerprint(fingerprint: str) -> str:
    return fingerprint[:12]
