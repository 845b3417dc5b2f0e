"""The `Source` protocol, and the items that a source yields to the monitor."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Protocol

from pqd_agent.signals import CircuitInfo, SampleBlock

POLL_S = 0.1  # The longest that a source blocks before it checks `stop`.


@dataclass(frozen=True)
class SampleBatch:
    circuit: int
    block: SampleBlock
    clipped_count: int = 0  # Samples at the ADC's full scale.


@dataclass(frozen=True)
class SourceTimeout:
    """No sample of `circuit` has arrived for `stall_seconds`. Repeated until one does."""

    circuit: int


@dataclass(frozen=True)
class RecordingFile:
    """A triggered record whose files have stopped changing."""

    path: Path
    file_hash: str  # Of the data file's content, name and modification time.
    mark_done: Callable[[], None]  # Call it once the record is imported.
    schedule_retry: Callable[[], None]  # Call it to have the record yielded again later.


@dataclass(frozen=True)
class SourceWarning:
    """A message for the log and the site's status."""

    text: str


@dataclass(frozen=True)
class Availability:
    """Whether the watched directory can be read."""

    is_available: bool


# A circuit's CircuitInfo precedes its samples.
SourceItem = CircuitInfo | SampleBatch | SourceTimeout | RecordingFile | SourceWarning | Availability


class Source(Protocol):
    phase_count: int = 3  # As far as it is known before the first sample.
    is_triggered: bool = False  # It yields only a relay's triggered records, so silence is not a gap.

    def read_items(self, stop: Event) -> Iterator[SourceItem]:
        """Yield items until the input ends or `stop` is set."""
