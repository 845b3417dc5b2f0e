"""The packets of a pcap or pcapng file."""

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

Packet = tuple[int, float, bytes]  # The link type, the arrival time in seconds, and the content.

MAX_PACKET_BYTES = 1 << 18  # libpcap's maximum snapshot length.
# By magic number: the byte order, and the timestamps' ticks per second.
_CLASSIC_FORMATS = {
    bytes.fromhex("a1b2c3d4"): (">", 10**6),
    bytes.fromhex("d4c3b2a1"): ("<", 10**6),
    bytes.fromhex("a1b23c4d"): (">", 10**9),
    bytes.fromhex("4d3cb2a1"): ("<", 10**9),
}
_FILE_HEADER_BYTES = 24
_LINK_TYPE_MASK = 0xFFFF  # The upper bits give the length of a frame check sequence.
_PCAPNG_MAGIC = b"\n\r\r\n"
_LITTLE_ENDIAN = bytes.fromhex("4d3c2b1a")
_MIN_BLOCK_BYTES = 12  # Its type, and its length at each end.
_PACKET_OFFSET = 28
# By block type: the interface, both halves of the time, and the captured length.
_PACKET_HEADERS = {6: "8xIIII", 2: "8xH2xIII"}
_INTERFACE_BLOCK, _INTERFACE_OPTIONS_OFFSET = 1, 16
_RESOLUTION_OPTION, _OFFSET_OPTION = 9, 14  # if_tsresol and if_tsoffset.
MAGICS = (_PCAPNG_MAGIC, *_CLASSIC_FORMATS)


class _Interface(NamedTuple):
    link: int
    ticks_per_s: int
    offset_s: int


def read_packets(stream: BinaryIO) -> Iterator[Packet]:
    """Yield the packets of `stream`. Damage or truncation raises ValueError, IndexError or `struct.error`."""
    is_pcapng = stream.read(4) == _PCAPNG_MAGIC
    stream.seek(0)
    return _read_pcapng(stream) if is_pcapng else _read_classic(stream)


def _read_classic(stream: BinaryIO) -> Iterator[Packet]:
    file_header = stream.read(_FILE_HEADER_BYTES)
    order, ticks_per_s = _CLASSIC_FORMATS[file_header[:4]]
    link = struct.unpack(order + "20xI", file_header)[0] & _LINK_TYPE_MASK
    record_header = struct.Struct(order + "III4x")
    while header := stream.read(record_header.size):
        seconds, ticks, size = record_header.unpack(header)
        if size > MAX_PACKET_BYTES or len(content := stream.read(size)) < size:
            raise ValueError(f"the record's length of {size} bytes is wrong")
        yield link, seconds + ticks / ticks_per_s, content


def _read_pcapng(stream: BinaryIO) -> Iterator[Packet]:
    order, interfaces = "<", list[_Interface]()
    while block := stream.read(_MIN_BLOCK_BYTES):
        if block.startswith(_PCAPNG_MAGIC):  # Concatenated files have one section each.
            order, interfaces = "<" if block.endswith(_LITTLE_ENDIAN) else ">", []
        block_type, length = struct.unpack_from(order + "II", block)
        block += stream.read(max(length - _MIN_BLOCK_BYTES, 0))
        if len(block) != length or block[-4:] != block[4:8]:
            raise ValueError("the block's lengths differ")
        if header_format := _PACKET_HEADERS.get(block_type):
            interface_id, high, low, size = struct.unpack_from(order + header_format, block)
            link, ticks_per_s, offset_s = interfaces[interface_id]
            yield link, offset_s + (high << 32 | low) / ticks_per_s, block[_PACKET_OFFSET:][:size]
        elif block_type == _INTERFACE_BLOCK:
            interfaces.append(_parse_interface(block, order))


def _parse_interface(block: bytes, order: str) -> _Interface:
    options, position = {}, _INTERFACE_OPTIONS_OFFSET
    while position < len(block) - 4:
        code, size = struct.unpack_from(order + "HH", block, position)
        options[code] = block[position + 4 : position + 4 + size]
        position += 4 + size + -size % 4
    (link,) = struct.unpack_from(order + "8xH", block)
    (resolution,) = options.get(_RESOLUTION_OPTION, b"\6")
    (offset_s,) = struct.unpack(order + "q", options.get(_OFFSET_OPTION, bytes(8)))
    return _Interface(link, (2 if resolution & 0x80 else 10) ** (resolution & 0x7F), offset_s)
