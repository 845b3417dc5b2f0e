"""The configuration of a COMTRADE record (IEEE C37.111-1991, -1999 and -2013), with vendors' deviations."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from itertools import accumulate
from pathlib import Path

from pqd_agent.formats.channel_names import sort_voltage_units
from pqd_agent.formats.identity import identify_comtrade_device
from pqd_agent.formats.raw import Channel, Device
from pqd_shared.errors import InputError
from pqd_shared.limits import MAX_RATE_HZ, MAX_TIME_MULTIPLIER, MAX_VOLTS

SAMPLE_TYPES = {"ASCII": "", "BINARY": "<i2", "BINARY32": "<i4", "FLOAT32": "<f4"}
EXPORT_DEVICE_ID = "pqd-agent"  # Our exports state the nominal voltage as each channel's rating.
# Above these, both sides of a ratio share a unit: 750 kV / 57.7 V gives 13, and 3,000 V / 100 V gives 30.
_MAX_KILOVOLTS_PER_VOLT, _MAX_KILOVOLTS = 21, 1201
COUNTS = re.compile(r"^\s*\d+\s*,\s*(\d+)\s*A\s*,\s*(\d+)\s*D", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Segment:
    rate_hz: float  # 0 where the timestamps must be used.
    end: int  # The number of its last sample, counted from the start of the record.


@dataclass(frozen=True)
class Config:
    channels: tuple[Channel, ...]  # The analog ones.
    missing_markers: tuple[float, ...]  # Each channel's missing-value marker in an ASCII file.
    minimums: tuple[float, ...]  # The declared lowest stored value of each.
    is_1991: bool
    status_channel_count: int
    frequency_hz: float | None
    segments: tuple[Segment, ...]
    start: datetime | None
    encoding: str  # A key of SAMPLE_TYPES.
    timestamp_unit_s: float  # Seconds in one unit of the timestamps.
    nominal_v: float | None

    @property
    def sample_count(self) -> int:
        return self.segments[-1].end


class _LineReader:
    """Splits non-blank lines into fields, and tracks the line number and `expected` for errors."""

    def __init__(self, text: str) -> None:
        numbered = enumerate(re.split(r"\r*\n|\r", text.replace("\x1a", "")), 1)
        self._remaining = ((index, line) for index, line in numbered if line.strip() or index == 1)
        self.line_number, self.expected = 0, ""

    def read_fields(self, expected: str) -> list[str]:
        self.line_number, line = next(self._remaining, (0, ""))
        self.expected = expected
        return [field.strip().strip('"') for field in line.split(",")]


def parse_config(text: str, path: Path) -> Config:
    lines = _LineReader(text)
    try:
        return _parse_lines(lines, path)
    except ValueError, IndexError:
        cause = f": line {lines.line_number} is not" if lines.line_number else " ends before"
        raise InputError(f"{path}{cause} {lines.expected}. Copy the record from the device again.") from None


def _parse_lines(lines: _LineReader, path: Path) -> Config:
    station = lines.read_fields("the station")
    is_1991 = not any(re.fullmatch(r"(19|20)\d\d", field) and field != "1991" for field in station[2:])
    if not (counts := COUNTS.match(",".join(lines.read_fields("the count of channels")))):
        raise ValueError
    device = identify_comtrade_device(station[0], "".join(station[1:2]), path)
    analog, nominal_v = [], 0.0
    for column in range(int(counts[1])):
        fields = lines.read_fields("an analog channel")
        analog.append(_parse_analog_channel(fields, column, is_1991, device))
        if station[1:2] == [EXPORT_DEVICE_ID]:
            nominal_v = _parse_float(fields[10])
    for _ in range(int(counts[2])):
        if len(lines.read_fields("a status channel")) < 2:
            raise ValueError
    frequency_hz = _parse_float(lines.read_fields("the line frequency")[0].lower().removesuffix("hz"), 0)
    segments = _parse_segments(lines)
    start = lines.read_fields("the time of the first sample")
    lines.read_fields("the time of the trigger")
    encoding = lines.read_fields("the data's type (ASCII, BINARY, BINARY32 or FLOAT32)")[0].upper()
    if encoding not in SAMPLE_TYPES:
        raise ValueError
    multiplier = _parse_float(lines.read_fields("a time multiplier between 1e-9 and 1e9")[0], 1) or 1
    if not 1 / MAX_TIME_MULTIPLIER <= abs(multiplier) <= MAX_TIME_MULTIPLIER:
        raise ValueError
    has_nanoseconds = re.search(r"\.\d{7}", start[-1]) is not None
    return Config(
        channels=tuple(channel for channel, _, _ in analog),
        missing_markers=tuple(marker for _, marker, _ in analog),
        minimums=tuple(minimum for _, _, minimum in analog),
        is_1991=is_1991,
        status_channel_count=int(counts[2]),
        frequency_hz=next((mains for mains in (50.0, 60.0) if abs(frequency_hz - mains) < 4), None),
        segments=segments,
        start=_parse_datetime(start, is_1991, lines.read_fields("the time code")[0]),
        encoding=encoding,
        timestamp_unit_s=multiplier * (1e-9 if has_nanoseconds else 1e-6),
        nominal_v=nominal_v if 0 < nominal_v <= MAX_VOLTS else None,
    )


def _parse_float(field: str, default: float | None = None) -> float:
    value = default if default is not None and not field else float(field)
    if not math.isfinite(value):
        raise ValueError
    return value


def _parse_analog_channel(
    fields: list[str], column: int, is_1991: bool, device: Device
) -> tuple[Channel, float, float]:
    """Return the channel, its missing-value marker and its declared minimum."""
    _, name, phase, bus, unit, gain, offset, _, minimum, maximum, *ratio = fields
    to_primary, primary = 1.0, 0.0
    if is_secondary := len(ratio) >= 3 and ratio[2].upper() == "S":
        primary, secondary = _parse_float(ratio[0], 0), _parse_float(ratio[1], 0)
        to_primary = primary / secondary if primary > 0 and secondary > 0 else 1.0
    if len(units := sort_voltage_units(unit)) == 2:  # V/kV: the secondary's unit and the primary's.
        is_mixed_ratio = to_primary != 1 and to_primary < _MAX_KILOVOLTS_PER_VOLT and primary < _MAX_KILOVOLTS
        is_primary = len(ratio) >= 3 and not is_secondary
        unit = units[1] if is_primary or is_mixed_ratio else units[0]
    scaling = _parse_float(gain) * to_primary, _parse_float(offset, 0) * to_primary
    channel = Channel(name, column, unit, phase, *scaling, device=device, bus=bus, primary_rating=primary)
    marker = 999_999 if is_1991 else 99_999
    return channel, marker if _parse_float(maximum, 0) <= marker else math.nan, _parse_float(minimum, 0)


def _parse_segments(lines: _LineReader) -> tuple[Segment, ...]:
    segments = []
    for _ in range(max(int(lines.read_fields("the count of sampling rates")[0] or 0), 1)):
        rate, end, *_ = lines.read_fields("a sampling rate with its last sample")
        segments.append(Segment(_parse_float(rate, 0), round(_parse_float(end))))
        if not 0 <= segments[-1].rate_hz <= MAX_RATE_HZ or segments[-1].end < 0:
            raise ValueError
    ends = [segment.end for segment in segments]
    if ends != sorted(set(ends)):  # Some devices give each segment's own length.
        return tuple(Segment(s.rate_hz, end) for s, end in zip(segments, accumulate(ends), strict=True))
    return tuple(segments)


def _parse_datetime(fields: list[str], month_first: bool, time_code: str) -> datetime | None:
    """Return None for an invalid date, which does not prevent reading the samples."""
    match = re.fullmatch(r"(\d+)[-/.](\d+)[-/.](\d+),(\d+):(\d+):(\d\d?(?:\.\d*)?)", ",".join(fields))
    if not match:
        return None
    a, b, c, hour, minute = map(int, match.groups()[:5])
    year = c if c > 99 else c + (2000 if c < 70 else 1900)
    orders = [(a, b, c)] if a > 31 else [(year, a, b), (year, b, a)][:: 1 if month_first else -1]
    for year, month, day in orders:
        with suppress(ValueError, OverflowError):
            start = datetime(year, month, day, hour, minute, tzinfo=_parse_time_code(time_code))
            return start + timedelta(seconds=float(match[6])) if 1900 < year < 3000 else None
    return None


def _parse_time_code(time_code: str) -> timezone | None:
    if not (code := re.fullmatch(r"([-+]?)([01]?\d)(?:h([0-5]?\d)?)?t?", time_code, re.IGNORECASE)):
        return None
    offset = timedelta(hours=int(code[2]), minutes=int(code[3] or 0))
    return timezone(-offset if code[1] == "-" else offset)
