"""Writes a known signal as COMTRADE or 9-2LE, as a relay or a merging unit would."""

import struct
from collections.abc import Iterable, Sequence
from pathlib import Path

import dpkt
import numpy as np

from pqd_agent.formats.pcap.sv_frames import Frame
from pqd_shared.arrays import Floats

_DTYPES = {"BINARY": "<i2", "BINARY32": "<i4", "FLOAT32": "<f4"}
VOLTS_PER_COUNT = 0.02


def encode_comtrade(
    volts: Floats,
    encoding: str = "BINARY",
    rate_hz: float = 4000,
    names: Sequence[str] = ("VA", "VB", "VC"),
    year: str = "1999",
    stamps_us: Floats | None = None,
) -> tuple[str, bytes]:
    """Return the .cfg text and the .dat bytes. NaN is written as `encoding`'s missing-value marker."""
    count, ratio = len(volts), "" if year == "" else ",1,1,P"
    config = [
        f"Quay,relay 7,{year}".rstrip(","),
        f"{len(names) + 1},{len(names)}A,1D",
        *(f"{n},{name},,,V,{VOLTS_PER_COUNT},0,0,-32767,32767{ratio}" for n, name in enumerate(names, 1)),
        "1,trip,,,0",
        "50",
        *(["1", f"{rate_hz},{count}"] if stamps_us is None else ["0", f"0,{count}"]),
        "03/04/2026,10:00:00.000000",
        "03/04/2026,10:00:00.100000",
        encoding,
        *(["1"] if year else []),
    ]
    times_us = np.round(np.arange(count) * 1e6 / rate_hz if stamps_us is None else stamps_us).astype(np.int64)
    counts = np.round(volts / VOLTS_PER_COUNT)
    if encoding == "ASCII":
        rows = np.column_stack(
            [np.arange(count) + 1, times_us, np.nan_to_num(counts, nan=99999), np.zeros(count)]
        )
        data = "".join(",".join(map(str, row)) + "\r\n" for row in rows.astype(int).tolist()).encode()
    else:
        dtype = np.dtype(_DTYPES[encoding])
        records = np.zeros(count, [("n", "<u4"), ("t", "<u4"), ("a", dtype, (len(names),)), ("d", "<u2")])
        records["n"], records["t"] = np.arange(count) + 1, times_us % 2**32
        records["a"] = counts if dtype.kind == "f" else np.nan_to_num(counts, nan=np.iinfo(dtype).min)
        data = records.tobytes()
    return "\r\n".join(config) + "\r\n", data


def save_record(path: Path, config: str | bytes, data: bytes) -> Path:
    path.with_suffix(".dat").write_bytes(data)
    path.write_bytes(config if isinstance(config, bytes) else config.encode())
    return path


def _encode_tlv(tag: int, content: bytes) -> bytes:
    length = bytes([len(content)]) if len(content) < 128 else b"\x82" + len(content).to_bytes(2)
    return bytes([tag]) + length + content


def encode_sampled_values(
    volts: Floats,
    rate_hz: int = 4000,
    stream: str = "MU01",
    per_frame: int = 1,
    vlan: bool = True,
    first_count: int = 0,
) -> list[Frame]:
    """Return 9-2LE frames, each with its arrival time. NaN samples are flagged as invalid."""
    words = np.zeros((len(volts), 16), ">i4")
    words[:, 8:14:2], words[:, 9:14:2] = np.round(np.nan_to_num(volts) * 100), np.isnan(volts)
    frames = []
    for offset in range(0, len(volts), per_frame):
        asdus = b"".join(
            _encode_tlv(
                0x30,
                _encode_tlv(0x80, stream.encode())
                + _encode_tlv(0x82, ((first_count + index) % rate_hz).to_bytes(2))
                + _encode_tlv(0x83, bytes(4))
                + _encode_tlv(0x85, b"\1")
                + _encode_tlv(0x87, words[index].tobytes()),
            )
            for index in range(offset, offset + per_frame)
        )
        pdu = _encode_tlv(0x60, _encode_tlv(0x80, bytes([per_frame])) + _encode_tlv(0xA2, asdus))
        header = bytes.fromhex("010ccd040000 020000000001" + "81008000" * vlan + "88ba")
        frames.append((1.8e9 + offset / rate_hz, header + struct.pack(">HH4x", 0x4000, len(pdu) + 8) + pdu))
    return frames


def save_capture(path: Path, frames: Iterable[Frame]) -> Path:
    with path.open("wb") as stream:
        writer = (dpkt.pcapng if path.suffix == ".pcapng" else dpkt.pcap).Writer(stream)
        for arrival_s, frame in frames:
            writer.writepkt(frame, arrival_s)
    return path
