"""The frame format: a signature, then the protocol version and the msgpack body that it covers.

The signature also covers the topic, which binds the frame to one federation, direction and site.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

import msgpack
from pydantic import Field, TypeAdapter

from pqd_shared.limits import MAX_MESSAGE_BYTES
from pqd_shared.protocol.keys import SIGNATURE_BYTES, Identity, verify_signature
from pqd_shared.protocol.messages import PROTOCOL, Message

_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="kind")])


class InvalidMessageError(Exception):
    """The message must be discarded. The argument is the reason."""


class SignatureError(InvalidMessageError):
    """The signature is invalid, or is from an unknown key."""


class ProtocolVersionError(InvalidMessageError):
    """The signature is valid, but the protocol version is not `PROTOCOL`."""


@dataclass(frozen=True)
class OutgoingMessage:
    topic: str
    payload: bytes


@dataclass(frozen=True)
class RejectedMessage:
    sender: str
    reason: str


def build_topic(federation: str, direction: Literal["up", "down"], site: str) -> str:
    """Sites publish to `up`, and subscribe to `down`."""
    return f"pqd/{federation}/{direction}/{site}"


def encode_frame(identity: Identity, topic: str, message: Message) -> OutgoingMessage:
    return sign_body(identity, topic, bytes([PROTOCOL]) + msgpack.packb(message.model_dump()))


def sign_body(identity: Identity, topic: str, body: bytes) -> OutgoingMessage:
    return OutgoingMessage(topic, identity.sign(_build_signed_content(topic, body)) + body)


def decode_frame(keys: Iterable[bytes], topic: str, payload: bytes) -> tuple[bytes, Message]:
    """Return the one of `keys` that signed `payload`, and its message. Verifies before it parses."""
    if len(payload) > MAX_MESSAGE_BYTES:
        raise InvalidMessageError(f"it is over the limit of {MAX_MESSAGE_BYTES:,} bytes")
    signature, body = payload[:SIGNATURE_BYTES], payload[SIGNATURE_BYTES:]
    content = _build_signed_content(topic, body)
    signer = next((key for key in keys if verify_signature(key, signature, content)), None)
    if signer is None or not body:
        raise SignatureError("it is not signed with a key that is trusted for its topic")
    if body[0] != PROTOCOL:
        raise ProtocolVersionError(
            f"upgrade needed: it speaks protocol {body[0]}, and this release speaks {PROTOCOL}"
        )
    try:
        return signer, _MESSAGE.validate_python(msgpack.unpackb(body[1:], use_list=False))
    except ValueError, TypeError:
        raise InvalidMessageError("it is not a well-formed message") from None


def _build_signed_content(topic: str, body: bytes) -> bytes:
    return b"pqd frame\0" + topic.encode() + b"\0" + body
