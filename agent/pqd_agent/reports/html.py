"""Reports: each is one HTML file, with no script, token or external resource."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta, tzinfo
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

from pqd_agent.analysis import Analysis, CircuitSummary
from pqd_agent.event_text import attach_circuit
from pqd_agent.learning.operator_labels import OperatorLabels
from pqd_agent.monitor.captures import Capture
from pqd_agent.monitor.events import Event
from pqd_agent.monitor.measurements.aggregation import INTERVAL_S
from pqd_agent.monitor.records import MonitorOutput
from pqd_agent.monitor.thresholds import Thresholds
from pqd_agent.reports.circuit_text import format_circuit_summary
from pqd_agent.reports.period import Extremes, Period
from pqd_agent.reports.template_globals import PACKAGE, TEMPLATE_GLOBALS
from pqd_agent.storage.event_statistics import EventCounts, IticPoint
from pqd_agent.storage.events import EventFilter
from pqd_agent.storage.monitor_database import MonitorDatabase
from pqd_agent.storage.monitor_writer import MonitorWriter
from pqd_agent.storage.trends import TrendSeries
from pqd_shared.errors import InputError, PqdError
from pqd_shared.limits import MAX_REPORT_EVENTS, MAX_REPORT_WAVEFORMS
from pqd_shared.web.rendering import render_template

type CaptureLookup = Callable[[int], list[Capture]]  # By event id.
type OutputCallback = Callable[[MonitorOutput], None]

_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class ReportData:
    event_counts: list[EventCounts]
    itic_points: list[IticPoint]
    most_severe_events: list[Event]  # Most severe first.
    captures: dict[int, list[Capture]]  # By event id, for the most severe events that have any.

    @classmethod
    def from_database(
        cls, database: MonitorDatabase, event_filter: EventFilter, get_captures: CaptureLookup
    ) -> ReportData:
        events, captures, statistics = list[Event](), dict[int, list[Capture]](), database.statistics
        for event in statistics.get_most_severe_events(event_filter, MAX_REPORT_EVENTS):
            if (event_captures := get_captures(event.id)) and len(captures) < MAX_REPORT_WAVEFORMS:
                captures[event.id] = event_captures
            events.append(attach_circuit(event, *event_captures))
        event_counts = statistics.count_by_kind(event_filter)
        points = statistics.get_itic_points(event_filter, sum(counts.events for counts in event_counts))
        return cls(event_counts, points, events, captures)

    @property
    def events_by_time(self) -> list[Event]:
        events = self.most_severe_events
        return sorted(events, key=lambda e: (e.time.timestamp() if e.time else e.start_s, e.id))


def check_report_path(path: Path) -> None:
    """Require an HTML suffix: with `--report *.cfg`, the shell would pass a recording as `path`."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{path} cannot be the report. Give a name that ends in .html.")
    if not path.parent.is_dir():
        raise InputError(f"There is no directory {path.parent} for the report. Create it, or choose another.")


def render_site_report(site: str, period: Period, labels: OperatorLabels, thresholds: Thresholds) -> str:
    database = period.database
    data = ReportData.from_database(database, period.event_filter, database.captures.get_captures)
    context = {"name": site, "period": period, "data": data, "circuit_names": database.get_circuit_names()}
    context |= {"operator_labels": labels, "thresholds": thresholds}
    return _render_report("site_report.html", database.get_timezone(), context)


@dataclass
class _CaptureSelector:
    """Keeps the captures of the most severe events and of open ones, so that its memory is bounded."""

    writer: MonitorWriter  # A temporary database, which ranks a recording's events as a site's are ranked.
    captures: dict[int, list[Capture]] = field(default_factory=dict)  # By event id.
    _open_ids: set[int] = field(default_factory=set)
    _unranked: list[Event] = field(default_factory=list)

    def add_output(self, output: MonitorOutput) -> None:
        for event in output.events:
            self._open_ids.add(event.id)
            if event.is_final:
                self._open_ids.remove(event.id)
                self._unranked.append(event)
        for capture in output.captures:
            self.captures.setdefault(capture.event_id, []).append(capture)
        if len(self.captures) > 2 * MAX_REPORT_WAVEFORMS + len(self._open_ids):
            self.store_output(MonitorOutput(self._unranked))
            self._unranked = []
            severe_ids = self.writer.statistics.select_most_severe(self.captures, MAX_REPORT_WAVEFORMS)
            retained_ids = self._open_ids.union(severe_ids)
            self.captures = {key: value for key, value in self.captures.items() if key in retained_ids}

    def store_output(self, output: MonitorOutput) -> None:
        if not self.writer.store_output(output):
            raise PqdError(f"The report's events cannot be stored. Free some space in {gettempdir()}.")


@dataclass(frozen=True)
class _Recording:
    name: str
    circuits: list[CircuitSummary]
    warnings: list[str]
    trend_series: dict[int, TrendSeries | None]  # By circuit, with the first sample at time 0.
    until_s: float
    data: ReportData


@dataclass
class RecordingsReport:
    """A report on several recordings. It retains only the part of each analysis that it renders."""

    recordings: list[_Recording] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # One for each recording that could not be analysed.

    def add_recording(self, name: str, analyze: Callable[[OutputCallback], Analysis]) -> None:
        """Add the recording `name`. `analyze` takes the `on_output` callback for `analyze_recording`."""
        with TemporaryDirectory() as directory, MonitorWriter(Path(directory)) as writer:
            selector = _CaptureSelector(writer)
            analysis = analyze(selector.add_output)
            output, events = analysis.output, {event.id: event for event in analysis.events}
            trends = [replace(row, time=_EPOCH + timedelta(seconds=row.start_s)) for row in output.trends]
            until_s = max((max(trend.start_s, 0) + trend.covered_s for trend in trends), default=0)
            span = _EPOCH - timedelta(seconds=INTERVAL_S), _EPOCH + timedelta(seconds=until_s + 1)
            selector.store_output(MonitorOutput([*events.values(), *trends]))
            circuits = writer.trends.count_trends_by_circuit(*span)
            series = {circuit: writer.trends.get_trend_series(circuit, *span) for circuit in circuits}
            data = ReportData.from_database(writer, EventFilter(), lambda key: selector.captures.get(key, []))
        # Unlike their stored copies, all of the analysis's events have nominal values and channel names.
        data = replace(data, most_severe_events=[events[event.id] for event in data.most_severe_events])
        warnings = [text.partition(f"{name}: ")[2] or text for text in output.warnings]  # Without the path.
        self.recordings.append(_Recording(name, analysis.circuits, warnings, series, until_s, data))

    def render_html(self, zone: tzinfo | None = None) -> str:
        context = {"report": self, "Extremes": Extremes, "format_circuit_summary": format_circuit_summary}
        context |= {"operator_labels": OperatorLabels(), "thresholds": Thresholds()}
        return _render_report("recordings_report.html", zone, context)


def _render_report(template: str, zone: tzinfo | None, context: Mapping[str, object]) -> str:
    created = datetime.now(UTC).astimezone(zone)
    return render_template(PACKAGE, template, created=created, **TEMPLATE_GLOBALS, **context)
