"""A waveform file of any format, as circuits of primary volts."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pqd_agent.formats.channel_names import get_volts_per_unit, sort_voltage_units
from pqd_agent.formats.circuits import Circuit, find_circuits, format_channel_name, select_circuit
from pqd_agent.formats.identity import get_stated_phases, identify_circuit
from pqd_agent.formats.raw import BATCH_VALUES, Channel, RawRecording
from pqd_agent.formats.registry import open_raw_recording
from pqd_agent.samples import CLIPPING_WARNING, PHASE_TIMEOUT_S, mask_out_of_range, split_valid_segments
from pqd_agent.signal_options import SignalOptions
from pqd_agent.signals import CircuitInfo, SampleBlock
from pqd_shared.arrays import Floats
from pqd_shared.errors import InputError
from pqd_shared.limits import MAX_CIRCUITS, MAX_SPAN_S, MAX_VOLTS, MIN_RATE_HZ

_PREVIEW_S = 0.2  # Ten cycles show whether a channel alternates.
_MAX_PREVIEW_VALUES = 8 * BATCH_VALUES
_MIN_CYCLE_SAMPLES = 6  # Slower segments hold envelopes.


@dataclass(frozen=True)
class Recording:
    name: str
    circuits: tuple[CircuitInfo, ...]  # Frequency and nominal voltage are None unless declared.
    _raw: RawRecording
    _channels_by_circuit: Sequence[Circuit]
    _scale: float
    warnings: set[str]  # `iter_blocks` adds to it.
    is_self_describing: bool  # Its channels, rate and frequency all came from its header.
    # Maps a fallback circuit of a stream's valid phases to the full circuit, whose gaps it covers.
    primary_circuits: Mapping[int, Circuit]

    def iter_blocks(self, circuits: Collection[int]) -> Iterator[tuple[int, SampleBlock]]:
        """Yield each block of `circuits` with its circuit number, in one pass over the file."""
        min_rate_hz = _MIN_CYCLE_SAMPLES * (self.circuits[0].frequency_hz or 50)
        for stream, block in self._raw.read():
            if not block.start_s <= MAX_SPAN_S:
                raise InputError(f"{self.name} spans more than ten years. Correct the clock, or give --rate.")
            if block.rate_hz < min_rate_hz:
                self.warnings.add("Its low-rate segments hold envelopes, not a waveform, and are skipped.")
                continue
            for number in circuits:
                circuit = self._channels_by_circuit[number]
                if circuit[0].stream == stream:
                    self._check_clipping(block, circuit)
                    volts = _convert_to_volts(self._clip_over_range(block.values), circuit, self._scale)
                    if primary := self.primary_circuits.get(number):
                        volts[np.isfinite(_convert_to_volts(block.values, primary)).all(axis=1)] = np.nan
                    for segment in split_valid_segments(replace(block, values=volts)):
                        yield number, segment

    def _check_clipping(self, block: SampleBlock, circuit: Circuit) -> None:
        """Warn of two consecutive samples at full scale. A single one is a normalized file's peak."""
        if full_scale := self._raw.full_scale:
            is_at_limit = np.abs(block.values[:, [channel.column for channel in circuit]]) >= full_scale
            if (is_at_limit[1:] & is_at_limit[:-1]).any():
                self.warnings.add(CLIPPING_WARNING)

    def _clip_over_range(self, stored: Floats) -> Floats:
        """Replace an infinite sample, a scope's over-range marker, by its channel's extreme finite value."""
        if not self._raw.marks_over_range or not (is_over_range := np.isinf(stored)).any():
            return stored
        self.warnings.add(CLIPPING_WARNING)
        finite = np.where(is_over_range, np.nan, stored)
        extremes = np.where(stored > 0, np.fmax.reduce(finite), np.fmin.reduce(finite))
        return np.where(is_over_range, extremes, stored)


def open_recording(path: Path, options: SignalOptions) -> Recording:
    """Open `path`, reading only enough to check that it is complete and to find its voltage channels."""
    raw = open_raw_recording(path, options)
    primary_circuits: dict[int, Circuit] = {}
    if options.channels:
        circuits = [select_circuit(raw.channels, options.channels, raw.name)]
    else:
        circuits = find_circuits(raw.channels, _read_previews(raw), raw.name)
        for circuit in tuple(circuits):
            valid = tuple(channel for channel in circuit if channel.invalid_s < PHASE_TIMEOUT_S)
            if 0 < len(valid) < len(circuit):
                primary_circuits[len(circuits)] = circuit
                circuits.append(valid)
    if len(circuits) > MAX_CIRCUITS:
        raise InputError(f"{raw.name} has more than {MAX_CIRCUITS} circuits. Choose one with --channels.")
    _check_rate(raw)
    _check_units(circuits, raw.name, options.scale)
    identities = [identify_circuit(circuit, raw.channels, path) for circuit in circuits]
    infos = tuple(
        CircuitInfo(
            channels=tuple(format_channel_name(channel, raw.channels) for channel in circuit),
            frequency_hz=options.frequency or raw.frequency_hz,
            nominal_v=options.nominal or (raw.nominal_v and raw.nominal_v * abs(options.scale)),
            origin=options.to_site_zone(raw.origin),
            circuit=number,
            key=key,
            name=name,
            stated_phases=get_stated_phases(circuit),
        )
        for number, (circuit, (key, name)) in enumerate(zip(circuits, identities, strict=True))
    )
    from_header = bool(raw.frequency_hz) and not (options.rate or options.channels or options.frequency)
    warnings = set(raw.warnings)
    return Recording(raw.name, infos, raw, circuits, options.scale, warnings, from_header, primary_circuits)


def _convert_to_volts(stored: Floats, channels: Sequence[Channel], scale: float = 1.0) -> Floats:
    factors = scale * np.array([get_volts_per_unit(channel.unit) or 1.0 for channel in channels])
    with np.errstate(invalid="ignore", over="ignore"):
        gains, offsets = np.array([(channel.gain, channel.offset) for channel in channels]).T * factors
        volts: Floats = stored[:, [channel.column for channel in channels]] * gains + offsets
    return volts


def _read_previews(raw: RawRecording) -> dict[Channel, Floats]:
    parts: dict[str, list[Floats]] = defaultdict(list)
    value_count = 0
    for stream, block in raw.read():
        parts[stream].append(block.values)
        value_count += block.values.size
        if block.end_s >= _PREVIEW_S or value_count > _MAX_PREVIEW_VALUES:
            break
    joined = {stream: np.concatenate(stored) for stream, stored in parts.items()}
    channels = (channel for channel in raw.channels if channel.stream in joined)
    return {c: mask_out_of_range(MAX_VOLTS, _convert_to_volts(joined[c.stream], [c])[:, 0]) for c in channels}


def _check_units(circuits: Sequence[Circuit], name: str, scale: float) -> None:
    for channel in (channel for circuit in circuits for channel in circuit):
        if scale == 1 and len(sort_voltage_units(channel.unit)) == 2:
            raise InputError(
                f"{name}: channel {channel.name!r} has two units, {channel.unit}. Keep only one."
            )


def _check_rate(raw: RawRecording) -> None:
    max_rate_hz = 0.0
    for _, block in raw.read():
        if (max_rate_hz := max(max_rate_hz, block.rate_hz)) >= MIN_RATE_HZ:
            return
    if max_rate_hz:
        raise InputError(
            f"{raw.name} is sampled at {max_rate_hz:.4g} Hz, too slowly for a waveform. "
            f"Record at {MIN_RATE_HZ} Hz or more, or correct the rate with --rate."
        )
