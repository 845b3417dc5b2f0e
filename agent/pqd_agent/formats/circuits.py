"""Selection of a recording's phase-voltage channels, and their grouping into circuits."""

from collections.abc import Mapping, Sequence
from itertools import combinations, groupby

import numpy as np

from pqd_agent.formats import channel_names
from pqd_agent.formats.channel_names import PhaseAssignment, is_voltage_by_name, normalize_name
from pqd_agent.formats.raw import Channel
from pqd_shared.arrays import Floats
from pqd_shared.errors import InputError

Circuit = tuple[Channel, ...]
type Previews = Mapping[Channel, Floats]  # The first cycles of each channel, in volts.

_MAX_AMPLITUDE_RATIO = 2.0  # Between the phases of one circuit. A current probe's signal rarely qualifies.
_MAX_CORRELATION = -0.25  # Phases give -0.5, or -1 if split-phase. A voltage and its current give over 0.
_MAX_LISTED_CHANNELS = 40  # In an error message.


def format_channel_name(channel: Channel, channels: Sequence[Channel]) -> str:
    return channel.name or str(channels.index(channel) + 1)


def select_circuit(channels: Sequence[Channel], selectors: Sequence[str], name: str) -> Circuit:
    """Return the circuit that `selectors` (--channels) name: channel names, numbers from 1, or a stream."""
    normalized = [normalize_name(selector) for selector in selectors]
    if stream := tuple(c for c in channels if c.stream and [normalize_name(c.stream)] == normalized):
        return stream
    circuit = tuple(_find_channel(channels, selector, name) for selector in selectors)
    if len(set(circuit)) < len(circuit) or len({channel.stream for channel in circuit}) > 1:
        raise _make_channel_error(f"{name}: --channels must name different channels of one stream", channels)
    return circuit


def find_circuits(channels: Sequence[Channel], previews: Previews, name: str) -> list[Circuit]:
    """Return the circuits in file order. `previews` decide where the channel names are ambiguous."""
    if any(channel.stream for channel in channels):
        return _group_by_stream(channels)
    circuits = _detect_circuits(channels, previews, name)
    used = {channel for circuit in circuits for channel in circuit}
    return [_complete_circuit(circuit, channels, used, previews) for circuit in circuits]


def _group_by_stream(channels: Sequence[Channel]) -> list[Circuit]:
    """Omit a phase that is never valid, and a test set's streams if there are real ones."""
    real_channels = [channel for channel in channels if not (channel.device and channel.device.is_simulated)]
    streams = [tuple(group) for _, group in groupby(real_channels or channels, lambda c: c.stream)]
    return [tuple(c for c in stream if c.invalid_s < np.inf) or stream for stream in streams]


def _detect_circuits(channels: Sequence[Channel], previews: Previews, name: str) -> list[Circuit]:
    candidates = [
        c for c in filter(channel_names.is_voltage_candidate, channels) if not _is_ramp(previews.get(c))
    ]
    candidates = candidates or [channel for channel in channels if is_voltage_by_name(channel)]
    candidates = [c for c in candidates if c not in previews or np.isfinite(previews[c]).any()] or candidates
    if circuits := min(_group_by_name(candidates, False), _group_by_name(candidates, True), key=len):
        # Relays record each phase's magnitude too, under much the same name.
        waveforms = [group for group in circuits if not all(_is_unipolar(previews.get(c)) for c in group)]
        return waveforms or circuits
    if any(channel.name for channel in candidates):
        candidates = [c for c in candidates if channel_names.is_declared_voltage(c)] or candidates
        candidates = [c for c in candidates if _is_alternating(previews.get(c))] or candidates
    if not candidates:
        raise _make_channel_error(f"{name} has no voltage channel", channels, "To use one, give --channels.")
    if len(candidates) > 3 or not _can_be_one_circuit(candidates, previews):
        raise _make_channel_error(f"{name} does not show which channels are the phase voltages", channels)
    return [tuple(candidates)]


def _complete_circuit(
    circuit: Circuit, channels: Sequence[Channel], used: set[Channel], previews: Previews
) -> Circuit:
    """Extend `circuit` to three adjacent channels that sum to zero, for names such as V0, V1, V2."""
    index = channels.index(circuit[0])
    for first in range(max(index - 2, 0), min(index + 1, len(channels) - 2)):
        triple = tuple(channels[first : first + 3])
        others = [channel for channel in triple if channel not in circuit]
        is_free = all(c not in used and channel_names.can_hold_volts(c) for c in others)
        if others and len(others) + len(circuit) == 3 and is_free and _is_balanced(triple, previews):
            return triple
    return circuit


def _is_balanced(triple: Circuit, previews: Previews) -> bool:
    if not all(channel in previews for channel in triple):
        return False
    waves = np.nan_to_num([previews[channel] for channel in triple])
    amplitudes = waves.std(axis=1)
    return bool(waves.sum(axis=0).std() < amplitudes.min() / 2 and amplitudes.max() < 1.3 * amplitudes.min())


