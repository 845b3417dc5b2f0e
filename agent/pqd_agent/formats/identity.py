"""The stable key and the display name of a recording's circuit."""

import re
from collections.abc import Sequence
from pathlib import Path

from pqd_agent.formats.channel_names import normalize_name
from pqd_agent.formats.circuits import Circuit, format_channel_name
from pqd_agent.formats.raw import Channel, Device

# Some relays write the record's file name, or its date and time, in place of the station.
_FILE_NAME = re.compile(r".*\.(cfg|dat|cff)", re.IGNORECASE)
_DATE_AND_TIME = re.compile(r"(?<!\d)(\d{4}|\d\d)([-/.]?)\d\d\2\d\d[-_ T,]\d\d([-:.]?)\d\d\3\d\d[\d.]*")
_FACTORY_DEFAULT = re.compile(
    r"((sub)?station|relay|feeder|recorder|device|ied|default|unknown|unnamed|none|name|id|rec|dev|[\W_])*0*1?"
)
_DATE_DIRECTORY = re.compile(r"(19|20)\d\d([-_. T:]?\d\d){0,5}")


def identify_comtrade_device(station: str, recorder: str, path: Path) -> Device:
    """Return the device that a header names. If `station` is a factory default, the directory counts too."""
    station, recorder = (
        "" if _FILE_NAME.fullmatch(field) else _DATE_AND_TIME.sub("", field).strip(" _-")
        for field in (station, recorder)
    )
    key_fields, name_fields = [normalize_name(station), normalize_name(recorder)], [station, recorder]
    if _FACTORY_DEFAULT.fullmatch(normalize_name(station)):
        directory = _strip_date_directories(path.resolve().parent)
        key_fields.append(str(directory))
        name_fields.insert(0, directory.name)
    return Device("comtrade:" + ",".join(key_fields), " / ".join(dict.fromkeys(filter(None, name_fields))))


def identify_circuit(circuit: Circuit, channels: Sequence[Channel], path: Path) -> tuple[str, str]:
    """Return the key and the name of `circuit`, one of the circuits among a source's `channels`.

    A format that names no device is identified by `path`.
    """
    device = circuit[0].device or Device(f"file:{path.resolve()}", path.name)
    if stream := circuit[0].stream:
        phases = [channel.name.removeprefix(f"{stream}.") for channel in circuit]
        suffix = "" if phases == ["Va", "Vb", "Vc"] else f" ({', '.join(phases)})"
        return device.key + suffix, device.name + suffix
    labels = [_make_unique_label(channel, channels) for channel in circuit]
    normalized_labels = normalize_name(",".join(labels))
    bus = circuit[0].bus if re.search(r"[^\W\d_]", circuit[0].bus) else ""
    key = "|".join([device.key, normalize_name(bus), f"{circuit[0].primary_rating:g}", normalized_labels])
    return key, " / ".join(dict.fromkeys(filter(None, [device.name, bus]))) + f" ({', '.join(labels)})"


def get_stated_phases(circuit: Circuit) -> str:
    """Return the phase letters of a 9-2LE `circuit` that omits a phase, or "" where positions give them."""
    return "".join(channel.phase for channel in circuit) if circuit[0].stream and len(circuit) < 3 else ""


def _make_unique_label(channel: Channel, channels: Sequence[Channel]) -> str:
    """Return the name of `channel`, numbered if an earlier one of `channels` has the same name."""
    duplicates = [other for other in channels if other.name and other.name == channel.name]
    ordinal = duplicates.index(channel) + 1 if duplicates else 1
    return format_channel_name(channel, channels) + (f" #{ordinal}" if ordinal > 1 else "")


def _strip_date_directories(directory: Path) -> Path:
    """Return `directory` without trailing date components, such as 2026-03-17 or 2026/03/17."""
    parts = directory.parts
    for index, part in enumerate(parts):
        if _DATE_DIRECTORY.fullmatch(part) and not re.search(r"[^\W\d_T]", "".join(parts[index:])):
            return Path(*parts[:index])
    return directory
