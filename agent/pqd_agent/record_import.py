"""Analyses a record from a watched directory, and stores it once, under the site's circuit numbers."""

import hashlib
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

from pqd_agent.analysis import Analysis, analyze_recording
from pqd_agent.formats.comtrade.reader import compute_content_hash
from pqd_agent.monitor.captures import Capture
from pqd_agent.monitor.events import Event
from pqd_agent.monitor.measurements.aggregation import Trend
from pqd_agent.monitor.records import MonitorOutput
from pqd_agent.monitor.thresholds import Thresholds
from pqd_agent.signal_options import SignalOptions
from pqd_agent.signals import CircuitInfo
from pqd_agent.sources.items import RecordingFile
from pqd_agent.storage.monitor_writer import MonitorWriter
from pqd_shared.events import EventKind
from pqd_shared.model.classifier import Classifier

_HEADER_BYTES, _HEAD_BYTES = 256, 4096  # A WAV or .npy header holds the length, so it changes with the file.
# A longer file gives a slightly different rate, and a short dropout's start moves once it has ended.
_START_TOLERANCE_S, _MAGNITUDE_TOLERANCE_PU = 0.03, 0.02
_INITIAL_KINDS: dict[str, str] = {
    EventKind.UNDERVOLTAGE: EventKind.SAG,
    EventKind.OVERVOLTAGE: EventKind.SWELL,
}


@dataclass(frozen=True)
class ImportedRecord:
    output: MonitorOutput  # It has each event once, in its final state.
    is_stored: bool


def resolve_circuit(store: MonitorWriter, info: CircuitInfo) -> CircuitInfo:
    """Return `info` with the site's stable number as its circuit."""
    key = info.key or ",".join(info.channels)
    return replace(info, circuit=store.resolve_circuit(key, info.name, info.circuit))


def import_record(
    record: RecordingFile,
    store: MonitorWriter,
    get_classifier: Callable[[], Classifier],
    options: SignalOptions,
    thresholds: Thresholds | None,
) -> ImportedRecord | None:
    """Analyse and store `record`. Return None if its samples are already stored."""
    path = record.path
    if store.has_seen(record.file_hash):
        return None
    is_comtrade = path.suffix.casefold() in (".cfg", ".cff")
    content_hash = compute_content_hash(path) if is_comtrade else _hash_file(path)
    if store.has_seen(content_hash):
        store.store_output(MonitorOutput(), record.file_hash)
        return None
    analysis = analyze_recording(
        path, get_classifier(), options, thresholds, captures=True, ids=store.event_ids, triggered=True
    )
    output, hashes = _assign_circuits(analysis, store), [record.file_hash, content_hash]
    if not is_comtrade:  # A table or a packet capture declares no length, so it may grow after it was read.
        hashes.append(head_hash := _hash_head(path))
        if store.has_seen(head_hash):
            output = _remove_stored_events(output, store.events.get_source_events(str(path)))
    return ImportedRecord(output, store.store_output(output, *hashes))


def _remove_stored_events(output: MonitorOutput, stored_events: list[Event]) -> MonitorOutput:
    """Keep new events, and under their stored ids those that the file's previous end had truncated."""
    by_start = sorted(stored_events, key=attrgetter("start_s"))
    ids: dict[int, int] = {}  # The id to store, by the analysis's id.
    for event in output.events:
        first = bisect(by_start, event.start_s - _START_TOLERANCE_S, key=attrgetter("start_s"))
        end = bisect(by_start, event.start_s + _START_TOLERANCE_S, key=attrgetter("start_s"))
        stored = next((other for other in by_start[first:end] if _is_same_event(event, other)), None)
        if stored is None:
            ids[event.id] = event.id
            continue
        del by_start[by_start.index(stored, first)]
        if stored.end_unknown and (not event.end_unknown or event.duration_s > stored.duration_s):
            ids[event.id] = stored.id
    events = [replace(event, id=ids[event.id]) for event in output.events if event.id in ids]
    captures = [replace(c, event_id=ids[c.event_id]) for c in output.captures if c.event_id in ids]
    return MonitorOutput([*events, *captures, *output.exclude_records(Event, Capture)])


def _is_same_event(event: Event, stored: Event) -> bool:
    """Return whether `event` is `stored`, measured again in a longer file. Their `start_s` already agree."""
    kinds = {_INITIAL_KINDS.get(item.kind, item.kind) for item in (event, stored)}
    times_s = [item.time.timestamp() if item.time else 0.0 for item in (event, stored)]
    change_pu = abs((event.magnitude_pu or 0.0) - (stored.magnitude_pu or 0.0))
    return (
        event.circuit == stored.circuit
        and len(kinds) == 1
        and abs(times_s[0] - times_s[1]) <= _START_TOLERANCE_S
        and (stored.end_unknown or change_pu <= _MAGNITUDE_TOLERANCE_PU)
    )


def _assign_circuits(analysis: Analysis, store: MonitorWriter) -> MonitorOutput:
    infos = {item.circuit.circuit: resolve_circuit(store, item.circuit) for item in analysis.circuits}
    events = [
        replace(event, circuit=infos[event.circuit].circuit, circuit_name=infos[event.circuit].name or None)
        for event in analysis.events
    ]
    trends = [replace(trend, circuit=infos[trend.circuit].circuit) for trend in analysis.output.trends]
    return MonitorOutput([*events, *trends, *analysis.output.exclude_records(Event, Trend)])


def _hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _hash_head(path: Path) -> str:
    """Return a hash that is the same for every longer version of the file at `path`."""
    with path.open("rb") as stream:
        head = stream.read(_HEADER_BYTES + _HEAD_BYTES)[_HEADER_BYTES:]
    return hashlib.sha256(head + ascii(str(path)).encode()).hexdigest()
