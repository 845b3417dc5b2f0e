"""Construction and signing of the coordinator's messages to sites."""

import itertools
from collections.abc import Iterable
from typing import Any

from pqd_coordinator.models import SignedModel
from pqd_coordinator.rounds.sessions import SiteSession
from pqd_shared.limits import REJECTION_BURST, REJECTIONS_PER_S
from pqd_shared.protocol.exclusions import seal_exclusion
from pqd_shared.protocol.frames import OutgoingMessage, build_topic, encode_frame
from pqd_shared.protocol.keys import Identity, derive_federation_id
from pqd_shared.protocol.messages import Manifest, Message, ModelChunk, Rejection, compute_digest
from pqd_shared.protocol.rate_limits import TokenBucket
from pqd_shared.protocol.transfer import split_chunks


class MessageBuilder:
    def __init__(self, identity: Identity) -> None:
        self._identity, self._federation = identity, derive_federation_id(identity.signing_key)
        self._serials = itertools.count()
        # Unauthenticated senders trigger rejections, so one rate limit covers all sites.
        self.rejection_limit = TokenBucket(REJECTION_BURST, REJECTIONS_PER_S)

    def build_message(self, site: str, message: Message) -> OutgoingMessage:
        return encode_frame(self._identity, build_topic(self._federation, "down", site), message)

    def build_manifest(self, site: str, session: SiteSession, **fields: Any) -> OutgoingMessage:
        """Add the serial number, the acknowledgement and the sealed exclusion to the manifest's `fields`."""
        status, topic = session.status, build_topic(self._federation, "down", site)
        exclusion = seal_exclusion(session.sealing_key, topic, status.exclusion) if status.exclusion else b""
        manifest = Manifest(
            heard=status.acked_sequence, serial=next(self._serials), exclusion=exclusion, **fields
        )
        return self.build_message(site, manifest)

    def build_model_chunks(
        self, site: str, model: SignedModel, indexes: Iterable[int]
    ) -> list[OutgoingMessage]:
        chunks = split_chunks(model.content, indexes)
        return [self.build_message(site, ModelChunk(version=model.version, **chunk)) for chunk in chunks]

    def build_rejection(self, site: str, payload: bytes, reason: str) -> OutgoingMessage:
        return self.build_message(site, Rejection(answers=compute_digest(payload), reason=reason))
