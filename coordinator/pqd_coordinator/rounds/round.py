"""One open round: its participants, and the reassembly and validation of their updates."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from pqd_shared.arrays import Vector
from pqd_shared.limits import MAX_WEIGHT_CHANGE
from pqd_shared.protocol.frames import InvalidMessageError
from pqd_shared.protocol.keys import SEAL_OVERHEAD_BYTES
from pqd_shared.protocol.messages import UpdateChunk
from pqd_shared.protocol.transfer import ChunkAssembler, from_bytes
from pqd_shared.protocol.versions import Version

_REQUEST_INTERVAL_S = 20.0  # Longer than the heartbeat interval during a round.


@dataclass(frozen=True)
class ClientUpdate:
    update: Vector
    samples: int


@dataclass
class Round:
    number: int
    base: Version
    weight_bytes: int
    opened_s: float
    deadline_s: float
    participants: dict[str, str]  # Each site's dataset revision.
    stalled: bool = False  # A deadline has passed without a quorum.
    updates: dict[str, ClientUpdate] = field(default_factory=dict)
    invalid_updates: dict[str, str] = field(default_factory=dict)  # The rejection reason, by site.
    _assemblers: dict[str, ChunkAssembler] = field(default_factory=dict)
    _request_count: int = 0

    @property
    def quorum(self) -> int:
        return len(self.participants) // 2 + 1

    @property
    def has_quorum(self) -> bool:
        return len(self.updates) >= self.quorum

    @property
    def is_complete(self) -> bool:
        return len(self.updates) + len(self.invalid_updates) == len(self.participants)

    def create_snapshot(self) -> Self:
        """Return a copy that another thread can read while this round receives messages."""
        updates, invalid = dict(self.updates), dict(self.invalid_updates)
        return replace(self, participants=dict(self.participants), updates=updates, invalid_updates=invalid)

    def has_responded(self, site: str) -> bool:
        return site in self.updates or site in self.invalid_updates

    def should_request_heartbeats(self, now_s: float) -> bool:
        """Return True once per `_REQUEST_INTERVAL_S`, until the round stalls."""
        previous_count = self._request_count
        self._request_count = int((now_s - self.opened_s) / _REQUEST_INTERVAL_S)
        return self._request_count > previous_count and not self.stalled

    def get_missing_chunks(self, site: str) -> tuple[int, ...]:
        return () if self.has_responded(site) else self._get_assembler(site).missing

    def drop_site(self, site: str) -> None:
        for by_site in self.participants, self.updates, self.invalid_updates, self._assemblers:
            by_site.pop(site, None)

    def extend_deadline(self, participants: Mapping[str, str], deadline_s: float) -> None:
        """Continue a round that has no quorum, with the current `participants`. Valid updates are kept."""
        for site in self.participants.keys() - participants.keys() - self.updates.keys():
            self.drop_site(site)
        self.participants = {**participants, **self.participants}
        self.deadline_s, self.stalled = deadline_s, True
        self.invalid_updates.clear()

    def add_chunk(self, site: str, chunk: UpdateChunk, unseal: Callable[[bytes], bytes | None]) -> None:
        if chunk.round != self.number:
            raise InvalidMessageError(f"it is for round {chunk.round}; round {self.number} is open")
        if chunk.base != self.base:
            raise InvalidMessageError(f"its base model is {chunk.base}, expected {self.base}")
        if site not in self.participants:
            raise InvalidMessageError(f"the site is not a participant of round {self.number}")
        if self.has_responded(site):
            raise InvalidMessageError(f"the site has already answered round {self.number}")
        if (sealed := self._get_assembler(site).add_chunk(chunk)) is None:
            return
        del self._assemblers[site]
        try:
            self.updates[site] = ClientUpdate(_parse_update(unseal(sealed)), chunk.samples)
        except InvalidMessageError as error:
            self.invalid_updates[site] = f"Its update was refused: {error}."
            raise

    def _get_assembler(self, site: str) -> ChunkAssembler:
        if site not in self._assemblers:
            self._assemblers[site] = ChunkAssembler(self.weight_bytes + SEAL_OVERHEAD_BYTES)
        return self._assemblers[site]


def _parse_update(content: bytes | None) -> Vector:
    if content is None:
        raise InvalidMessageError("it was not sealed by this site for this round")
    update = from_bytes(content)
    if not np.isfinite(update).all():
        raise InvalidMessageError("it holds values that are not finite")
    if np.abs(update).max() > MAX_WEIGHT_CHANGE:
        raise InvalidMessageError(f"it changes a weight by more than {MAX_WEIGHT_CHANGE:,.0f}")
    return update
