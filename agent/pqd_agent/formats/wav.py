"""WAV and RF64: integer samples of 8 to 32 bits, or floats. The standard library reads only plain PCM."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pqd_agent.formats.raw import BATCH_VALUES, RawRecording, create_unnamed_channels, iter_uniform_blocks
from pqd_agent.signal_options import SignalOptions
from pqd_shared.arrays import Floats
from pqd_shared.errors import InputError
from pqd_shared.limits import MAX_RATE_HZ

_INTEGER, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_SAMPLE_BYTES = {_INTEGER: (1, 2, 3, 4), _FLOAT: (4, 8)}
_UNKNOWN_SIZES = (0, 0xFFFFFFFF)  # Left by a recorder that was interrupted, or wrote to a pipe.
_MAX_CHUNKS = 100  # Before the data chunk. Audio editors add a few.


@dataclass(frozen=True)
class _Format:
    format_tag: int
    channel_count: int
    rate_hz: int
    sample_bytes: int

    def decode_frames(self, content: bytes) -> Floats:
        if self.format_tag == _FLOAT:
            values = np.frombuffer(content, f"<f{self.sample_bytes}")
        elif self.sample_bytes == 1:
            values = np.frombuffer(content, np.uint8) - 128.0
        elif self.sample_bytes == 3:
            widened = np.zeros((len(content) // 3, 4), np.uint8)
            widened[:, 1:] = np.frombuffer(content, np.uint8).reshape(-1, 3)
            values = widened.view("<i4") >> 8
        else:
            values = np.frombuffer(content, f"<i{self.sample_bytes}")
        with np.errstate(invalid="ignore"):
            return values.astype(np.float64).reshape(-1, self.channel_count)


def matches_header(path: Path, header: bytes) -> bool:
    return header.startswith((b"RIFF", b"RF64", b"BW64")) and header[8:12] == b"WAVE"


def open_recording(path: Path, options: SignalOptions) -> RawRecording:
    name = str(path)
    with path.open("rb") as stream:
        try:
            header, declared_bytes = _read_header(stream)
        except struct.error, ValueError, ZeroDivisionError:
            raise InputError(f"{name} has a damaged WAV header. Copy or export it again.") from None
        data_offset = stream.tell()
    if header.sample_bytes not in _SAMPLE_BYTES.get(header.format_tag, ()):
        raise InputError(f"{name} is a compressed WAV. Export it as PCM or floating point.")
    rate_hz = options.rate or header.rate_hz
    if not options.rate and header.rate_hz > MAX_RATE_HZ:
        raise InputError(f"{name} declares {header.rate_hz:,} Hz, over {MAX_RATE_HZ:,}. Give --rate.")
    channels = create_unnamed_channels(header.channel_count, name)
    frame_bytes = header.channel_count * header.sample_bytes
    stored_count = (path.stat().st_size - data_offset) // frame_bytes
    frame_count = stored_count if declared_bytes in _UNKNOWN_SIZES else declared_bytes // frame_bytes
    if stored_count < frame_count:
        raise InputError(
            f"{name} ends after {stored_count:,} of the {frame_count:,} samples that its header declares. "
            "Copy it again."
        )

    def iter_batches() -> Iterator[Floats]:
        batch_frames = BATCH_VALUES // header.channel_count
        with path.open("rb") as stream:
            stream.seek(data_offset)
            for index in range(0, frame_count, batch_frames):
                yield header.decode_frames(stream.read(min(batch_frames, frame_count - index) * frame_bytes))

    full_scale = 2.0 ** (8 * header.sample_bytes - 1) - 1 if header.format_tag == _INTEGER else None
    return RawRecording(
        name, channels, lambda: iter_uniform_blocks(iter_batches(), rate_hz), full_scale=full_scale
    )


def _read_header(stream: BinaryIO) -> tuple[_Format, int]:
    """Return the format and the data chunk's size in bytes. Leave `stream` at the first sample."""
    stream.seek(12)
    header, rf64_size = None, None
    for _ in range(_MAX_CHUNKS):
        chunk_id, size = struct.unpack("<4sI", stream.read(8))
        if chunk_id == b"data" and header and header.rate_hz:
            return header, size if rf64_size is None else rf64_size
        end = stream.tell() + size + size % 2
        if chunk_id == b"ds64":
            (rf64_size,) = struct.unpack("<8xQ", stream.read(16))
        elif chunk_id == b"fmt ":
            format_tag, channel_count, rate_hz, frame_bytes = struct.unpack("<HHI4xH2x", stream.read(16))
            if format_tag == _EXTENSIBLE:
                (format_tag,) = struct.unpack("<8xH", stream.read(10))
            header = _Format(format_tag, channel_count, rate_hz, frame_bytes // channel_count)
        stream.seek(end)
    raise ValueError("no data chunk")
