"""A pcap or pcapng capture of a process bus."""

import pickle
import struct
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from itertools import batched, islice
from pathlib import Path
from tempfile import SpooledTemporaryFile, gettempdir

import numpy as np

from pqd_agent.formats.pcap import container
from pqd_agent.formats.pcap.sampled_values import SampledValueDecoder, list_voltage_channels
from pqd_agent.formats.pcap.sv_frames import ETHERTYPE, Frame, StreamId, strip_tags
from pqd_agent.formats.raw import Channel, RawRecording, StreamBlock
from pqd_agent.signal_options import SignalOptions
from pqd_agent.signals import SampleBlock
from pqd_shared.errors import InputError, PqdError

_ETHERTYPE_OFFSETS = {1: 12, 113: 14, 276: 0}  # By link type: Ethernet, Linux SLL and SLL2.
_SLL2, _SLL2_HEADER_BYTES = 276, 20
_IPV4, _IPV6, _TCP, _UDP = b"\x08\x00", b"\x86\xdd", 6, 17
_BATCH_FRAMES = 8192
_SPOOLED_BYTES = 1 << 23  # Over a minute of one stream stays in memory.
_MAX_PMU_SEARCH_FRAMES = 2000  # A PMU sends at least ten frames a second.
_MAX_UNIX_S = 4e9


def matches_header(path: Path, header: bytes) -> bool:
    return header.startswith(container.MAGICS)


def open_recording(path: Path, options: SignalOptions) -> RawRecording:
    """Decode the entire file once and spool the blocks, since a stream may start anywhere in it."""
    name, decoder, spool = str(path), SampledValueDecoder.from_options(options), _Spool()
    frames = (frame for frame in _iter_frames(path, name) if frame[1].startswith(ETHERTYPE))
    for batch in batched(frames, _BATCH_FRAMES, strict=False):
        spool.add_blocks(decoder.decode_frames(batch))
    spool.add_blocks(decoder.flush_blocks())
    warnings = list(decoder.warnings.values())
    if warnings and spool.is_empty:
        raise InputError(f"{name}: {warnings[0]}")
    if decoder.first_arrival_s is None:
        raise _make_no_streams_error(path, name)
    warnings += [
        f"Stream {stream.name!r} is a test set's. Beside a real one, it is read only if --channels names it."
        for stream in decoder.streams
        if stream.is_simulated
    ]
    warnings += [
        f"Stream {stream!r} marks samples of phase {phase} invalid, for {duration_s:.3g} s in all."
        for (stream, phase), duration_s in spool.invalid_s.items()
    ]
    channels = (spool.add_validity(c) for stream in decoder.streams for c in list_voltage_channels(stream))
    has_clock = 0 < decoder.first_arrival_s < _MAX_UNIX_S
    origin = datetime.fromtimestamp(decoder.first_arrival_s, UTC) if has_clock else None
    return RawRecording(name, tuple(channels), spool.read_blocks, origin=origin, warnings=tuple(warnings))


class _Spool:
    """Decoded blocks, for repeated reading. Beyond `_SPOOLED_BYTES` they go to a temporary file."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_SPOOLED_BYTES)  # noqa: SIM115
        self._offsets: list[int] = []
        self.is_empty = True
        self.invalid_s: dict[tuple[str, str], float] = defaultdict(float)  # By stream name and phase.
        self._valid_phases: set[tuple[str, str]] = set()  # Those with at least one valid sample.
        weakref.finalize(self, self._file.close)

    def add_blocks(self, blocks: Iterable[tuple[StreamId, SampleBlock]]) -> None:
        named_blocks = [(stream_id.name, block) for stream_id, block in blocks]
        self.is_empty &= not named_blocks
        for name, block in named_blocks:
            for phase, invalid_count in zip("ABC", np.isnan(block.values).sum(axis=0).tolist(), strict=False):
                if invalid_count:
                    self.invalid_s[name, phase] += invalid_count / block.rate_hz
                if invalid_count < len(block.values):
                    self._valid_phases.add((name, phase))
        self._offsets.append(self._file.tell())
        try:
            pickle.dump(named_blocks, self._file)
        except OSError as error:
            raise PqdError(
                f"A long capture needs a fifth of its size in {gettempdir()} ({error.strerror}). "
                "Free some space, or set TMPDIR."
            ) from None

    def add_validity(self, channel: Channel) -> Channel:
        """Return `channel` with its `invalid_s`."""
        key = channel.stream, channel.phase
        return replace(channel, invalid_s=self.invalid_s.get(key, 0) if key in self._valid_phases else np.inf)

    def read_blocks(self) -> Iterator[StreamBlock]:
        for offset in self._offsets:
            self._file.seek(offset)
            yield from pickle.load(self._file)


def _iter_frames(path: Path, name: str) -> Iterator[Frame]:
    """Yield the frames of `path`. A truncated last packet is ignored; other damage is an InputError."""
    with path.open("rb") as stream:
        valid_bytes, has_frames = 0, False
        try:
            for link, arrival_s, packet in container.read_packets(stream):
                if len(packet) > container.MAX_PACKET_BYTES:
                    raise ValueError(f"packet length {len(packet)} exceeds the maximum")
                valid_bytes = stream.tell()
                if (offset := _ETHERTYPE_OFFSETS.get(link)) is not None:
                    has_frames = True
                    content = packet[:2] + packet[_SLL2_HEADER_BYTES:] if link == _SLL2 else packet[offset:]
                    yield arrival_s, strip_tags(content)
        except ValueError, struct.error, IndexError, MemoryError:
            is_oversized = stream.tell() - valid_bytes > container.MAX_PACKET_BYTES
            if not valid_bytes or stream.read(1) or is_oversized:
                raise InputError(f"{name} is a damaged capture. Copy or save it again.") from None
    if valid_bytes and not has_frames:
        raise InputError(f"{name} was not captured on Ethernet. Capture on the process bus's interface.")


def _make_no_streams_error(path: Path, name: str) -> InputError:
    frames = islice(_iter_frames(path, name), _MAX_PMU_SEARCH_FRAMES)
    if any(_is_synchrophasor(content) for _, content in frames):
        return InputError(
            f"{name} is an IEEE C37.118 stream, whose phasors hold no waveform. Use the device's COMTRADE "
            "records, an IEC 61850-9-2LE capture or an ADC instead."
        )
    return InputError(
        f"{name} holds no IEC 61850-9-2LE sampled values. Capture whole frames of EtherType 0x88BA."
    )


def _is_synchrophasor(content: bytes) -> bool:
    if len(content) < 42 or content[:2] not in (_IPV4, _IPV6):
        return False
    is_ipv4 = content[:2] == _IPV4
    protocol, header_bytes = (content[11], 4 * (content[2] & 15)) if is_ipv4 else (content[8], 40)
    segment = content[2 + header_bytes :]
    if protocol not in (_TCP, _UDP) or len(segment) < 20:
        return False
    payload = segment[4 * (segment[12] >> 4) if protocol == _TCP else 8 :]
    has_sync_word = len(payload) >= 16 and payload[0] == 0xAA and payload[1] & 0x8F in (1, 2, 3)
    return has_sync_word and 16 <= int.from_bytes(payload[2:4]) <= len(payload)
