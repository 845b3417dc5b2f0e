"""Sealing of the reason why a site's update was left out, which can describe the site's data."""

import msgpack

from pqd_shared.protocol.keys import Identity, seal
from pqd_shared.protocol.messages import Exclusion


def seal_exclusion(sealing_key: bytes, down_topic: str, exclusion: Exclusion) -> bytes:
    """Return no bytes if `sealing_key` is empty or is not a valid X25519 public key."""
    try:
        return seal(sealing_key, msgpack.packb(exclusion.model_dump()), _build_context(down_topic))
    except ValueError:
        return b""


def unseal_exclusion(site: Identity, down_topic: str, sealed: bytes) -> Exclusion | None:
    """Return None if `sealed` is empty, is for another key, or is malformed."""
    content = site.unseal(sealed, _build_context(down_topic)) if sealed else None
    try:
        return Exclusion.model_validate(msgpack.unpackb(content)) if content else None
    except ValueError, TypeError:
        return None


def _build_context(down_topic: str) -> bytes:
    return b"pqd exclusion\0" + down_topic.encode()
