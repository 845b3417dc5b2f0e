"""The live loop: reads a source, runs a `Monitor` for each circuit, and stores the records."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from functools import partial
from math import inf

from pqd_agent.monitor.dsp.nominal import NoVoltageError, SignalTooShortError, estimate_nominal
from pqd_agent.monitor.events import Event
from pqd_agent.monitor.pipeline import Monitor
from pqd_agent.monitor.records import EventProgress, MonitorOutput, MonitorRecord, Snapshot
from pqd_agent.monitor.thresholds import Thresholds
from pqd_agent.output_writer import OutputWriter
from pqd_agent.record_import import import_record, resolve_circuit
from pqd_agent.samples import CLIPPING_WARNING
from pqd_agent.signals import CircuitInfo, SampleBlock
from pqd_agent.sources.items import (
    Availability,
    RecordingFile,
    SampleBatch,
    SourceItem,
    SourceTimeout,
    SourceWarning,
)
from pqd_agent.sources.registry import ConfiguredSource
from pqd_agent.storage.monitor_writer import MonitorWriter
from pqd_shared.cli.terminal import escape_control_characters
from pqd_shared.errors import PqdError
from pqd_shared.model.classifier import Classifier

log = logging.getLogger(__name__)

_MEASURE_S = 0.06  # Three cycles distinguish 50 Hz from 60 Hz.
_ASSUMED_HZ = 50.0  # Only for timing the interruption of a line that is de-energized from the start.
_CLIPPING_LOG_INTERVAL_S = 600.0
_MAX_WARNINGS = 10


class MonitorState(StrEnum):
    """The `state` in `status`. The values are public."""

    WAITING = auto()  # No sample has arrived yet.
    LISTENING = auto()  # Samples are arriving.
    WATCHING = auto()  # A source of triggered records is available.
    SILENT = auto()  # Samples are overdue, or the source of records is unavailable.
    ENDED = auto()


@dataclass
class MonitorStatus:
    """Kept up to date by `monitor_source`, and safe to read from another thread."""

    source: str = ""
    triggered: bool = False
    state: MonitorState = MonitorState.WAITING
    records: int = 0
    clipped_samples: int = 0
    storing: bool = True  # False while writes fail or block.
    notices: tuple[str, ...] = ()  # The most recent warnings.
    monitors: dict[int, Monitor] = field(default_factory=dict)  # By circuit. Copied on write.
    thresholds: Thresholds = field(default_factory=Thresholds)

    @property
    def is_healthy(self) -> bool:
        """Whether the source delivers and its events are stored. A site with no source is healthy."""
        is_receiving = self.state in (MonitorState.LISTENING, MonitorState.WATCHING)
        return not self.source or (self.storing and is_receiving)

    def get_snapshots(self) -> dict[int, Snapshot]:
        return {key: value for key, monitor in self.monitors.items() if (value := monitor.get_snapshot())}

    def to_json(self) -> dict[str, object]:
        return {
            "source": self.source,
            "triggered": self.triggered,
            "state": self.state,
            "records": self.records,
            "clipped_samples": self.clipped_samples,
            "storing": self.storing,
            "notices": self.notices,
            "circuits": [_serialize_circuit(monitor) for monitor in self.monitors.values()],
        }


def monitor_source(
    source: ConfiguredSource,
    classifier: Callable[[], Classifier],
    store: MonitorWriter,
    on_event: Callable[[Event], None],
    stop: threading.Event,
    thresholds: Thresholds | None = None,
    status: MonitorStatus | None = None,
) -> None:
    """Run until `source` ends or `stop` is set. `on_event` is called after the attempt to store an event."""
    status = status or MonitorStatus()
    status.source, status.triggered = source.name, source.triggered
    status.thresholds = thresholds or Thresholds()
    status.state = MonitorState.WATCHING if source.triggered else MonitorState.WAITING
    store.set_timezone(source.options.timezone)
    store.set_thresholds(status.thresholds)
    for downtime in store.resume_monitoring(source.options.get_current_time(), source.phases, source.name):
        on_event(downtime)
    runner = _MonitorRunner(source, classifier, store, on_event, status)
    with closing(runner.output_writer):
        try:
            for item in source.read_items(stop):
                runner.handle_item(item)
        finally:
            runner.finish()


@dataclass
class _MonitorRunner:
    source: ConfiguredSource
    get_classifier: Callable[[], Classifier]
    store: MonitorWriter
    on_event: Callable[[Event], None]
    status: MonitorStatus
    circuits: dict[int, int] = field(default_factory=dict)  # The site's number, by the source's number.
    # The circuits of unknown frequency, with the blocks that are buffered to measure it.
    unmeasured: dict[int, tuple[CircuitInfo, list[SampleBlock]]] = field(default_factory=dict)
    silent_circuits: set[int] = field(default_factory=set)
    last_samples_s: dict[int, float] = field(default_factory=dict)  # Monotonic time, by circuit.
    clipping_logged_s: float = -inf

    def __post_init__(self) -> None:
        self.event_ids = self.store.event_ids
        self.output_writer = OutputWriter(self._write_output)

    def handle_item(self, item: SourceItem) -> None:
        match item:
            case SampleBatch(source_circuit, block, clipped_count):
                circuit = self.circuits[source_circuit]
                self.silent_circuits.discard(circuit)
                self.last_samples_s[circuit] = time.monotonic()
                self.status.state = MonitorState.SILENT if self.silent_circuits else MonitorState.LISTENING
                self._record_clipping(clipped_count)
                if circuit in self.unmeasured:
                    self._measure_frequency(circuit, block)
                else:
                    self._handle_output(self.status.monitors[circuit].feed_block(block))
            case SourceTimeout(source_circuit) if self.circuits.get(source_circuit) in self.last_samples_s:
                circuit = self.circuits[source_circuit]
                self._measure_frequency(circuit, None)
                self.silent_circuits.add(circuit)
                self.status.state = MonitorState.SILENT
                silent_s = time.monotonic() - self.last_samples_s[circuit]
                self._handle_output(self.status.monitors[circuit].report_stall(silent_s))
            case CircuitInfo():
                info = self.output_writer.call_in_order(partial(resolve_circuit, self.store, item))
                if (replaced := self.circuits.get(item.circuit)) is not None:
                    self._remove_circuit(replaced)
                self.circuits[item.circuit] = info.circuit
                if info.frequency_hz is None:
                    self.unmeasured[info.circuit] = (info, [])
                else:
                    self._start_monitor(info)
            case RecordingFile():
                self._import_record(item)
            case SourceWarning(text):
                self._add_warning(text)
            case Availability(is_available):
                self.status.state = MonitorState.WATCHING if is_available else MonitorState.SILENT

    def finish(self) -> None:
        self.status.state = MonitorState.ENDED
        for circuit in list(self.unmeasured):
            self._measure_frequency(circuit, None)
        for monitor in self.status.monitors.values():
            self._handle_output(monitor.finish())

    def _remove_circuit(self, circuit: int) -> None:
        """Finish the monitor of `circuit`, whose source now describes a different set of channels."""
        self._measure_frequency(circuit, None)
        monitors = dict(self.status.monitors)
        if monitor := monitors.pop(circuit, None):
            self._handle_output(monitor.finish())
        self.status.monitors = monitors
        self.unmeasured.pop(circuit, None)
        self.last_samples_s.pop(circuit, None)
        self.silent_circuits.discard(circuit)

    def _start_monitor(self, info: CircuitInfo) -> None:
        if previous := self.status.monitors.get(info.circuit):
            self._handle_output(previous.finish())
        monitor = Monitor(info, self.get_classifier, self.status.thresholds, ids=self.event_ids)
        self.status.monitors = self.status.monitors | {info.circuit: monitor}
        channels = escape_control_characters(", ".join(info.channels))
        log.info("Monitoring %s: nominal %g V, %g Hz.", channels, info.nominal_v, info.frequency_hz)

    def _measure_frequency(self, circuit: int, block: SampleBlock | None) -> None:
        """Buffer `block` until the frequency of `circuit` can be measured. None flushes the buffer."""
        if circuit not in self.unmeasured:
            return
        declared, blocks = self.unmeasured[circuit]
        blocks += [block] if block else []
        if not blocks or (block and sum(item.end_s - item.start_s for item in blocks) < _MEASURE_S):
            return
        monitor = self.status.monitors.get(circuit)
        try:
            info = estimate_nominal(declared, blocks)
            del self.unmeasured[circuit]
        except NoVoltageError, SignalTooShortError:
            info = replace(declared, frequency_hz=_ASSUMED_HZ)
        if monitor is None or monitor.circuit != info:
            self._start_monitor(info)
        while blocks:
            self._handle_output(self.status.monitors[circuit].feed_block(blocks.pop(0)))

    def _import_record(self, record: RecordingFile) -> None:
        """A source of records has no live circuits, so this may write to the store synchronously."""
        path, options = escape_control_characters(str(record.path)), self.source.options
        try:
            imported = import_record(record, self.store, self.get_classifier, options, self.status.thresholds)
        except (PqdError, OSError) as error:
            self._add_warning(f"{error} It is read again if it changes.")
            return
        except Exception:  # One malformed file must not stop the import of later ones.
            log.exception("%s could not be analysed.", path)
            return
        if imported:
            self.status.storing = imported.is_stored
            if not imported.is_stored:
                record.schedule_retry()
                return
            self.status.records += 1
            log.info("Read %s: %d events.", path, len(imported.output.events))
            for warning in imported.output.warnings:
                self._add_warning(warning)
            for event in imported.output.events:
                self.on_event(event)
        record.mark_done()

    def _handle_output(self, output: MonitorOutput) -> None:
        if self.output_writer.is_blocked:
            self.status.storing = False
        if not output:
            return
        for warning in output.warnings:
            self._add_warning(warning)
        self.output_writer.submit_output(MonitorOutput(map(self._add_provenance, output)))

    def _add_provenance(self, record: MonitorRecord) -> MonitorRecord:
        match record:
            case Event():
                return replace(record, source=self.source.name)
            case EventProgress(event):
                return EventProgress(replace(event, source=self.source.name))
        return record

    def _write_output(self, output: MonitorOutput) -> None:
        self.status.storing = self.store.store_output(output)
        for event in output.events:
            self.on_event(event)

    def _add_warning(self, text: str) -> None:
        log.warning("%s", escape_control_characters(text))
        others = [other for other in self.status.notices if other != text]
        self.status.notices = (*others, text)[-_MAX_WARNINGS:]

    def _record_clipping(self, clipped_count: int) -> None:
        self.status.clipped_samples += clipped_count
        if clipped_count and time.monotonic() - self.clipping_logged_s > _CLIPPING_LOG_INTERVAL_S:
            self.clipping_logged_s = time.monotonic()
            self._add_warning(CLIPPING_WARNING)


def _serialize_circuit(monitor: Monitor) -> dict[str, object]:
    info, snapshot = monitor.circuit, monitor.get_snapshot()
    return {
        "circuit": info.circuit,
        "circuit_name": info.name or None,
        "channels": list(info.channels),
        "nominal_v": info.nominal_v,
        "nominal_hz": info.frequency_hz,
        "rms_v": snapshot and snapshot.rms_v,
        "frequency_hz": snapshot and snapshot.frequency_hz,
        "labels": snapshot and snapshot.labels,
        "open_events": [event.to_json() for event in snapshot.open_events] if snapshot else [],
    }
