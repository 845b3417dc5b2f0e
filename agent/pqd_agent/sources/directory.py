"""`--source watch:DIR`: the directory where a relay saves its records. It is only ever read."""

import hashlib
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from threading import Event

from pqd_agent.signal_options import SignalOptions
from pqd_agent.sources.items import Availability, RecordingFile, Source, SourceItem, SourceWarning
from pqd_shared.cli.terminal import escape_control_characters
from pqd_shared.errors import InputError

log = logging.getLogger(__name__)

_MIN_SCAN_INTERVAL_S = 0.25  # Polled, since a network share sends no change notifications.
_SCAN_DUTY_CYCLE = 0.02  # The fraction of time spent scanning, so a large directory is polled less often.
_DEBOUNCE_S = 0.7  # A copy that pauses for longer is rejected by the sample count in its .cfg.
_PAIR_TIMEOUT_S = 10.0  # How long a new or replaced .cfg or .dat waits for its companion.
_RETRY_DELAY_S = 60.0
_MAX_SCAN_INTERVAL_S = 5.0
_TIMED_SCAN_COUNT = 3
_UNSIZED_DEBOUNCE_S = 2.0  # For formats other than COMTRADE, of which most declare no length.
# COMTRADE's optional companion files, and transfers in progress.
_IGNORED_SUFFIXES = frozenset(("hdr", "inf", "tmp", "part", "filepart"))

_StatSignature = tuple[int, int, int]  # Size, ctime and inode.
_Files = dict[str, tuple[str, _StatSignature]]  # The path and signature of each file of a record, by suffix.


@dataclass
class _RecordState:
    files: _Files
    changed_s: float
    emitted_files: _Files | None = None  # `files` when the record was last yielded.
    imported_files: _Files | None = None  # `files` when it was last imported.

    def mark_imported(self) -> None:
        self.imported_files = self.emitted_files

    def schedule_retry(self) -> None:
        self.emitted_files, self.changed_s = None, time.monotonic() + _RETRY_DELAY_S


class DirectoryWatcher(Source):
    is_triggered = True

    def __init__(self, path: str, _options: SignalOptions) -> None:
        if not (directory := Path(path).expanduser()).is_dir():
            raise InputError(f"{directory} is not a directory. Create it, or correct --source.")
        self._directory = directory
        self._records: dict[str, _RecordState] = {}
        self._errors: dict[str, str] = {}  # The scan error of each unreadable path.

    def read_items(self, stop: Event) -> Iterator[SourceItem]:
        durations_s = deque([0.0], maxlen=_TIMED_SCAN_COUNT)
        while not stop.is_set():
            start_s = time.monotonic()
            errors: dict[str, str] = {}
            self._update_records(self._scan_directory(errors), start_s)
            durations_s.append(time.monotonic() - start_s)
            interval_s = compute_scan_interval(durations_s)
            yield from self._report_errors(errors)
            due_records = [record for record in self._records.values() if _is_due(record, start_s)]
            due_records.sort(key=lambda record: min(signature[1] for _, signature in record.files.values()))
            for record in due_records:
                if stop.is_set():
                    return
                yield from self._emit_recording(record)
            stop.wait(interval_s)

    def _scan_directory(self, errors: dict[str, str]) -> dict[str, _Files]:
        """Return each record's files, and add to `errors` the paths that cannot be read."""

        def add_error(error: OSError) -> None:
            if error.filename == str(self._directory) or os.path.lexists(error.filename):
                errors[error.filename] = str(error.strerror)

        scanned: dict[str, _Files] = {}
        for directory, names in _walk_directories(self._directory, add_error):
            for name in names:
                stem, _, suffix = name.casefold().rpartition(".")
                if name.startswith(".") or suffix in _IGNORED_SUFFIXES:
                    continue
                path = f"{directory}/{name}"
                try:
                    file = path, _get_stat_signature(path)
                except OSError as error:
                    add_error(error)
                    continue
                if suffix in ("cfg", "dat"):
                    scanned.setdefault(f"{directory}/{stem}/", {})[suffix] = file
                else:
                    scanned[path] = {"cff" if suffix == "cff" else "other": file}
        return scanned

    def _report_errors(self, errors: dict[str, str]) -> Iterator[SourceWarning | Availability]:
        for path in errors.keys() - self._errors.keys():
            yield SourceWarning(f"{path} cannot be read: {errors[path]}. Importing resumes once it can.")
        if (root := str(self._directory)) in errors.keys() ^ self._errors.keys():
            yield Availability(root not in errors)
        self._errors = errors

    def _update_records(self, scanned: dict[str, _Files], now_s: float) -> None:
        self._records = {key: self._records.get(key) or _RecordState(scanned[key], now_s) for key in scanned}
        for key, record in self._records.items():
            if record.files != scanned[key]:
                record.files, record.changed_s = scanned[key], now_s

    def _emit_recording(self, record: _RecordState) -> Iterator[RecordingFile]:
        files = record.emitted_files = record.files
        paths = [files[suffix][0] for suffix in ("other", "cff", "cfg", "dat") if suffix in files]
        try:
            file_hash = _compute_file_hash(paths)
            if all(_get_stat_signature(path) == signature for path, signature in record.files.values()):
                yield RecordingFile(Path(paths[0]), file_hash, record.mark_imported, record.schedule_retry)
        except OSError as error:
            path = escape_control_characters(paths[0])
            log.warning("%s cannot be read: %s. It will be tried again.", path, error.strerror)
            record.schedule_retry()


