"""An array of samples by channels, or channels by samples, in a .npy file."""

from collections.abc import Iterator
from pathlib import Path

from pqd_agent.formats.raw import RawRecording, StreamBlock, create_unnamed_channels, iter_uniform_blocks
from pqd_agent.signal_options import SignalOptions
from pqd_shared.errors import InputError
from pqd_shared.tables.npy_files import MAGIC, NpyFile


def matches_header(path: Path, header: bytes) -> bool:
    return header.startswith(MAGIC)


def open_recording(path: Path, options: SignalOptions) -> RawRecording:
    name, rate_hz = str(path), options.rate
    with path.open("rb") as stream:
        shape = NpyFile.open(stream, name).shape
    if len(shape) not in (1, 2) or 0 in shape:
        raise InputError(f"{name} holds an array of shape {shape}. Save samples by channels, such as (n, 3).")
    if rate_hz is None:
        raise InputError(f"{name} does not state its sampling rate. Give --rate.")
    channel_count, sample_count = sorted((*shape, 1)[:2])

    def read_blocks() -> Iterator[StreamBlock]:
        with path.open("rb") as stream:
            npy_file = NpyFile.open(stream, name)
            is_column_major = npy_file.is_column_major == (shape[0] == sample_count)
            batches = npy_file.iter_rows(sample_count, channel_count, is_column_major)
            yield from iter_uniform_blocks(batches, rate_hz)

    return RawRecording(name, create_unnamed_channels(channel_count, name), read_blocks)
