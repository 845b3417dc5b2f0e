"""One update of an event. Updates with the same `id` replace each other."""

from dataclasses import dataclass, field
from datetime import datetime


@dataclass(frozen=True)
class Event:
    id: int
    kind: str  # An EventKind.
    circuit: int
    phases: tuple[str, ...]
    start_s: float
    duration_s: float  # While it is open, the duration so far.
    time: datetime | None  # Naive where the zone is unknown.
    open: bool = False
    end_unknown: bool = False  # The input ended, or the agent stopped, while it was open.
    magnitude_pu: float | None = None
    label: str | None = None
    category: str | None = None  # IEEE 1159
    itic: str | None = None  # A CurveResult; None where the curve does not apply.
    semi_f47: str | None = None
    peak_pu: float | None = None  # A transient's highest instantaneous voltage.
    overshoot_s: float | None = None  # Its time above 1.2 pu. ITIC is evaluated at this and `peak_pu`.
    circuit_name: str | None = None
    source: str | None = None  # The recording's file, or the value of --source.
    warnings: tuple[str, ...] = ()  # Of the recording.
    withdrawn: bool = False  # The final update of a provisional gap with no loss. It is not stored.
    # For display only. They are not stored: a stored event gets them from its capture.
    nominal_v: float | None = field(default=None, compare=False)
    nominal_hz: float | None = field(default=None, compare=False)
    channels: tuple[str, ...] = field(default=(), compare=False)  # The channel name of each of `phases`.

    @property
    def is_final(self) -> bool:
        """Whether this is the last update of the event."""
        return self.end_unknown or not self.open

    def to_json(self) -> dict[str, object]:
        return {
            "id": self.id,
            "kind": self.kind,
            "circuit": self.circuit,
            "phases": list(self.phases),
            "start_s": self.start_s,
            "duration_s": self.duration_s,
            "time": self.time and self.time.isoformat(timespec="milliseconds"),
            "open": self.open,
            "end_unknown": self.end_unknown,
            "magnitude_pu": self.magnitude_pu,
            "label": self.label,
            "category": self.category,
            "itic": self.itic,
            "semi_f47": self.semi_f47,
            "peak_pu": self.peak_pu,
            "overshoot_s": self.overshoot_s,
            "circuit_name": self.circuit_name,
            "source": self.source,
            "warnings": list(self.warnings),
            "withdrawn": self.withdrawn,
        }
