"""Delimited text from oscilloscopes and loggers: one sample in each row, with an optional time column."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import dateutil.parser
import numpy as np

from pqd_agent.formats import raw
from pqd_agent.formats.channel_names import get_volts_per_unit, is_current_unit
from pqd_agent.formats.raw import Channel, RawRecording, StreamBlock
from pqd_agent.formats.timestamps import iter_timestamped_blocks, unwrap_timestamps
from pqd_agent.formats.truncation import TAIL_ROWS, is_last_number_truncated
from pqd_agent.samples import mask_out_of_range
from pqd_agent.signal_options import SignalOptions
from pqd_shared.arrays import Floats
from pqd_shared.errors import InputError
from pqd_shared.limits import MIN_RATE_HZ
from pqd_shared.model.classes import WINDOW_SAMPLES
from pqd_shared.tables.delimited import Rows, Table
from pqd_shared.tables.layout import split_cells

_TIME_UNITS = {
    re.compile(rf"(?:.*(?:[\W_]|time|stamp))?(?:{unit})\W*"): seconds
    for unit, seconds in {
        "s|sec(ond)?s?": 1.0,
        "ms|msecs?|milli(second)?s?": 1e-3,
        "[u\u03bc](s|secs?)|micro(second)?s?": 1e-6,
        "ns|nsecs?|nano(second)?s?": 1e-9,
        "min(ute)?s?": 60.0,
    }.items()
}
_PHASE_IN_BRACKETS = re.compile(
    r"(.*\b([uv]|volt(age|s)?|spannung|tension))\s*[(\[]([abcrst]{1,2}|l?[123])[-,]?n?[)\]]", re.IGNORECASE
)
_UNIT_IN_NAME = re.compile(r"(.*?)\s*(?:[(\[]([^()\[\]]*)[)\]]|(?<=.)[_/ ]([kmM]?V|[mun]?s|[kK][vV]))")
_INDEX_IN_BRACKETS = re.compile(r".*[(\[]([:1], ?)?\d[)\]]")
_UNITS_SETTING = re.compile(r"(vertical|y)?[ _]?units?([ _]label)?:?", re.IGNORECASE)
_TIME_NAME = re.compile(r"time|zeit|temps|tiempo|tempo|\bseconds?\b|^t$|^x$|x-axis", re.IGNORECASE)
_DATE_THEN_TIME = re.compile(r"\w+\W+\w+\W+\d{1,4}[ T_,]+\d+:")
_UNIX_RANGE_S = (1e9, 4e9)  # The years 2001 to 2096, beyond any recording's relative time.
_MAX_TIMESTAMP = 1e19  # Above any timestamp, even in nanoseconds since 1970.
_DAY_S = 86_400
_AMBIGUOUS_DATE = "Its date may be day or month first, so events have no time. Write dates as 2027-01-31."


def matches_header(path: Path, header: bytes) -> bool:
    return True  # Text has no signature.


def open_recording(path: Path, options: SignalOptions) -> RawRecording:
    name, rate_hz = str(path), options.rate
    with path.open("rb") as stream:
        table = Table(stream, name)
        preview = mask_out_of_range(_MAX_TIMESTAMP, next(iter(table)).values)
    columns = _parse_columns(table)
    monotonic = [c for c in columns if _is_time_or_index(c, preview[:, c.column], table)]
    channels = tuple(column for column in columns if column not in monotonic)
    time_column, unit_s = _find_time_column(monotonic, preview, table)
    if time_column is None and rate_hz is None:
        if len(columns) == WINDOW_SAMPLES:
            raise InputError(f"{name} looks like a window file, a cycle a row. Use `pqd-agent classify`.")
        raise InputError(f"{name} has no time column with a known unit, so no known rate. Give --rate.")
    if time_column and rate_hz and _matches_rate(preview[:, time_column.column] * unit_s, rate_hz):
        rate_hz = None  # The timestamps are used, since they locate gaps.

    def iter_timed_rows(index: int) -> Iterator[tuple[Floats, Floats]]:
        for rows in _iter_rows(path):
            times = mask_out_of_range(_MAX_TIMESTAMP, rows.values[:, index]) - preview[0, index]
            if not np.isfinite(times).all():
                line = rows.line_numbers[int(np.isfinite(times).argmin())]
                raise InputError(f"{name}: line {line} has no time. Correct or remove the row.")
            yield times * unit_s, rows.values

    def read() -> Iterator[StreamBlock]:
        if rate_hz is not None:
            return raw.iter_uniform_blocks((rows.values for rows in _iter_rows(path)), rate_hz)
        assert time_column is not None
        rows = iter_timed_rows(time_column.column)
        rows = unwrap_timestamps(rows, _DAY_S) if _is_clock(time_column, table) else rows
        return (("", block) for block in iter_timestamped_blocks(rows, name))

    clock_column = next((column for column in monotonic if _is_clock(column, table)), time_column)
    start_times = _parse_start_times(clock_column, unit_s, preview, table) if clock_column else set()
    origin = next(iter(start_times)) if len(start_times) == 1 else None
    warnings = [_AMBIGUOUS_DATE] if len(start_times) > 1 else []
    if time_column and rate_hz is not None:
        warnings.append("Its time column does not agree with --rate, which was used.")
    return RawRecording(name, channels, read, origin=origin, warnings=tuple(warnings), marks_over_range=True)


def _iter_rows(path: Path) -> Iterator[Rows]:
    tail: Floats = np.empty(0)
    line = 0
    with path.open("rb") as stream:
        for rows in Table(stream, str(path)):
            tail, line = np.append(tail, rows.values[-TAIL_ROWS:, -1])[-TAIL_ROWS:], rows.line_numbers[-1]
            yield rows
    if is_last_number_truncated(path, tail):
        raise InputError(f"{path} ends inside the last number of line {line}. Copy the file again.")


def _parse_columns(table: Table) -> list[Channel]:
    """Return the columns of `table`, with names and units from a header of one or two rows."""
    positions = table.layout.columns
    columns = list(raw.create_unnamed_channels(len(positions), table.name))
    aligned = (_align_header(row, table) for row in table.header_rows)
    rows = [row for row in aligned if len(row) > positions[-1]]
    cells = [[row[index] for index in positions] for row in rows[-2:]]
    units = [""] * len(positions)
    if len(cells) == 2 and _is_units_row(cells[-1]):
        units = [unit.strip("()[] ") for unit in cells.pop()]
    for index, title in enumerate(cells[-1] if cells else ()):
        has_no_unit = _PHASE_IN_BRACKETS.fullmatch(title) or _INDEX_IN_BRACKETS.fullmatch(title)
        unit_match = None if has_no_unit else _UNIT_IN_NAME.fullmatch(title)
        unit = units[index] or (unit_match and (unit_match[2] or unit_match[3])) or ""
        columns[index] = replace(columns[index], name=title, unit=unit)
    stated_units = _find_units_setting(table)
    if len(columns) - len(stated_units) in (0, 1):  # The time column may have none.
        for index, unit in enumerate(stated_units, len(columns) - len(stated_units)):
            columns[index] = replace(columns[index], unit=columns[index].unit or unit)
    return columns


def _find_units_setting(table: Table) -> list[str]:
    """Return the units in a scope's setting such as `Vertical Units,V,A`, above or beside the samples."""
    rows = (split_cells(line, table.layout.separator) for line in table.head_lines if "unit" in line.lower())
    cells = (cell for row in rows if any(map(_UNITS_SETTING.fullmatch, row)) for cell in row)
    return [cell for cell in cells if get_volts_per_unit(cell) or is_current_unit(cell)]


