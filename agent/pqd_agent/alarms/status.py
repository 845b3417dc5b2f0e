"""The alarm publisher's part of the agent's status."""

from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class AlarmStatus:
    queued_count: int  # Alarms that wait for the broker; 0 while connected.
    dropped_count: int  # Alarms lost to a full queue.
    error: str | None  # None while connected.

    def to_json(self) -> dict[str, object]:
        return {"queued": self.queued_count, "dropped": self.dropped_count, "problem": self.error}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return cls(fields["queued"], fields["dropped"], fields["problem"])
