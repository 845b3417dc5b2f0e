"""The records that the monitor returns."""

from dataclasses import dataclass
from datetime import datetime

from pqd_agent.monitor.captures import Capture
from pqd_agent.monitor.events import Event
from pqd_agent.monitor.measurements.aggregation import Trend
from pqd_shared.arrays import Floats


@dataclass(frozen=True)
class ClassifiedWindow:
    """One cycle of one phase, with the classifier's prediction."""

    circuit: int
    phase: str
    start_s: float
    label: str
    confidence: float
    samples: Floats

    def to_json(self) -> dict[str, object]:
        return {
            "circuit": self.circuit,
            "phase": self.phase,
            "start_s": self.start_s,
            "label": self.label,
            "confidence": self.confidence,
        }


@dataclass(frozen=True)
class CoverageInterval:
    """An interval with samples. A later record with the same `start` replaces it."""

    start: datetime
    end: datetime
    triggered: bool  # From a relay's record: between records, only events that trigger the relay are known.


@dataclass(frozen=True)
class Snapshot:
    """The latest measurements of one circuit. Lists are by phase."""

    at_s: float
    time: datetime | None
    volts: Floats  # [samples, phases]: the last few cycles, at 100 samples each
    rms_v: list[float]
    rms_pu: list[float]
    frequency_hz: float | None
    labels: list[str]
    confidence: list[float]
    open_events: list[Event]
    phases: str  # The phase letters.


@dataclass(frozen=True)
class EventProgress:
    """The current state of an open event: stored, but not announced."""

    event: Event


@dataclass(frozen=True)
class UnfinishedTrend:
    """The current ten-minute interval so far. A later record of that interval replaces it."""

    trend: Trend


@dataclass(frozen=True)
class BaselineWindow:
    """A classifier window that measurement alone found healthy."""

    samples: Floats


@dataclass(frozen=True)
class MonitorWarning:
    """A message for the user."""

    text: str


type MonitorRecord = (
    Event
    | EventProgress
    | Capture
    | Trend
    | UnfinishedTrend
    | CoverageInterval
    | BaselineWindow
    | ClassifiedWindow
    | MonitorWarning
)


class MonitorOutput(list[MonitorRecord]):
    """Records in the order of their creation. An `Event` appears when it opens, changes kind and ends."""

    def select_records[T](self, record_type: type[T]) -> list[T]:
        return [record for record in self if isinstance(record, record_type)]

    def exclude_records(self, *record_types: type[MonitorRecord]) -> MonitorOutput:
        return MonitorOutput(record for record in self if not isinstance(record, record_types))

    @property
    def events(self) -> list[Event]:
        return self.select_records(Event)

    @property
    def captures(self) -> list[Capture]:
        return self.select_records(Capture)

    @property
    def trends(self) -> list[Trend]:
        return self.select_records(Trend)

    @property
    def coverage(self) -> list[CoverageInterval]:
        return self.select_records(CoverageInterval)

    @property
    def windows(self) -> list[ClassifiedWindow]:
        return self.select_records(ClassifiedWindow)

    @property
    def warnings(self) -> list[str]:
        return [warning.text for warning in self.select_records(MonitorWarning)]
