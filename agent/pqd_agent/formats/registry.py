"""The table of recording formats, and the detection of a file's format from its header."""

from pathlib import Path
from typing import Protocol

from pqd_agent.formats import csv, npy, wav
from pqd_agent.formats.comtrade import reader as comtrade
from pqd_agent.formats.pcap import reader as pcap
from pqd_agent.formats.raw import RawRecording
from pqd_agent.signal_options import SignalOptions
from pqd_shared.errors import InputError

_HEADER_BYTES = 1024
_ARCHIVE_MAGICS = (b"PK\3\4", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")  # Zip (also .xlsx and .npz), gzip, .xls.


class RecordingFormat(Protocol):
    """A module implements it with two top-level functions."""

    def matches_header(self, path: Path, header: bytes) -> bool:
        """Return whether the file at `path`, whose first bytes are `header`, has this format."""

    def open_recording(self, path: Path, options: SignalOptions) -> RawRecording:
        """Parse the file's metadata. Raise InputError if the file is damaged or truncated."""


FORMATS: tuple[RecordingFormat, ...] = (npy, wav, pcap, comtrade, csv)  # csv is last: it matches any file.


def open_raw_recording(path: Path, options: SignalOptions) -> RawRecording:
    """Open `path` in the first of `FORMATS` that matches its header."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is a pipe or a device. Save it, or use `pqd-agent start --source`.")
    with path.open("rb") as stream:
        header = stream.read(_HEADER_BYTES)
    if header.startswith(_ARCHIVE_MAGICS):
        raise InputError(f"{path} is an archive or a workbook. Unpack it, or save the sheet as CSV.")
    recording_format = next(candidate for candidate in FORMATS if candidate.matches_header(path, header))
    return recording_format.open_recording(path, options)
