"""An event's captures as COMTRADE records (IEEE C37.111-2013, BINARY, in primary volts)."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta

import numpy as np

from pqd_agent import event_text
from pqd_agent.formats.comtrade.config import EXPORT_DEVICE_ID
from pqd_agent.monitor.captures import Capture
from pqd_agent.monitor.events import Event
from pqd_shared.arrays import Floats
from pqd_shared.errors import InputError

_FULL_SCALE = 32_767  # -32,768 marks a missing sample.
_EPOCH = datetime(1970, 1, 1)


def export_comtrade(site: str, event: Event, captures: Sequence[Capture]) -> dict[str, bytes]:
    """Return the content of each file, by name. A long event's second capture is a second record."""
    if not captures:
        raise InputError(f"Event {event.id} has no stored waveform to export.")
    files, summary = {}, event_text.format_summary(event_text.attach_circuit(event, *captures))
    title = f"Site {site}, event {event.id}, {event_text.format_start_time(event)}: {summary}."
    for capture, suffix in zip(captures, ("", "-end"), strict=False):
        stem = f"{site}-event-{event.id}{suffix}"
        gains = np.maximum(np.abs(capture.volts).max(axis=0).astype(float), 1e-6) / _FULL_SCALE
        # The finest unit, down to a nanosecond, in which the last timestamp still fits 31 bits.
        tick_us = max(float(np.ptp(capture.sample_s)) * 1e6 / 2**31, 0.001)
        note = f"The nominal voltage is {capture.nominal_v:g} V, which each channel's 1:1 ratio states too."
        files[f"{stem}.cfg"] = _encode_config(site, event, capture, gains, tick_us)
        files[f"{stem}.dat"] = _encode_data(capture, gains, tick_us)
        files[f"{stem}.hdr"] = _encode_lines(title, note)
    return files


def _encode_config(site: str, event: Event, capture: Capture, gains: Floats, tick_us: float) -> bytes:
    trigger = event.time or _EPOCH + timedelta(seconds=event.start_s)
    start = trigger + timedelta(seconds=float(capture.sample_s[0]) - event.start_s)
    rate_hz, zone = _get_uniform_rate_hz(capture), _format_time_code(trigger)
    limits = f"{-_FULL_SCALE},{_FULL_SCALE},{capture.nominal_v:.9g},{capture.nominal_v:.9g},P"
    channels = enumerate(zip(capture.phases, map(_sanitize_field, capture.channels), gains, strict=True), 1)
    return _encode_lines(
        f"{site},{EXPORT_DEVICE_ID},2013",
        f"{len(gains)},{len(gains)}A,0D",
        *(f"{n},V{phase},{phase},{name},V,{gain:.9g},0,0,{limits}" for n, (phase, name, gain) in channels),
        f"{capture.frequency_hz:g}",
        "1" if rate_hz else "0",
        f"{rate_hz:.9g},{len(capture.volts)}",
        *(f"{timestamp:%d/%m/%Y,%H:%M:%S.%f}" for timestamp in (start, max(start, trigger))),
        "BINARY",
        f"{tick_us:.9g}",
        f"{zone},{zone}",
        "F,3",  # Clock quality and leap seconds are unknown.
    )


def _encode_data(capture: Capture, gains: Floats, tick_us: float) -> bytes:
    rows = np.empty(len(capture.volts), [("n", "<u4"), ("time", "<u4"), ("counts", "<i2", (len(gains),))])
    rows["n"] = np.arange(1, len(rows) + 1)
    rows["time"] = np.rint((capture.sample_s - capture.sample_s[0]) * 1e6 / tick_us)
    rows["counts"] = np.rint(capture.volts / gains)
    return rows.tobytes()


def _get_uniform_rate_hz(capture: Capture) -> float:
    """Return the rate, or 0 (use the timestamps) if samples were lost or the rate changed."""
    spacing_s = np.diff(capture.sample_s)
    return float(1 / spacing_s.mean()) if np.ptp(spacing_s) < spacing_s.mean() / 4 else 0


def _format_time_code(timestamp: datetime) -> str:
    if not (offset := f"{timestamp:%z}"):
        return "x"  # Not applicable. Other readers reject an empty field.
    return f"{offset[0]}{int(offset[1:3])}" + (f"h{offset[3:5]}" if offset[3:5] != "00" else "")


def _sanitize_field(name: str) -> str:
    """Return `name` without characters that could split a line or start a spreadsheet formula."""
    return re.sub(r"[^\w ./()-]", "_", name).lstrip(" -")[:64]


def _encode_lines(*lines: str) -> bytes:
    return "".join(f"{line}\r\n" for line in lines).encode()
