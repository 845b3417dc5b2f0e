"""Writes the monitor's records to `monitor.db`, and buffers them while the disk is full."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from itertools import count
from pathlib import Path

from pqd_agent.monitor.captures import Capture
from pqd_agent.monitor.events import Event
from pqd_agent.monitor.records import BaselineWindow, MonitorOutput
from pqd_agent.monitor.thresholds import Thresholds
from pqd_agent.standards import PHASES
from pqd_agent.storage.backlog import Backlog, list_event_reports, list_trend_reports
from pqd_agent.storage.events import EventFilter, escape_surrogates
from pqd_agent.storage.monitor_database import MonitorDatabase
from pqd_shared.events import EventKind
from pqd_shared.limits import CAPTURE_BUDGET_BYTES
from pqd_shared.storage.database import StorageUnavailableError, translate_errors

log = logging.getLogger(__name__)

_MIN_VALID_TIME_S = datetime(2020, 1, 1, tzinfo=UTC).timestamp()  # An earlier time is from an unset clock.
_EMERGENCY_EVICTION_BYTES = 1_000_000  # When a write fails although the disk reports space, as under a quota.


class MonitorWriter(MonitorDatabase):
    """The site's one writable connection to `monitor.db`."""

    RESERVE_FLOOR_BYTES = 0  # Events may use the entire disk reserve.

    def __init__(self, directory: Path, capture_budget_bytes: int = CAPTURE_BUDGET_BYTES) -> None:
        super().__init__(directory, read_only=False)
        self.db.execute("PRAGMA secure_delete=OFF")  # Otherwise a deletion needs as much space as it frees.
        self.captures.budget_bytes = capture_budget_bytes
        self._pending_circuits: dict[int, tuple[str, str]] = {}  # Key and name by number, until committed.
        self._pending_state: dict[str, object] = {}
        self._backlog = Backlog()
        self._is_failing = False

    def close(self) -> None:
        """Raise `StorageUnavailableError` if any event that was passed to `store_output` is not stored."""
        try:
            self._flush_backlog()
        finally:
            self.captures.close()
            super().close()
        if lost_count := self._backlog.lost_event_count + len(self._backlog.events):
            raise StorageUnavailableError(
                f"Events were lost: {lost_count:,} could not be written to {self.path}. "
                "Free some space, or check the disk if it has some."
            )

    @cached_property
    def event_ids(self) -> Iterator[int]:
        """Unused event ids, shared by all monitors that write to this database."""
        return count(self.get_last_issued_event_id() + 1)

    def set_timezone(self, name: str | None) -> None:
        """Store the site's zone, as --timezone names it. None is this machine's zone."""
        self._pending_state["timezone"] = {"name": name}
        self._commit(MonitorOutput())

    def set_thresholds(self, thresholds: Thresholds) -> None:
        """Store the `thresholds` in force, for reports that another process writes."""
        self._pending_state["thresholds"] = thresholds.model_dump(mode="json", by_alias=True)
        self._commit(MonitorOutput())

    def resolve_circuit(self, key: str, name: str, source_index: int = 0) -> int:
        """Return the site's number for the circuit with identity `key`, and store `name` as its name.

        A new `key` continues a circuit that was stored without a key, if one is left: the one numbered
        `source_index`, which is the circuit's index in its source, or else the lowest.
        """
        key, name = escape_surrogates(key), escape_surrogates(name)
        rows = self.db.execute("SELECT number, key, name FROM circuits ORDER BY number")
        circuits = {row["number"]: (row["key"], row["name"]) for row in rows} | self._pending_circuits
        candidates = [number for number in circuits if circuits[number][0] == key]
        candidates = candidates or [number for number in circuits if circuits[number][0] is None]
        next_number = max(circuits, default=-1) + 1
        number = source_index if source_index in candidates else min(candidates, default=next_number)
        if circuits.get(number) != (key, name):
            self._pending_circuits[number] = key, name
            self._commit(MonitorOutput())
        return number

    def resume_monitoring(
        self, now: datetime, phase_count: int = 3, source: str | None = None
    ) -> list[Event]:
        """At startup, set `end_unknown` on open events, and store and return the downtime as gap events."""
        self._last_id_file.write_id(0)  # Allocates the file's block before the disk is full.
        open_events = self.events.list_events(EventFilter(open_only=True))
        truncated_events = [replace(event, end_unknown=True) for event in open_events]
        gaps = list(self._iter_downtime_gaps(now, phase_count, source))
        self.store_output(MonitorOutput(truncated_events + gaps))
        return gaps

    def store_output(self, output: MonitorOutput, *hashes: str) -> bool:
        """Store `output`, with the `hashes` of the file that it came from. Captures are stored if they fit.

        Return False on a full disk. A live source's records then stay in the backlog until the next call.
        A file's do not: its `hashes` are not stored either, so it is read again.
        """
        if not (output or hashes) or (self._flush_backlog() and self._commit(output, hashes)):
            return True
        if not hashes:
            self._backlog.add_output(output)
            if output.events:
                self._last_id_file.write_id(max(event.id for event in output.events))
        return False

    def has_seen(self, content_hash: str) -> bool:
        return bool(self.query_value("SELECT count(*) FROM seen WHERE content_hash = ?", content_hash))

    def _iter_downtime_gaps(self, now: datetime, phase_count: int, source: str | None) -> Iterator[Event]:
        coverage_end_s, now_s = self.coverage.get_last_continuous_end(), now.timestamp()
        if coverage_end_s < _MIN_VALID_TIME_S:  # Also after triggered records, which the relay retains.
            return
        downtime_s = round(now_s - max(coverage_end_s, self.events.get_latest_end(now_s)), 3)
        if downtime_s <= 0:
            return
        start, names = datetime.fromtimestamp(now_s - downtime_s, now.tzinfo), self.get_circuit_names()
        phases_by_circuit = self.trends.get_last_monitored_phases() or {0: PHASES[:phase_count]}
        for circuit, phases in sorted(phases_by_circuit.items()):
            event_id = next(self.event_ids)
            gap = Event(event_id, EventKind.GAP, circuit, tuple(phases), -downtime_s, downtime_s, start)
            yield replace(gap, circuit_name=names.get(circuit), source=source)

    def _flush_backlog(self) -> bool:
        while self._backlog:
            if not self._commit(self._backlog.get_next_batch()):
                return False
            self._backlog.remove_batch()
        return True

    def _commit(self, output: MonitorOutput, hashes: Sequence[str] = ()) -> bool:
        """Write `output` in one transaction, retrying once without its waveforms. Return False on failure."""
        try:
            try:
                self._write_transaction(output, hashes, 0)
            except StorageUnavailableError as error:
                if error.code == "SQLITE_BUSY":
                    raise
                is_full = error.code == "SQLITE_FULL" and not output.captures
                reduced_output = output.exclude_records(Capture, BaselineWindow)
                self._write_transaction(reduced_output, hashes, _EMERGENCY_EVICTION_BYTES if is_full else 0)
        except StorageUnavailableError as error:
            if not self._is_failing:
                message = "Events cannot be stored: %s. Free some disk space; monitoring goes on."
                log.error(message, error.__cause__)
            self._is_failing = True
            return False
        self._is_failing, self._pending_circuits, self._pending_state = False, {}, {}
        return True

    def _write_transaction(self, output: MonitorOutput, hashes: Sequence[str], eviction_bytes: int) -> None:
        with suppress(StorageUnavailableError, OSError), translate_errors(self.path):
            self.captures.free_disk_space(eviction_bytes)  # If this fails, the events may still fit.
        circuit_rows = [(number, key, name) for number, (key, name) in self._pending_circuits.items()]
        with self.transaction():
            self.put(**self._pending_state)
            self.db.executemany("REPLACE INTO circuits (number, key, name) VALUES (?, ?, ?)", circuit_rows)
            if hashes:  # A file that has grown yields all captures of an event again.
                self.captures.delete_event_captures({capture.event_id for capture in output.captures})
            self.events.save_events(list_event_reports(output))
            self.trends.save_trends(list_trend_reports(output))
            self.coverage.save_coverage(output.coverage)
            if captures := output.captures:
                self.captures.add_captures(captures)
            self.baseline.add_windows(window.samples for window in output.select_records(BaselineWindow))
            self.db.executemany("INSERT OR IGNORE INTO seen (content_hash) VALUES (?)", zip(hashes))
