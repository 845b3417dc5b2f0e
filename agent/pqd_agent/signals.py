"""The monitor's input. Signal time is the time in seconds from a source's or a recording's origin."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from pqd_agent.standards import PHASES
from pqd_agent.time_base import TimeBase
from pqd_shared.arrays import Floats


@dataclass(frozen=True)
class CircuitInfo:
    """One circuit's voltages, as a source describes them."""

    channels: tuple[str, ...]  # One to three phases, in order.
    frequency_hz: float | None = None  # Nominal; None where it must be measured.
    nominal_v: float | None = None  # RMS of one channel, primary; None where it must be measured.
    origin: datetime | None = None  # When `start_s` is 0; naive where the zone is unknown.
    circuit: int = 0
    key: str = ""  # Identifies the physical circuit across restarts and files.
    name: str = ""  # The display name: station, device and bus, or svID.
    time_base: TimeBase | None = field(default=None, compare=False)  # A live source's: it corrects `origin`.
    stated_phases: str = ""  # Each channel's phase letter, where its position does not give it.

    @property
    def phases(self) -> str:
        """The phase letter of each channel."""
        return self.stated_phases or PHASES[: len(self.channels)]

    @property
    def origin_s(self) -> float:
        """The current estimate of the Unix time at which `start_s` is 0; 0 where the time is unknown."""
        if self.time_base:
            return self.time_base.origin_s
        return self.origin.timestamp() if self.origin else 0.0

    def to_clock_time(self, time_s: float, origin_s: float | None = None) -> datetime | None:
        """Return the clock time of signal time `time_s`, from `origin_s` or from the current origin."""
        if self.origin is None or self.origin.tzinfo is None:
            return self.origin and self.origin + timedelta(seconds=time_s)
        # Adding a timedelta to an aware datetime is wrong by an hour across a daylight saving change.
        unix_s = (self.origin_s if origin_s is None else origin_s) + time_s
        return datetime.fromtimestamp(unix_s, self.origin.tzinfo)


@dataclass(frozen=True)
class SampleBlock:
    """Evenly spaced samples. A `start_s` after the previous block's `end_s` means a gap."""

    values: Floats  # [samples, phases], primary, all finite
    rate_hz: float
    start_s: float  # Signal time of the first sample.

    @property
    def end_s(self) -> float:
        return self.start_s + len(self.values) / self.rate_hz

    def is_contiguous_with(self, last: SampleBlock) -> bool:
        """Whether this block follows `last` without a gap, at the sample spacing of either."""
        spacing_s, last_spacing_s = 1 / self.rate_hz, 1 / last.rate_hz
        tolerance_s = min(spacing_s, last_spacing_s) / 2 + abs(spacing_s - last_spacing_s)
        return abs(self.start_s - last.end_s) <= tolerance_s