def _align_header(titles: list[str], table: Table) -> list[str]:
    """Align `titles` with the data columns, despite a leading label or spaces within names."""
    extra = len(titles) - len(table.first_cells)
    if extra > 0 and table.layout.separator == " ":
        titles = re.findall(r"[^ ]+(?: [(\[][^ ]+)?", " ".join(titles))
        return titles if len(titles) == len(table.first_cells) else []
    return titles[1:] if extra == 1 and titles[0].casefold() == "signal" else titles  # Hioki.


def _is_units_row(cells: Sequence[str]) -> bool:
    units = [cell.strip("()[] ") for cell in cells]
    has_volts = any(get_volts_per_unit(cell) for cell in units)
    has_only_amperes = all(is_current_unit(cell) for cell in units[1:]) and is_current_unit(units[-1])
    return (has_volts or has_only_amperes) and not any(re.match(r"[UV].$", cell) for cell in units)


def _is_clock(column: Channel, table: Table) -> bool:
    return table.layout.columns[column.column] in table.clock_columns


def _is_time_or_index(column: Channel, values: Floats, table: Table) -> bool:
    steps = np.diff(values[np.isfinite(values)])
    reversal_count = min(np.count_nonzero(steps > 0), np.count_nonzero(steps < 0))
    if _is_clock(column, table) or (_TIME_NAME.search(column.name) and reversal_count <= len(steps) / 10):
        return True
    # At a high rate the first rows span under a cycle, so a voltage can rise too, but not linearly.
    if not (len(steps) > 1 and steps.min() >= 0 and steps.sum() > 0):
        return False
    rise = np.cumsum(steps)
    line = np.linspace(rise[0], rise[-1], len(rise))
    return column.column == 0 or bool(np.abs(rise - line).max() < 0.002 * rise[-1])