def compute_scan_interval(durations_s: Iterable[float]) -> float:
    """Return the interval between scans. The minimum of `durations_s` ignores a single slow scan."""
    return min(max(_MIN_SCAN_INTERVAL_S, min(durations_s) / _SCAN_DUTY_CYCLE), _MAX_SCAN_INTERVAL_S)


def _walk_directories(root: Path, on_error: Callable[[OSError], None]) -> Iterator[tuple[str, list[str]]]:
    """Yield each directory under `root` once, with its file names. Symbolic links are followed."""
    visited: set[tuple[int, int]] = set()

    def mark_visited(directory: str | Path) -> bool:
        try:
            status = os.stat(directory)  # noqa: PTH116
        except OSError:
            return False
        is_new = (status.st_dev, status.st_ino) not in visited
        visited.add((status.st_dev, status.st_ino))
        return is_new

    for ancestor in Path(os.path.realpath(root)).parents:  # A link to an ancestor is not followed.
        mark_visited(ancestor)
    for directory, subdirectories, names in os.walk(root, onerror=on_error, followlinks=True):
        is_new = mark_visited(directory)
        subdirectories[:] = sorted(name for name in subdirectories if is_new and not name.startswith("."))
        if is_new:
            yield directory, names


def _is_due(record: _RecordState, now_s: float) -> bool:
    """Whether to yield `record`. When a name is reused, both of its files must have been replaced."""
    if record.files == record.emitted_files:
        return False
    imported_files = record.imported_files or {}
    stale = {suffix for suffix, file in record.files.items() if imported_files.get(suffix) == file}
    if stale - {"cfg"}:
        return False
    if "other" in record.files:
        return now_s - record.changed_s >= _UNSIZED_DEBOUNCE_S
    is_complete = "cff" in record.files or (len(record.files) == 2 and not stale)
    return now_s - record.changed_s >= (_DEBOUNCE_S if is_complete else _PAIR_TIMEOUT_S)


def _get_stat_signature(path: str) -> _StatSignature:
    status = os.stat(path)  # noqa: PTH116  A Path object for each file would dominate the scan time.
    return status.st_size, status.st_ctime_ns, status.st_ino


def _compute_file_hash(paths: list[str]) -> str:
    """Hash the data file, `paths[-1]`, alone: a rewritten .cfg does not make a new record."""
    if not all(Path(path).is_file() for path in paths):
        raise OSError(0, "it is not a regular file")
    data = Path(paths[-1])
    with data.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256")
    digest.update(f"{data.name!r} {data.stat().st_mtime_ns}".encode())
    return digest.hexdigest()
