"""Decoding of IEC 61850-9-2LE Ethernet frames to blocks of phase voltages, for captures and live input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from pqd_agent.formats.pcap import sv_frames
from pqd_agent.formats.pcap.sv_frames import ARRIVAL, COUNTER, CURRENTS, SYNCH, VOLTAGES, Frame, StreamId
from pqd_agent.formats.pcap.sv_sequence import Sequencer
from pqd_agent.formats.raw import Channel, Device
from pqd_agent.signal_options import SignalOptions
from pqd_agent.signals import SampleBlock
from pqd_shared.arrays import Floats
from pqd_shared.limits import MAX_STREAMS

type _Blocks = Iterator[tuple[StreamId, SampleBlock]]

_NO_SAMPLES: Floats = np.empty((0, sv_frames.COLUMN_COUNT))
_VOLTS_PER_COUNT = 0.01
_RATES_HZ = (4000, 4800, 5760, 12800, 14400, 15360)  # Those of 9-2LE and of IEC 61869-9.
_RATE_SPAN_S = 0.25  # Long enough to identify the rate despite milliseconds of arrival jitter.
_MAX_COUNTER_STEP = 16  # Two frames of eight samples. Larger steps are left out of the rate's estimate.
# Phase voltages in use, with their tolerance: a dead line, transformer secondaries, low voltage, and above.
_SYSTEM_VOLTAGE_RANGES = ((0, 20), (50, 76), (90, 140), (195, 305), (310, 510), (520, 635), (1200, np.inf))


def list_voltage_channels(stream_id: StreamId) -> tuple[Channel, ...]:
    name = stream_id.name
    device = Device(f"sv:{name}", name, stream_id.is_simulated)
    return tuple(
        Channel(f"{name}.V{phase.lower()}", column, "V", phase, stream=name, device=device)
        for column, phase in enumerate("ABC")
    )


@dataclass
class _Stream:
    start_s: float = 0.0
    rate_hz: float | None = None
    buffered: Floats = field(default_factory=lambda: _NO_SAMPLES)  # Until the rate is known.
    sequencer: Sequencer | None = None
    was_synchronized: bool = False


class SampledValueDecoder:
    """Keeps each stream's state across calls. Signal time starts at the first frame of any stream."""

    def __init__(self, rate_hz: float | None = None, nominal_v: float | None = None) -> None:
        self.first_arrival_s: float | None = None
        self.warnings: dict[tuple[str, str], str] = {}  # By stream name and cause; only ever added to.
        self._rate_hz, self._nominal_v = rate_hz, nominal_v
        self._streams: dict[StreamId, _Stream] = {}

    @classmethod
    def from_options(cls, options: SignalOptions) -> Self:
        return cls(options.rate, options.nominal and options.nominal / abs(options.scale))

    @property
    def streams(self) -> list[StreamId]:
        return list(self._streams)

    def decode_frames(self, frames: Sequence[Frame]) -> _Blocks:
        """Frames that are not sampled values are skipped. Samples whose validity is not good are NaN."""
        for stream_id, samples in sv_frames.parse_frames(frames).items():
            if stream_id not in self._streams:
                if reason := self._get_rejection_reason(stream_id, samples):
                    self._add_warning(stream_id, "rejected", f"is not read: {reason}")
                    continue
                if self.first_arrival_s is None:
                    self.first_arrival_s = float(samples[0, ARRIVAL])
                start_s = max(float(samples[0, ARRIVAL]) - self.first_arrival_s, 0.0)
                self._streams[stream_id] = _Stream(start_s, self._rate_hz)
            self._check_synchronization(stream_id, samples[:, SYNCH])
            yield from self._decode_samples(stream_id, samples, is_last=False)

    def flush_blocks(self) -> _Blocks:
        for stream_id in self._streams:
            yield from self._decode_samples(stream_id, _NO_SAMPLES, is_last=True)

    def get_latest_arrival(self, stream_id: StreamId) -> tuple[float, float]:
        """Return the signal time and the arrival time of the newest sample of a stream that gave a block."""
        stream = self._streams[stream_id]
        assert stream.sequencer and stream.rate_hz
        index, arrival_s = stream.sequencer.get_latest_arrival()
        return stream.start_s + index / stream.rate_hz, arrival_s

    def _decode_samples(self, stream_id: StreamId, samples: Floats, is_last: bool) -> _Blocks:
        stream = self._streams[stream_id]
        if stream.rate_hz is None:
            samples = stream.buffered = np.concatenate([stream.buffered, samples])
            if (rate_hz := _estimate_rate_hz(samples, is_last)) is None:
                return
            stream.rate_hz, stream.buffered = rate_hz, samples[:0].copy()
        stream.sequencer = stream.sequencer or Sequencer(round(stream.rate_hz), samples[0])
        for index, counts in stream.sequencer.add_samples(samples, is_last):
            start_s = stream.start_s + index / stream.rate_hz
            yield stream_id, SampleBlock(counts * _VOLTS_PER_COUNT, stream.rate_hz, start_s)
        if stream.sequencer.has_conflict:
            message = "comes from two merging units, so neither is read. Give each its own svID."
            self._add_warning(stream_id, "conflict", message)

    def _get_rejection_reason(self, stream_id: StreamId, samples: Floats) -> str | None:
        if len(self._streams) >= MAX_STREAMS:
            return f"the limit is {MAX_STREAMS} streams. Filter the others out at the switch."
        if stream_id.value_count != sv_frames.LE_VALUE_COUNT:
            return (
                f"its data set has {stream_id.value_count:g} values, and IEC 61869-9 frames do not say which "
                "are voltages. Publish the 9-2LE data set of 4 currents and 4 voltages."
            )
        rms_v = _compute_rms(samples[:, VOLTAGES]) * _VOLTS_PER_COUNT
        is_nominal = self._nominal_v is not None and 0.5 < rms_v / self._nominal_v < 1.5
        if not is_nominal and _has_only_currents(samples):
            return (
                f"values 5 to 7 of its data set resemble its currents, and would be {rms_v:.0f} V. Publish "
                "4 currents and 4 voltages, as 9-2LE does. If that voltage is right, give it as --nominal."
            )
        return None

    def _check_synchronization(self, stream_id: StreamId, synch: Floats) -> None:
        stream = self._streams[stream_id]
        stream.was_synchronized |= bool(synch.any())
        if stream.was_synchronized and not synch[-1]:
            message = "lost its time synchronization (smpSynch is 0). Check the merging unit's clock source."
            self._add_warning(stream_id, "smpSynch", message)

    def _add_warning(self, stream_id: StreamId, cause: str, message: str) -> None:
        if len(self.warnings) < 4 * MAX_STREAMS:
            self.warnings.setdefault((stream_id.name, cause), f"Stream {stream_id.name!r} {message}")