def _find_channel(channels: Sequence[Channel], selector: str, name: str) -> Channel:
    def list_short_names(channel: Channel) -> tuple[str, str]:
        without_unit = normalize_name(channel.name).partition("(")[0].partition("[")[0].strip()
        return without_unit, without_unit.rpartition(".")[2]

    normalized = normalize_name(selector)
    for matches in (
        [channel for channel in channels if channel.name and normalize_name(channel.name) == normalized],
        [channel for number, channel in enumerate(channels, 1) if str(number) == selector],
        [channel for channel in channels if selector and normalized in list_short_names(channel)],
    ):
        if len(matches) == 1:
            return matches[0]
        if matches:
            cause = f"{name} has several channels named {selector!r}"
            raise _make_channel_error(cause, channels, "Give --channels by number.")
    raise _make_channel_error(f"{name} has no channel {selector!r}", channels)


def _group_by_name(candidates: Sequence[Channel], by_number: bool) -> list[Circuit]:
    """Group `candidates` by group key, then merge adjacent single-channel groups."""
    phases = channel_names.assign_phases(candidates, by_number)
    phases = {c: phase for c, phase in phases.items() if channel_names.is_declared_voltage(c)} or phases
    neutral_keys = {phase.group_key for phase in phases.values() if not phase.is_line_to_line}
    groups: list[list[Channel]] = []
    for channel, phase in phases.items():
        if phase.is_line_to_line and phase.group_key in neutral_keys:
            continue  # Calculated from the phases beside it.
        matching_groups = (group for group in groups if phases[group[0]].group_key == phase.group_key)
        if group := next((group for group in matching_groups if _can_join(channel, group, phases)), None):
            group.append(channel)
        else:
            groups.append([channel])
    circuits: list[list[Channel]] = []
    for previous, group in zip([[], *groups], groups, strict=False):
        if len(previous) == len(group) == 1 and _can_join(group[0], circuits[-1], phases):
            circuits[-1] += group
        else:
            circuits.append(list(group))
    return [tuple(sorted(circuit, key=lambda channel: phases[channel].phase)) for circuit in circuits]


def _can_join(channel: Channel, group: Sequence[Channel], phases: Mapping[Channel, PhaseAssignment]) -> bool:
    new, members = phases[channel], [phases[other] for other in group]
    return all(old.phase != new.phase and old.is_line_to_line == new.is_line_to_line for old in members)


def _drop_missing(preview: Floats | None) -> Floats:
    finite = np.empty(0) if preview is None else preview[np.isfinite(preview)]
    return finite if finite.size else np.zeros(1)


def _is_unipolar(preview: Floats | None) -> bool:
    return bool(_drop_missing(preview).min() >= 0 and _drop_missing(preview).mean() > 0)


def _is_ramp(preview: Floats | None) -> bool:
    """Whether `preview` rises linearly, as a time column does."""
    steps = np.diff(_drop_missing(preview))
    return bool(len(steps) > 1 and 0 < steps.min() <= steps.max() < 1.01 * steps.min())


def _is_alternating(preview: Floats | None) -> bool:
    return bool(_drop_missing(preview).min() < 0 < _drop_missing(preview).max())


def _can_be_one_circuit(candidates: Sequence[Channel], previews: Previews) -> bool:
    if len(candidates) == 3 and not any(channel.name for channel in candidates):
        return True  # A bare array of three columns, even if it starts in a fault.
    amplitudes = [float(_drop_missing(previews.get(channel)).std()) for channel in candidates]
    if max(amplitudes) > _MAX_AMPLITUDE_RATIO * min(amplitudes):
        return False
    if all(is_voltage_by_name(channel) for channel in candidates) or not min(amplitudes):
        return True
    waves = [np.nan_to_num(previews[channel]) for channel in candidates if channel in previews]
    return all(_can_be_two_phases(*pair) for pair in combinations(waves, 2) if len(pair[0]) == len(pair[1]))


def _can_be_two_phases(first: Floats, second: Floats) -> bool:
    is_copy = (first - second).std() < 0.05 * first.std()  # As in a stereo file of one input.
    covariance = np.mean((first - first.mean()) * second)
    return bool(is_copy or covariance < _MAX_CORRELATION * first.std() * second.std())


def _make_channel_error(cause: str, channels: Sequence[Channel], remedy: str = "") -> InputError:
    remedy = remedy or "Name one to three of them with --channels."
    labels = []
    for number, channel in enumerate(channels[:_MAX_LISTED_CHANNELS], 1):
        unit = f" ({channel.unit})" if channel.unit and not channel.name.endswith((")", "]")) else ""
        labels.append(f"{number}: {channel.name}{unit}" if channel.name else str(number))
    overflow = f" and {len(channels) - len(labels)} more" if len(channels) > len(labels) else ""
    return InputError(f"{cause}; its channels are {', '.join(labels) or 'none'}{overflow}. {remedy}")
