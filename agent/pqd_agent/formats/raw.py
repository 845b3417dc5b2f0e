"""The result of a format's reader: every channel of a file, with its unscaled values."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime

from pqd_agent.signals import SampleBlock
from pqd_shared.arrays import Floats
from pqd_shared.errors import InputError
from pqd_shared.limits import MAX_CHANNELS

type StreamBlock = tuple[str, SampleBlock]  # A stream's name, and its stored values (NaN where missing).

BATCH_VALUES = 1 << 17  # 1 MB as float64: amortizes the cost of a call, and fits the CPU cache.


@dataclass(frozen=True)
class Device:
    """The relay or merging unit that a channel comes from."""

    key: str  # The same in all of its records.
    name: str
    is_simulated: bool = False  # A test set.


@dataclass(frozen=True)
class Channel:
    name: str  # Empty where the file gives none.
    column: int  # In its stream's blocks.
    unit: str = ""
    phase: str = ""  # As spelled in the file.
    gain: float = 1.0  # primary value in `unit` = stored value * gain + offset
    offset: float = 0.0
    stream: str = ""  # The 9-2LE stream's name; empty in other formats.
    device: Device | None = None
    bus: str = ""  # COMTRADE's "circuit component being monitored".
    primary_rating: float = 0.0  # Of its instrument transformer, where secondary values are stored.
    invalid_s: float = 0.0  # How long a 9-2LE stream marks it invalid; infinite if it is never valid.


@dataclass(frozen=True)
class RawRecording:
    name: str
    channels: tuple[Channel, ...]
    read: Callable[[], Iterator[StreamBlock]]  # Each call is a new pass over the file.
    frequency_hz: float | None = None
    origin: datetime | None = None
    full_scale: float | None = None  # The stored value at which the ADC clips, if known.
    warnings: tuple[str, ...] = ()
    nominal_v: float | None = None  # Where the file states it.
    marks_over_range: bool = False  # An infinite value is a sample beyond the instrument's range.


def create_unnamed_channels(count: int, name: str) -> tuple[Channel, ...]:
    if not 0 < count <= MAX_CHANNELS:
        raise InputError(f"{name} has {count:,} channels; 1 to {MAX_CHANNELS:,} are read. Export fewer.")
    return tuple(Channel("", column) for column in range(count))


def iter_uniform_blocks(batches: Iterable[Floats], rate_hz: float) -> Iterator[StreamBlock]:
    start_index = 0
    for values in batches:
        yield "", SampleBlock(values, rate_hz, start_index / rate_hz)
        start_index += len(values)