def _compute_rms(counts: Floats) -> float:
    valid = counts[np.isfinite(counts)]
    return float(np.sqrt(np.mean(valid**2))) if valid.size else 0.0


def _has_only_currents(samples: Floats) -> bool:
    """Whether the voltage columns copy the currents, or are of their size and match no system voltage."""
    current_rms, voltage_rms = _compute_rms(samples[:, CURRENTS]), _compute_rms(samples[:, VOLTAGES])
    rms_v = voltage_rms * _VOLTS_PER_COUNT
    if not (rms_v > _SYSTEM_VOLTAGE_RANGES[0][1] and voltage_rms / 10 < current_rms < voltage_rms * 10):
        return False
    is_copy = _compute_rms(samples[:, VOLTAGES] - samples[:, CURRENTS]) < 0.01 * voltage_rms
    return is_copy or not any(low <= rms_v <= high for low, high in _SYSTEM_VOLTAGE_RANGES)


def _estimate_rate_hz(samples: Floats, is_last: bool) -> float | None:
    """Estimate the rate from the wrap of smpCnt, else from arrival times. None means too few samples."""
    _, first_rows = np.unique(samples[:, COUNTER], return_index=True)  # Drops a redundant link's duplicates.
    times_s, counters = samples[first_rows, ARRIVAL], samples[first_rows, COUNTER]
    candidates = [rate for rate in _RATES_HZ if rate > counters[-1]] or [int(counters[-1]) + 1]
    has_wrapped = counters[0] < _MAX_COUNTER_STEP and (np.diff(samples[:, COUNTER]) < -counters[-1] / 2).any()
    if has_wrapped and counters[-1] == candidates[0] - 1:
        return float(candidates[0])
    is_full = len(samples) > 2 * _RATES_HZ[-1]
    if not (is_last or is_full or np.ptp(samples[:, ARRIVAL]) >= _RATE_SPAN_S):
        return None
    steps, intervals_s = np.diff(counters), np.diff(times_s)
    is_regular = (steps <= _MAX_COUNTER_STEP) & (np.abs(intervals_s) < 0.02)
    elapsed_s = float(intervals_s[is_regular].sum())
    measured_hz = float(steps[is_regular].sum()) / elapsed_s if elapsed_s > 0 else 0
    if not 0.5 * _RATES_HZ[0] < measured_hz < 1.5 * _RATES_HZ[-1] and not is_last:
        return float(candidates[0]) if is_full else None  # Wait for the wrap.
    return float(min(candidates, key=lambda rate: abs(rate - measured_hz)))
