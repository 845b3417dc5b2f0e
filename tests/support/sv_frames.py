"""Sampled-value frames with any data set, smpCnt and flags."""

import numpy as np


def encode_element(tag, content):
    return bytes([tag, len(content)] if len(content) < 128 else [tag, 0x81, len(content)]) + content


def build_frames(volts, rate_hz=4000, *, counters=None, synch=2, svid="MU01", simulate=False, data_set=None):
    """Return (arrival time, content from the EtherType on) for each row of `volts`. NaN is sent as invalid.

    `data_set` holds each sample's values in counts, in place of four zero currents and `volts`.
    """
    if data_set is None:
        data_set = np.pad(volts * 100, ((0, 0), (4, 1)))
    words = np.stack([np.nan_to_num(data_set).round(), np.isnan(data_set)], axis=2).astype(">i4")
    counters = np.arange(len(words)) if counters is None else counters
    frames = []
    for index, (counter, state) in enumerate(zip(counters, np.broadcast_to(synch, len(words)), strict=True)):
        fields = {
            0x80: svid.encode(),
            0x82: int(counter % rate_hz).to_bytes(2),
            0x83: bytes(4),
            0x85: bytes([int(state)]),
            0x87: words[index].tobytes(),
        }
        asdu = encode_element(0x30, b"".join(encode_element(*field) for field in fields.items()))
        pdu = encode_element(0x60, encode_element(0x80, b"\1") + encode_element(0xA2, asdu))
        header = b"\x88\xba\x40\0" + (len(pdu) + 8).to_bytes(2) + bytes([0x80 * simulate, 0, 0, 0])
        frames.append((1000 + index / rate_hz, header + pdu))
    return frames


def delay_frames(frames, delay_s):
    return [(arrival_s + delay_s, content) for arrival_s, content in frames]
