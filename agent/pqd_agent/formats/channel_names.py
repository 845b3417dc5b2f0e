"""Inference of a channel's quantity and phase from its name and unit."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from pqd_agent.formats.raw import Channel

_PREFIXES = {"": 1.0, "k": 1e3, "kilo": 1e3, "m": 1e-3, "milli": 1e-3}
_LATIN_VOLTS = re.compile(
    r"(|k|kilo|m|milli)v(?:olts?)?[-_ ]?(?:ac|~|pk|peak|pri(?:m|mary)?|sec(?:ondary)?)?"
)
_VOLTS = {"pu": 1.0, "p.u.": 1.0, "伏": 1.0, "千伏": 1e3, "\u0432": 1.0, "\u043a\u0432": 1e3}
_VOLTS |= {"b": 1.0, "kb": 1e3}  # The Cyrillic volt, typed in Latin letters.
_CYRILLIC_TO_LATIN = str.maketrans("\u0430\u0432\u0441", "abc")  # Russian phase letters.

_START = r"(?<![a-z])"  # Of a word.
_DERIVED = re.compile(
    rf"{_START}([uv][abc]{{0,2}}n?)?(mag|magnitude|ang|angle|rms|freq|frequency|thd|seq|peak|avg|mean)(?![a-z])|"
    rf"{_START}(3?[uv][_ ]?[0onxeg]|[uv]?dc|min|max|neutral|residual)(?![a-z\d])"
)
_CURRENT = re.compile(rf"curr|strom|courant|{_START}(amp(s|eres?)?|i[_ ]?(abc|l?[abc123nrst0]?n?))(?![a-z])")
_VOLTAGE = re.compile(rf"volt|spannung|tensi|电压|{_START}[uv]")
_PHASE_PREFIX = r"(?:[uv]|volt(?:age|s)?|spannung|tension|phase|ph|line)[-_ .(\[]*"
# The elements of a three-phase vector, as Simulink and SPICE name them: Vabc(1), Vabc:2, V_abc_3, Uabc[0].
_VECTOR_ELEMENT = re.compile(r"(.*abc.*?)[-_ :.(\[]*(?:[:1], ?)?(\d)[)\]]?")
_SCOPE_INPUT = re.compile(r"^(ch|chan|channel|kanal|canal|voie|input)[-_ ]?[a-h](?![a-z\d])")  # Not a phase.
_LETTER_PATTERNS = (
    re.compile(rf"{_START}{_PHASE_PREFIX}([abc][abc]?|[rsty])[-_]?[nge]?(?![a-z])"),
    re.compile(rf"{_START}[uv][a-z\d_]*?([abc])[ng]?$"),
    re.compile(rf"{_START}v([abc])[wxyz](?![a-z])"),  # SEL relays: VAY, VBZ.
)
_NUMBER_PATTERNS = (
    re.compile(rf"{_START}(?:{_PHASE_PREFIX}l?|l)([123](?:[-_]?l?[123])?)[-_]?[nge]?(?![a-z\d])"),
    re.compile(rf"{_START}[uv]l?([123])[a-z]$"),
)
_SINGLE_LETTER = re.compile(r"(?<![a-z\d])([abc])(?![a-z\d])")
_OTHER_UNIT = re.compile(r"[kmg]?(a|amps?|amperes?|w|va|var|hz)|%|deg|°.?", re.IGNORECASE)
_PHASE_INDICES = {"a": 0, "b": 1, "c": 2, "1": 0, "2": 1, "3": 2, "r": 0, "s": 1, "t": 2}
_COLOUR_INDICES = {"y": 1, "b": 2}  # Red, yellow, blue.


@dataclass(frozen=True)
class PhaseAssignment:
    phase: int  # 0 to 2: A, B and C, or AB, BC and CA.
    is_line_to_line: bool
    group_key: str  # The name without its phase, which the channels of one circuit mostly share.


def get_volts_per_unit(unit: str) -> float | None:
    unit = unit.strip("()[] ").lower()
    return _PREFIXES[match[1]] if (match := _LATIN_VOLTS.fullmatch(unit)) else _VOLTS.get(unit)


def sort_voltage_units(unit: str) -> list[str]:
    """Return the voltage units in a field such as V/kV, smallest first."""
    factors = {factor: part for part in unit.split("/") if (factor := get_volts_per_unit(part))}
    return [factors[factor] for factor in sorted(factors)]


def is_current_unit(unit: str) -> bool:
    return re.fullmatch(r"[kmu\u00b5]?(a|amps?|amperes?)", unit.strip("()[] "), re.IGNORECASE) is not None


def normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def is_voltage_candidate(channel: Channel) -> bool:
    """Whether `channel` may be a phase voltage: not a current, a neutral or a derived value."""
    return not _is_derived(channel) and can_hold_volts(channel)


def can_hold_volts(channel: Channel) -> bool:
    if channel.unit:
        return get_volts_per_unit(channel.unit) is not None
    return not _CURRENT.search(_strip_unit(channel))


def is_voltage_by_name(channel: Channel) -> bool:
    """Whether the name of `channel` means a voltage, for a unit such as counts that does not tell."""
    is_other_quantity = _is_derived(channel) or _OTHER_UNIT.fullmatch(channel.unit)
    return not is_other_quantity and bool(_VOLTAGE.search(_strip_unit(channel)))


def _is_derived(channel: Channel) -> bool:
    return channel.phase.upper() in ("N", "G", "E", "_") or bool(_DERIVED.search(_strip_unit(channel)))


def is_declared_voltage(channel: Channel) -> bool:
    return bool(channel.unit or _VOLTAGE.search(_strip_unit(channel)))


def assign_phases(channels: Sequence[Channel], by_number: bool) -> dict[Channel, PhaseAssignment]:
    """Return the phase of each channel that states one. With `by_number`, V1B is phase 1 of group B."""
    patterns = (*_NUMBER_PATTERNS, *_LETTER_PATTERNS) if by_number else (*_LETTER_PATTERNS, *_NUMBER_PATTERNS)
    parsed = {channel: _parse_phase(channel, (*patterns, _SINGLE_LETTER)) for channel in channels}
    elements = {c: match for c in channels if (match := _VECTOR_ELEMENT.fullmatch(_strip_unit(c)))}
    for channel, match in elements.items():
        first_index = 0 if any(other.groups() == (match[1], "0") for other in elements.values()) else 1
        parsed[channel] = ("abc"[int(match[2]) - first_index :][:1], match[1])
    all_letters = {letter for letters, _ in parsed.values() for letter in letters}
    if len(all_letters.intersection("rsty")) == 1:  # Alone, VS is a synchronising input, and VR a residual.
        parsed = {c: pair for c, pair in parsed.items() if set(pair[0]).isdisjoint("rsty")}
    indices = _PHASE_INDICES | _COLOUR_INDICES if all_letters >= {"r", "y"} else _PHASE_INDICES
    assignments = {}
    for channel, (letters, group_key) in parsed.items():
        if phases := {indices[letter] for letter in letters}:
            phase = 2 if phases == {0, 2} else min(phases)
            assignments[channel] = PhaseAssignment(phase, len(phases) == 2, group_key)
    return assignments


def _parse_phase(channel: Channel, patterns: Sequence[re.Pattern[str]]) -> tuple[str, str]:
    """Return the phase letter of `channel` (two if line-to-line), and its group key."""
    name = _SCOPE_INPUT.sub("", _strip_unit(channel))
    header_phase = normalize_name(channel.phase).translate(_CYRILLIC_TO_LATIN)
    header_match = re.fullmatch(r"([abcrst]{1,2})[nge]?|l([123])n?", header_phase)
    letters, group_key = header_match and (header_match[1] or header_match[2]), name
    for pattern in patterns:
        if match := pattern.search(name):
            name_letters = re.sub(r"[-_l]", "", match[1])
            group_key = name[: match.start(1)] + name[match.end(1) :]
            letters = name_letters if len(name_letters) == 2 or not letters else letters
            break
    return letters or "", re.sub(r"^[a-z]?\d+ ?-|[-_ ]|[ng]$", "", group_key)


def _strip_unit(channel: Channel) -> str:
    """Return the normalized name of `channel`, without a trailing unit."""
    name = normalize_name(channel.name).translate(_CYRILLIC_TO_LATIN)
    if channel.unit:
        name = re.sub(rf"(?<=.)[-_/ (\[]+{re.escape(normalize_name(channel.unit))}[)\]]?$", "", name)
    return name
