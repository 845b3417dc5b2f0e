"""A COMTRADE record: a .cfg with its .dat, or one .cff.

The `comtrade` library is not used: it loads an entire record, and pads a truncated one with zeros, which
would read as an interruption.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from pqd_agent.formats.comtrade.config import COUNTS, Config, parse_config
from pqd_agent.formats.comtrade.data import DataFile
from pqd_agent.formats.raw import RawRecording, StreamBlock
from pqd_agent.formats.timestamps import iter_timestamped_blocks, unwrap_timestamps
from pqd_agent.signal_options import SignalOptions
from pqd_agent.signals import SampleBlock
from pqd_shared.arrays import Floats
from pqd_shared.errors import InputError
from pqd_shared.limits import MAX_CONFIG_BYTES
from pqd_shared.tables.text import decode_text

SECTION = re.compile(rb"-{2,} *file type *: *(\w+)[^\r\n]*(?:\r?\n|\r)", re.IGNORECASE)
_FIRST_SAMPLES = re.compile(rb"[\0\1]\0\0\0|\s*0*[01] *,[^\n]*,[^\n]*\n\s*0*[12] *,")  # Of a .dat.
_MIN_PAUSE_S = 0.002  # Beyond one sample interval. Some devices' timestamps have a resolution of 1 ms.


def find_companion_file(path: Path, suffix: str) -> Path | None:
    """Return the file beside `path` with the same stem and `suffix`, in any letter case."""
    for variant in (suffix, suffix.upper()):
        if path.with_suffix(variant).is_file():
            return path.with_suffix(variant)
    expected_name = path.with_suffix(suffix).name.casefold()
    return next((other for other in path.parent.iterdir() if other.name.casefold() == expected_name), None)


def matches_header(path: Path, header: bytes) -> bool:
    suffix = path.suffix.lower()
    is_data = suffix == ".dat" and bool(find_companion_file(path, ".cfg") or _FIRST_SAMPLES.match(header))
    return is_data or _is_config(path, header)


def open_recording(path: Path, options: SignalOptions) -> RawRecording:
    """`path` is any file of the record: the .cfg, the .dat or the .cff."""
    if path.suffix.lower() == ".dat":
        with path.open("rb") as stream:
            header = stream.read(1024)
        if config_path := find_companion_file(path, ".cfg"):
            path = config_path
        elif not _is_config(path, header):
            raise InputError(f"{path} has no {path.stem}.cfg beside it. Copy both files of the record.")
    data, rate_hz = _open_complete_data_file(path), options.rate
    config = data.config

    def read_blocks() -> Iterator[StreamBlock]:
        if rate_hz is None and any(segment.rate_hz == 0 for segment in config.segments):
            unit_s = config.timestamp_unit_s
            batches = ((rows[:, 1] * unit_s, rows[:, 2:]) for rows in data.iter_rows())
            blocks = iter_timestamped_blocks(unwrap_timestamps(batches, 2**32 * unit_s), str(data.path))
        else:
            blocks = _iter_blocks_by_rate(data.iter_rows(), config, rate_hz)
        return (("", block) for block in blocks)

    # Our own exports, which state `nominal_v`, are scaled to their peak and never clip.
    full_scale = 32767 if config.encoding == "BINARY" and config.nominal_v is None else None
    fields = config.channels, read_blocks, config.frequency_hz, config.start, full_scale
    return RawRecording(str(path), *fields, nominal_v=config.nominal_v)


def compute_content_hash(path: Path) -> str:
    """Return a hash that is independent of the record's names, line endings and scale factors.

    The last sample is excluded, because truncation inside its last number may be undetectable.
    """
    data = _open_complete_data_file(path)
    start = data.config.start
    digest, last = hashlib.sha256(str(start and start.replace(tzinfo=None)).encode()), b""
    for rows in data.iter_rows():
        digest.update(last + rows[:-1].tobytes())
        last = rows[-1].tobytes()
    return digest.hexdigest()


def _is_config(path: Path, header: bytes) -> bool:
    has_syntax = SECTION.search(header) or COUNTS.search(decode_text(header))
    return bool(has_syntax) or path.suffix.lower() in (".cfg", ".cff")


def _open_complete_data_file(path: Path) -> DataFile:
    data = _open_data_file(path)
    if (stored_count := data.count_samples()) < data.config.sample_count:
        raise InputError(
            f"{data.path} ends after {stored_count:,} of the {data.config.sample_count:,} samples that "
            f"{path.name} declares. Copy it from the device again."
        )
    return data


def _open_data_file(path: Path) -> DataFile:
    with path.open("rb") as stream:
        header = stream.read(MAX_CONFIG_BYTES + 1)
    sections = list(SECTION.finditer(header))
    kinds = [section[1].upper() for section in sections]
    if len(header) > MAX_CONFIG_BYTES and b"DAT" not in kinds:
        raise InputError(f"{path}: its configuration exceeds {MAX_CONFIG_BYTES >> 20} MiB. Copy it again.")
    if not sections:
        config = parse_config(decode_text(header), path)
        if (data := find_companion_file(path, ".dat")) is None or data == path:
            raise InputError(f"{path} has no {path.stem}.dat beside it. Copy both files of the record.")
        return DataFile(data, config)
    if kinds[0] != b"CFG" or b"DAT" not in kinds:
        raise InputError(f"{path} lacks its CFG or its DAT section. Copy it from the device again.")
    config = parse_config(decode_text(header[sections[0].end() : sections[1].start()]), path)
    return DataFile(path, config, sections[kinds.index(b"DAT")].end())


def _iter_blocks_by_rate(
    batches: Iterable[Floats], config: Config, rate_hz: float | None
) -> Iterator[SampleBlock]:
    """Time samples by the declared rates. Timestamps only reveal a pause between two segments."""
    segments = [segment for segment in config.segments if segment.end] or list(config.segments)
    index, row_count, start_s = 0, 0, 0.0
    last: Floats = np.full(2, np.nan)  # The previous sample's number and timestamp.
    for rows in batches:
        while len(rows):
            if index + 1 < len(segments) and row_count == segments[index].end:
                index += 1
                step_s = 1 / min(rate_hz or segment.rate_hz for segment in segments[index - 1 : index + 1])
                pause_s = float(rows[0, 1] - last[1]) * config.timestamp_unit_s - step_s
                start_s += pause_s if pause_s > _MIN_PAUSE_S else 0
                last = np.full(2, np.nan)
            length = segments[index].end - row_count if index + 1 < len(segments) else len(rows)
            part, rows = rows[:length], rows[length:]
            segment_hz = rate_hz or segments[index].rate_hz
            step_s = 1 / segment_hz
            for lost_count, run in _split_at_lost_samples(part, last, step_s / config.timestamp_unit_s):
                block = SampleBlock(run[:, 2:], segment_hz, start_s + lost_count * step_s)
                yield block
                start_s = block.end_s
            row_count, last = row_count + len(part), part[-1, :2]


def _split_at_lost_samples(rows: Floats, previous: Floats, step: float) -> Iterator[tuple[int, Floats]]:
    """Yield each run of `rows`, after the count of samples that numbers and timestamps both skip."""
    number_steps, timestamp_steps = np.diff(rows[:, :2], axis=0, prepend=previous[None]).T
    is_confirmed = np.abs(timestamp_steps / step - number_steps) < 0.25 * number_steps
    skips = np.flatnonzero((number_steps > 1) & is_confirmed)
    lost_counts = [0, *(int(count) - 1 for count in number_steps[skips])]
    return (pair for pair in zip(lost_counts, np.split(rows, skips), strict=True) if len(pair[1]))


def drop_companion_files(files: Sequence[str]) -> list[str]:
    """Return `files` without the .dat, .hdr and .inf of each listed .cfg, as a shell glob gives them."""
    records = {Path(file.casefold()).with_suffix("") for file in files if file.casefold().endswith(".cfg")}
    companions = {f"{record}{suffix}" for record in records for suffix in (".dat", ".hdr", ".inf")}
    return [file for file in files if str(Path(file.casefold())) not in companions]
