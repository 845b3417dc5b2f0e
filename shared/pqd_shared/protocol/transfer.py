"""Serialization of weights, and their splitting into chunks and reassembly."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pqd_shared.arrays import Vector
from pqd_shared.limits import CHUNK_BYTES, MIN_LINK_BYTES_PER_S
from pqd_shared.model.registry import WEIGHT_TYPE
from pqd_shared.protocol.frames import InvalidMessageError
from pqd_shared.protocol.messages import Chunk, compute_digest
from pqd_shared.protocol.versions import Version


@dataclass(frozen=True)
class SealedUpdate:
    round: int
    base: Version
    sample_count: int
    content: bytes


def to_bytes(weights: Vector) -> bytes:
    return np.asarray(weights, WEIGHT_TYPE).tobytes()


def from_bytes(content: bytes) -> Vector:
    return np.frombuffer(content, WEIGHT_TYPE)


def build_sealing_context(up_topic: str, round_number: int, base: Version) -> bytes:
    """Return the HPKE context that binds an update to its site and round, which prevents replay."""
    return f"pqd update\0{up_topic}\0{round_number}\0{base}".encode()


def count_chunks(size_bytes: int) -> int:
    return -(-size_bytes // CHUNK_BYTES)


def estimate_transfer_s(count: int) -> float:
    """Return the time that `count` chunks take on the slowest supported link."""
    return count * CHUNK_BYTES / MIN_LINK_BYTES_PER_S


def split_chunks(payload: bytes, indices: Iterable[int]) -> Iterator[dict[str, Any]]:
    """Yield the `Chunk` fields of `payload` for each of `indices` that is in range."""
    digest, count = compute_digest(payload), count_chunks(len(payload))
    for index in sorted(set(indices).intersection(range(count))):
        data = payload[index * CHUNK_BYTES : (index + 1) * CHUNK_BYTES]
        yield {"digest": digest, "index": index, "count": count, "data": data}


class ChunkAssembler:
    """Reassembles a payload of `size_bytes`, and never buffers more than that."""

    def __init__(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._count = count_chunks(size_bytes)
        self._digest = b""
        self._chunks: dict[int, bytes] = {}

    @property
    def missing(self) -> tuple[int, ...]:
        return tuple(index for index in range(self._count) if index not in self._chunks)

    def add_chunk(self, chunk: Chunk) -> bytes | None:
        """Return the payload if `chunk` completes it. A different digest discards the earlier chunks."""
        expected_bytes = min(CHUNK_BYTES, self._size_bytes - chunk.index * CHUNK_BYTES)
        if chunk.count != self._count or chunk.index >= self._count or len(chunk.data) != expected_bytes:
            raise InvalidMessageError(
                f"it is the wrong size for the network: chunk {chunk.index} of {chunk.count} has "
                f"{len(chunk.data):,} bytes, expected {self._size_bytes:,} bytes in {self._count} chunks"
            )
        if chunk.digest != self._digest:
            self._digest, self._chunks = chunk.digest, {}
        if chunk.index in self._chunks:
            raise InvalidMessageError("it repeats a chunk that has already arrived")
        self._chunks[chunk.index] = chunk.data
        if len(self._chunks) < self._count:
            return None
        payload = b"".join(self._chunks.pop(index) for index in range(self._count))
        if compute_digest(payload) != self._digest:
            raise InvalidMessageError("the reassembled payload does not match its digest")
        return payload
