"""The event summaries that a site uploads under --share-events."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated

import msgpack
from pydantic import AfterValidator, Field, TypeAdapter

from pqd_shared.limits import EVENTS_PER_HEARTBEAT, MAX_SUMMARY_BATCH_BYTES
from pqd_shared.protocol.frames import InvalidMessageError
from pqd_shared.protocol.keys import Identity, seal
from pqd_shared.protocol.messages import Count, WireModel

# Not a list of the known names, so that a site on a newer release can report a kind that is new.
Name = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]{0,39}$")]
Seconds = Annotated[float, Field(ge=0, lt=2**34)]  # As a date, this reaches the year 2514.
MAX_CIRCUIT_NAME_CHARACTERS = 120


def _normalize_time(text: str) -> str:
    return datetime.fromisoformat(text).isoformat(timespec="milliseconds")


class EventSummary(WireModel):
    event_id: Count
    at: Seconds  # Its start as Unix time, by the site's clock.
    kind: Name
    circuit: Count
    phases: Annotated[str, Field(pattern=r"^[ABC]{0,3}$")]
    duration_s: Seconds
    open: bool
    end_unknown: bool
    magnitude_pu: float | None
    label: Name | None
    itic: Name | None
    # Its start as the site shows it: ISO 8601, with no offset where the zone is unknown.
    time: Annotated[str, Field(max_length=40), AfterValidator(_normalize_time)] | None = None
    circuit_name: Annotated[str, Field(max_length=MAX_CIRCUIT_NAME_CHARACTERS)] | None = None
    withdrawn: bool = False  # The site has deleted this provisional event.

    def to_json(self) -> dict[str, object]:
        """Return the fields under their wire names."""
        return {
            "event_id": self.event_id,
            "at": self.at,
            "kind": self.kind,
            "circuit": self.circuit,
            "phases": self.phases,
            "duration_s": self.duration_s,
            "open": self.open,
            "end_unknown": self.end_unknown,
            "magnitude_pu": self.magnitude_pu,
            "label": self.label,
            "itic": self.itic,
            "time": self.time,
            "circuit_name": self.circuit_name,
            "withdrawn": self.withdrawn,
        }

    @property
    def is_final(self) -> bool:
        return self.end_unknown or not self.open


_BATCH: TypeAdapter[tuple[EventSummary, ...]] = TypeAdapter(
    Annotated[tuple[EventSummary, ...], Field(max_length=EVENTS_PER_HEARTBEAT)]
)


def truncate_batch(summaries: Sequence[EventSummary]) -> list[EventSummary]:
    """Return the longest prefix of `summaries` that fits one heartbeat."""
    batch, size_bytes = [], 0
    for summary in summaries[:EVENTS_PER_HEARTBEAT]:
        size_bytes += len(msgpack.packb(summary.to_json()))
        if size_bytes > MAX_SUMMARY_BATCH_BYTES:
            break
        batch.append(summary)
    return batch


def seal_summaries(sealing_key: bytes, up_topic: str, summaries: Sequence[EventSummary]) -> bytes:
    content = msgpack.packb([summary.to_json() for summary in summaries])
    return seal(sealing_key, content, build_events_context(up_topic))


def unseal_summaries(coordinator: Identity, up_topic: str, sealed: bytes) -> tuple[EventSummary, ...]:
    if (content := coordinator.unseal(sealed, build_events_context(up_topic))) is None:
        raise InvalidMessageError("its events were not sealed by this site")
    try:
        return _BATCH.validate_python(msgpack.unpackb(content, use_list=False))
    except ValueError, TypeError:
        raise InvalidMessageError("its events are not well-formed") from None


def build_events_context(up_topic: str) -> bytes:
    return f"pqd events\0{up_topic}".encode()
