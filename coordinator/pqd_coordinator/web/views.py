"""The handlers of the fleet's HTML pages."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pqd_coordinator.defenses import DEFAULT_DEFENSE
from pqd_coordinator.states import FORMER_MEMBER_STATES
from pqd_coordinator.status import require_site, sort_by_priority
from pqd_coordinator.storage.queries import RECENT_ROUNDS, EventFilter, HistoryQueries, Row
from pqd_coordinator.web import timeline
from pqd_coordinator.web.contribution import find_site_contribution
from pqd_coordinator.web.progress import Progress
from pqd_shared.events import CurveResult, EventKind, format_event_duration, format_magnitude
from pqd_shared.formatting import format_zone
from pqd_shared.model.classes import CLASSES
from pqd_shared.web.requests import parse_int_parameter, parse_pagination, render_page

_PAGE_ROWS = 25
_ACCUSED_ROWS = 5


@dataclass(frozen=True)
class Views:
    directory: Path
    get_status: Callable[[], Row]

    def build_routes(self) -> list[Route]:
        return [
            Route("/", self.show_overview),
            Route("/sites", self.show_sites),
            Route("/sites/{site}", self.show_site),
            Route("/models", self.show_models),
            Route("/timeline", self.show_timeline),
        ]

    def show_overview(self, request: Request) -> Response:
        with HistoryQueries(self.directory) as queries:
            sites = self._paginate_sites(request)
            history = _load_round_history(request, queries)
            names = [site["name"] for site in sites["sites"]]
            accused = queries.list_accused_sites()
            lineage = queries.get_model_lineage() if accused else []
            find_contribution = partial(find_site_contribution, queries, lineage)
            return _render(
                request,
                "overview.html",
                **sites,
                accused=accused,
                contributions=[(row, find_contribution(row["site"])) for row in accused[:_ACCUSED_ROWS]],
                former_member_states=FORMER_MEMBER_STATES,
                default_defense=DEFAULT_DEFENSE,
                **history,
                grid=queries.get_verdict_matrix(names, [row["number"] for row in history["rounds"]]),
            )

    def show_sites(self, request: Request) -> Response:
        with HistoryQueries(self.directory) as queries:
            invites = queries.list_open_invites()
        return _render(request, "sites.html", **self._paginate_sites(request), invites=invites)

    def show_site(self, request: Request) -> Response:
        status = self.get_status()
        site = require_site(status, request.path_params["site"])
        with HistoryQueries(self.directory) as queries:
            page = parse_pagination(request, queries.count_site_verdicts(site["name"]), _PAGE_ROWS)
            round_number = parse_int_parameter(request, "round") or 0
            matrix = queries.get_verdict_matrix([site["name"]], [round_number])
            contribution = find_site_contribution(queries, queries.get_model_lineage(), site["name"])
            return _render(
                request,
                "site.html",
                status=status,
                site=site,
                verdict_counts=queries.count_verdicts(site["name"]),
                contribution=contribution,
                can_roll_back=(model := contribution.last_unaffected) and queries.has_weights(model),
                selected_verdict=matrix.get((site["name"], round_number)),
                verdicts=queries.list_site_verdicts(site["name"], page.size, page.offset),
                pager=page,
            )

    def show_models(self, request: Request) -> Response:
        with HistoryQueries(self.directory) as queries:
            page = parse_pagination(request, queries.count_rows("models"), _PAGE_ROWS)
            versions = queries.list_versions(page.size, page.offset)
            history = _load_round_history(request, queries)
        return _render(request, "models.html", **history, versions=versions, pager=page, classes=CLASSES)

    def show_timeline(self, request: Request) -> Response:
        event_filter = timeline.parse_event_filter(request)
        with HistoryQueries(self.directory) as queries:
            page = parse_pagination(request, queries.count_events(event_filter), _PAGE_ROWS)
            newest = queries.list_events(event_filter, timeline.MAX_MARKERS)
            charted = timeline.select_charted_events(newest, event_filter)
            return _render(
                request,
                "timeline.html",
                chart=timeline.build_timeline_chart(charted, event_filter) if charted else None,
                events=queries.list_events(event_filter, page.size, page.offset),
                pager=page,
                event_filter=event_filter,
                site_names=queries.get_event_sites(),
                zone=format_zone(datetime.now().astimezone()),
                is_filtered=event_filter != EventFilter(),
                kinds=list(EventKind),
                curve_results=list(CurveResult),
                format_event_duration=format_event_duration,
                format_magnitude=format_magnitude,
            )

    def _paginate_sites(self, request: Request) -> Row:
        status, search_text = self.get_status(), request.query_params.get("name", "").strip().lower()
        sites = sort_by_priority([site for site in status["sites"] if search_text in site["name"]])
        page = parse_pagination(request, len(sites), _PAGE_ROWS)
        return {"status": status, "sites": sites[page.offset :][: page.size], "pager": page}


def _load_round_history(request: Request, queries: HistoryQueries) -> Row:
    """Return the accuracy trend, and up to `RECENT_ROUNDS` that end at the query parameter `upto`."""
    end_round = parse_int_parameter(request, "upto", 1)
    offset = max(queries.get_last_round() - end_round, 0) if end_round else 0
    accuracy = next((model["accuracy"] for model in queries.list_versions(1)), None)
    start = queries.get("start")
    return {
        "progress": Progress(queries.list_accuracies(), accuracy, start and start["accuracy"]),
        "rounds": queries.list_rounds(RECENT_ROUNDS, offset)[::-1],
        "last_round": next(iter(queries.list_rounds(1)), None),
    }


def _render(request: Request, template: str, **context: Any) -> Response:
    return render_page(request, "pqd_coordinator.web", template, recent_rounds=RECENT_ROUNDS, **context)