def _find_time_column(columns: list[Channel], preview: Floats, table: Table) -> tuple[Channel | None, float]:
    """Return the time column and its unit in seconds. A strictly increasing column is preferred."""
    timed = [(c, unit_s) for c in columns if (unit_s := _infer_unit_s(c, preview[:, c.column], table))]
    strict = [(c, unit_s) for c, unit_s in timed if (np.diff(preview[:, c.column]) > 0).all()]
    return next(iter(strict + timed), (None, 1.0))


def _infer_unit_s(column: Channel, times: Floats, table: Table) -> float | None:
    """Return the unit of `times` in seconds. With no stated unit, 1 s is assumed if the rate is plausible."""
    if _is_clock(column, table):
        return 1.0
    for unit, unit_s in _TIME_UNITS.items():
        if unit.fullmatch((column.unit or column.name).casefold()):
            return unit_s
    for unit_s in (1.0, 1e-3, 1e-6, 1e-9):
        if _UNIX_RANGE_S[0] < times[0] * unit_s < _UNIX_RANGE_S[1]:
            return unit_s
    return 1.0 if len(times) > 1 and not np.median(np.diff(times)) > 1 / MIN_RATE_HZ else None


def _matches_rate(times_s: Floats, rate_hz: float) -> bool:
    """Whether `times_s` agree with `rate_hz` (--rate) within 1 %, and so can still locate gaps."""
    steps = np.diff(times_s)
    if len(steps) == 0 or not steps.min() >= 0:
        return False
    regular_steps = steps[steps <= max(3 / rate_hz, float(np.percentile(steps, 90)))]
    return bool(abs(regular_steps.mean() * rate_hz - 1) < 0.01)


def _parse_start_times(time_column: Channel, unit_s: float, preview: Floats, table: Table) -> set[datetime]:
    """Return every possible time of the first row: 01/02/2024 has two."""
    if _UNIX_RANGE_S[0] < (first_s := preview[0, time_column.column] * unit_s) < _UNIX_RANGE_S[1]:
        return {datetime.fromtimestamp(first_s, UTC)}
    index, cells = table.layout.columns[time_column.column], table.first_cells
    return _parse_datetimes(cells[index]) or _parse_datetimes(" ".join(cells[max(index - 1, 0) : index + 1]))


def _parse_datetimes(text: str) -> set[datetime]:
    if not _DATE_THEN_TIME.match(text):
        return set()
    day_first = (False,) if text[:4].isdigit() else (True,) if re.match(r"\d+\.", text) else (False, True)
    try:
        return {dateutil.parser.parse(text.replace("_", " "), dayfirst=order) for order in day_first}
    except ValueError, OverflowError:
        return set()
