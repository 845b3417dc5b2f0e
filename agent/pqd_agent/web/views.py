"""The agent's HTML pages."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from pqd_agent.alarms.silences import list_silences
from pqd_agent.event_text import attach_circuit
from pqd_agent.learning import labels
from pqd_agent.learning.operator_labels import OperatorLabels
from pqd_agent.monitor.events import Event
from pqd_agent.reports.html import render_site_report
from pqd_agent.reports.period import Period
from pqd_agent.reports.template_globals import PACKAGE, TEMPLATE_GLOBALS
from pqd_agent.storage.events import EventFilter
from pqd_agent.storage.labels import count_labels
from pqd_agent.storage.monitor_database import MonitorDatabase
from pqd_agent.web.running_site import RunningSite, parse_request_filter
from pqd_shared.web.requests import make_download_headers, parse_int_parameter, parse_pagination, render_page
from pqd_shared.web.server import isolate_handler

_PAGE_ROWS = 25
_OVERVIEW_ROWS = 6


@dataclass(frozen=True)
class Views:
    site: RunningSite

    def build_routes(self) -> list[Route]:
        return [
            Route("/", self.show_overview),
            Route("/live", self.show_live),
            Route("/events", self.show_events),
            Route("/events/{id:int}", self.show_event),
            Route("/trends", self.show_trends),
            Route("/labels", self.show_labels),
            Route("/report", isolate_handler(self.show_report)),
        ]

    def show_overview(self, request: Request) -> Response:
        with self.site.open_database() as database, self.site.open_store() as store:
            period = Period.from_filter(database, EventFilter())
            most_severe = database.statistics.get_most_severe_events(period.event_filter, 1)
            context = self._build_live_context(request) | {
                "period": period,
                "most_severe": _attach_circuits(database, most_severe),
                "latest": _attach_circuits(database, database.events.list_events(limit=_OVERVIEW_ROWS)[::-1]),
                "operator_labels": OperatorLabels.read(store),
                "silences": list_silences(store),
                "status": self.site.get_status(),
                "agent_status": self.site.get_agent_status(),
            }
            return self._render_page(request, "overview.html", database, context)

    def show_live(self, request: Request) -> Response:
        context = self._build_live_context(request)
        return render_page(request, PACKAGE, "live.html", site=self.site, **TEMPLATE_GLOBALS, **context)

    def show_events(self, request: Request) -> Response:
        with self.site.open_database() as database, self.site.open_store() as store:
            event_filter = parse_request_filter(request, database)
            page = parse_pagination(request, database.events.count_events(event_filter), _PAGE_ROWS)
            events = database.events.list_events(event_filter, page.size, page.offset)[::-1]
            context = {
                "events": _attach_circuits(database, events),
                "pagination": page,
                "itic_points": database.statistics.get_itic_points(event_filter, page.total),
                "event_filter": event_filter,
                "is_filtered": event_filter != EventFilter(),
                "operator_labels": OperatorLabels.read(store),
            }
            return self._render_page(request, "events.html", database, context)

    def show_event(self, request: Request) -> Response:
        with self.site.open_database() as database, self.site.open_store() as store:
            event = database.events.require_event(request.path_params["id"])
            captures = database.captures.get_captures(event.id)
            event_labels = labels.list_event_labels(store, event.id)
            context = {
                "event": attach_circuit(event, *captures),
                "captures": captures,
                "cycles": labels.list_event_cycles(event, captures),
                "labels": event_labels,
                "cycle_labels": {name: label.label for label in event_labels[::-1] for name in label.cycles},
                "silences": [silence for silence in list_silences(store) if silence.matches_event(event)],
                "adjacent_ids": database.events.get_adjacent_ids(event.id),
            }
            return self._render_page(request, "event.html", database, context)

    def show_trends(self, request: Request) -> Response:
        with self.site.open_database() as database:
            period = Period.from_filter(database, event_filter := parse_request_filter(request, database))
            requested = parse_int_parameter(request, "circuit")
            circuit = requested if requested in period.circuits else next(iter(period.circuits), None)
            context = {"event_filter": event_filter, "period": period, "circuit": circuit}
            return self._render_page(request, "trends.html", database, context)

    def show_labels(self, request: Request) -> Response:
        with self.site.open_database() as database, self.site.open_store() as store:
            page = parse_pagination(request, count_labels(store), _PAGE_ROWS)
            newest = labels.list_newest_labels(store, page.size, page.offset)
            events = {label.event_id: database.events.get_event(label.event_id) for label in newest}
            context = {
                "labels": newest,
                "events": events,
                "pagination": page,
                "silences": list_silences(store),
            }
            return self._render_page(request, "labels.html", database, context)

    def show_report(self, request: Request) -> Response:
        with self.site.open_database() as database, self.site.open_store() as store:
            period = Period.from_filter(database, parse_request_filter(request, database))
            thresholds = self.site.get_thresholds(database)
            report = render_site_report(self.site.name, period, OperatorLabels.read(store), thresholds)
        filename = f"{self.site.name}-report-{period.until:%Y-%m-%d}.html"
        return HTMLResponse(report, 200, make_download_headers(filename))

    def _build_live_context(self, request: Request) -> dict[str, Any]:
        monitors, requested = self.site.monitor.monitors, parse_int_parameter(request, "circuit")
        selected = monitors.get(-1 if requested is None else requested) or next(iter(monitors.values()), None)
        circuit, snapshot = (selected.circuit, selected.get_snapshot()) if selected else (None, None)
        return {"monitor": self.site.monitor, "live_circuit": circuit, "snapshot": snapshot}

    def _render_page(
        self, request: Request, template: str, database: MonitorDatabase, context: dict[str, Any]
    ) -> Response:
        context |= {"zone": database.get_timezone(), "circuit_names": database.get_circuit_names()}
        context |= {"site": self.site, "thresholds": self.site.get_thresholds(database)}
        return render_page(request, PACKAGE, template, **TEMPLATE_GLOBALS, **context)


def _attach_circuits(database: MonitorDatabase, events: Iterable[Event]) -> list[Event]:
    return [attach_circuit(event, *database.captures.get_captures(event.id)) for event in events]
