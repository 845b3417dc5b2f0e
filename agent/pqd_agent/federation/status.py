"""The federated client's part of the agent's status."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self


class FederationState(StrEnum):
    STANDALONE = "alone"
    JOINED = "joined"
    LEFT = "left"
    REJECTED = "refused"
    NO_BROKER = "no broker"
    NO_COORDINATOR = "no coordinator"
    UPGRADE_NEEDED = "upgrade needed"


@dataclass(frozen=True)
class ClientStatus:
    state: FederationState
    detail: str  # The cause of `state`, or the progress of the round.
    note: str  # Also sent to the coordinator.
    exclusion: str | None  # When and why the coordinator excluded the site's updates.
    error: str | None  # The storage or training error that has paused learning.
    labelled_window_count: int
    corrected_window_count: int
    can_train: bool
    uploads_events: bool

    @property
    def summary(self) -> str:
        return f"{self.state}: {self.detail}"

    def to_json(self) -> dict[str, object]:
        return {
            "federation": self.state.value,
            "summary": self.summary,
            "note": self.note,
            "left_out": self.exclusion,
            "problem": self.error,
            "labelled_windows": self.labelled_window_count,
            "corrected_windows": self.corrected_window_count,
            "trains": self.can_train,
            "shares_events": self.uploads_events,
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        state = FederationState(fields["federation"])
        return cls(
            state=state,
            detail=fields["summary"].removeprefix(f"{state}: "),
            note=fields["note"],
            exclusion=fields.get("left_out"),  # The first release did not store it.
            error=fields["problem"],
            labelled_window_count=fields["labelled_windows"],
            corrected_window_count=fields["corrected_windows"],
            can_train=fields["trains"],
            uploads_events=fields["shares_events"],
        )
