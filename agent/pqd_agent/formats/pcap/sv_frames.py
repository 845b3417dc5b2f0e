"""Parsing of IEC 61850-9-2 Ethernet frames into arrays of samples.

A stream's frames share one layout, so one frame is parsed and the others are matched and sliced as an array.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pqd_shared.arrays import Floats
from pqd_shared.limits import MAX_STREAMS

ETHERTYPE = b"\x88\xba"
Frame = tuple[float, bytes]  # Arrival time in seconds, and the content from the first EtherType on.

# Columns of a sample array. Values are in counts, and NaN where the validity is not good.
ARRIVAL, COUNTER, SYNCH, CURRENTS, VOLTAGES = 0, 1, 2, slice(3, 6), slice(6, 9)
COLUMN_COUNT = 9
LE_VALUE_COUNT = 8  # 9-2LE's data set: four currents, then four voltages.

_TAG_BYTES = {b"\x81\x00": 4, b"\x88\xa8": 4, b"\x89\x2f": 6}  # Two kinds of VLAN, and an HSR ring.
_HEADER_BYTES = 10  # EtherType, APPID, length and two reserved words.
_SIMULATE_OFFSET, _SIMULATE_BIT = 6, 0x80  # In the first reserved word.
_PDU, _ASDUS, _ASDU, _ID, _COUNTER, _SYNCH, _DATA = 0x60, 0xA2, 0x30, 0x80, 0x82, 0x85, 0x87
_VALUE_BYTES = 8  # An int32 and its quality word.
_PHASE_WORDS = np.array([0, 2, 4, 8, 10, 12])  # Without the two neutrals.
_VALIDITY = 0b11  # Of the quality word; 0 is good.


class StreamId(NamedTuple):
    svid: str
    is_simulated: bool  # A test set publishes the svID of the merging unit that it replaces.
    data_bytes: int

    @property
    def name(self) -> str:
        return (self.svid or "unnamed") + " simulated" * self.is_simulated

    @property
    def value_count(self) -> float:
        return self.data_bytes / _VALUE_BYTES


class _AsduLayout(NamedTuple):
    stream_id: StreamId
    counter_offset: int
    synch_offset: int | None
    data_offset: int


def strip_tags(content: bytes) -> bytes:
    while length := _TAG_BYTES.get(content[:2]):
        content = content[length:]
    return content


def parse_frames(frames: Sequence[Frame]) -> dict[StreamId, Floats]:
    """Return each stream's samples in order of arrival. Frames that do not parse are skipped."""
    indices_by_length: dict[int, list[int]] = defaultdict(list)
    for index, (_, content) in enumerate(frames):
        indices_by_length[len(content)].append(index)
    arrivals_s = np.array([arrival_s for arrival_s, _ in frames])
    parts: dict[StreamId, list[Floats]] = defaultdict(list)
    for length, indices in indices_by_length.items():
        order = np.array(indices)
        content = b"".join([frames[index][1] for index in indices])
        table = np.frombuffer(content, np.uint8).reshape(len(order), length)
        unmatched = np.ones(len(order), bool)
        for row, index in enumerate(indices):
            if not unmatched[row] or (layout := _parse_layout(frames[index][1])) is None:
                continue
            fixed, asdus = layout
            matched = unmatched & (table[:, fixed] == table[row, fixed]).all(axis=1)
            unmatched &= ~matched
            for asdu in asdus:
                columns = order[matched], arrivals_s[order[matched]], *_extract_columns(table[matched], asdu)
                parts[asdu.stream_id].append(np.column_stack(columns))
            if not unmatched.any() or len(parts) > MAX_STREAMS:
                break
    joined = {stream_id: np.concatenate(rows) for stream_id, rows in parts.items()}
    by_arrival = sorted(joined.items(), key=lambda item: float(item[1][:, 0].min()))
    return {stream_id: rows[np.argsort(rows[:, 0], kind="stable"), 1:] for stream_id, rows in by_arrival}


def _extract_columns(table: NDArray[np.uint8], asdu: _AsduLayout) -> list[NDArray[np.generic]]:
    counters = np.ascontiguousarray(table[:, asdu.counter_offset : asdu.counter_offset + 2]).view(">u2")
    synch = np.zeros(len(table)) if asdu.synch_offset is None else table[:, asdu.synch_offset]
    if asdu.stream_id.value_count != LE_VALUE_COUNT:
        return [counters, synch, np.full((len(table), len(_PHASE_WORDS)), np.nan)]
    data = table[:, asdu.data_offset : asdu.data_offset + asdu.stream_id.data_bytes]
    words = np.ascontiguousarray(data).view(">i4")
    return [counters, synch, np.where(words[:, _PHASE_WORDS + 1] & _VALIDITY, np.nan, words[:, _PHASE_WORDS])]


def _parse_layout(content: bytes) -> tuple[list[int], list[_AsduLayout]] | None:
    """Return the offsets that all frames of one layout share (tags, lengths, svID), and the ASDUs."""
    fixed_offsets, asdus = [0, 1, _SIMULATE_OFFSET], []

    def parse_elements(span: range) -> list[tuple[int, range]]:
        """Return the tag and the value's span of each BER element in `span`."""
        elements, offset = [], span.start
        while offset < span.stop:
            length_bytes = content[offset + 1] & 0x7F if content[offset + 1] & 0x80 else 0
            start = offset + 2 + length_bytes
            length = int.from_bytes(content[offset + 2 : start]) if length_bytes else content[offset + 1]
            end = start + length
            if end > len(content):
                raise IndexError
            fixed_offsets.extend(range(offset, start))
            elements.append((content[offset], range(start, end)))
            offset = end
        return elements

    try:
        pdu = dict(parse_elements(range(_HEADER_BYTES, _HEADER_BYTES + 1)))[_PDU]  # Padding follows it.
        for tag, asdu in parse_elements(dict(parse_elements(pdu))[_ASDUS]):
            fields = dict(parse_elements(asdu))
            if tag != _ASDU or len(fields[_COUNTER]) != 2:
                return None
            fixed_offsets.extend(fields[_ID])
            svid = content[fields[_ID].start : fields[_ID].stop].decode("ascii", "replace")
            stream_id = StreamId(svid, bool(content[_SIMULATE_OFFSET] & _SIMULATE_BIT), len(fields[_DATA]))
            synch_offset = fields[_SYNCH][-1] if fields.get(_SYNCH) else None
            asdus.append(_AsduLayout(stream_id, fields[_COUNTER].start, synch_offset, fields[_DATA].start))
    except IndexError, KeyError:
        return None
    return (fixed_offsets, asdus) if content.startswith(ETHERTYPE) else None
