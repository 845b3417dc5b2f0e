"""The I/O that `ServerStateMachine` requests from its driver."""

from dataclasses import dataclass

from pqd_coordinator.rounds.round import Round
from pqd_coordinator.rounds.schedule import Schedule
from pqd_shared.protocol.frames import OutgoingMessage, RejectedMessage
from pqd_shared.protocol.summaries import EventSummary


@dataclass(frozen=True)
class EnrolSite:
    site: str
    signing_key: bytes


@dataclass(frozen=True)
class AggregateRound:
    round: Round  # A snapshot, which later messages do not modify.
    schedule: Schedule  # To store in the same transaction as the result.


@dataclass(frozen=True)
class BeginEpoch:
    """A site holds a validly signed version that the store lacks, so the store is an outdated copy."""

    after_epoch: int


@dataclass(frozen=True)
class StoreEvents:
    site: str
    summaries: tuple[EventSummary, ...]
    receipt: OutgoingMessage  # To send after the commit.


Effect = OutgoingMessage | RejectedMessage | EnrolSite | AggregateRound | BeginEpoch | StoreEvents
