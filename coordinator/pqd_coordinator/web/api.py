"""The coordinator's routes, and the handlers of its JSON API."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from pqd_coordinator import operations
from pqd_coordinator.brokers import mosquitto
from pqd_coordinator.status import get_federation_status, require_site
from pqd_coordinator.storage.queries import HistoryQueries, Row
from pqd_coordinator.web.metrics import collect_fleet_metrics
from pqd_coordinator.web.timeline import parse_event_filter
from pqd_coordinator.web.views import Views
from pqd_shared.errors import NotFoundError
from pqd_shared.web.metrics import render_metrics
from pqd_shared.web.requests import RequestBody, make_download_headers, parse_pagination, with_json_body
from pqd_shared.web.server import build_health_route

_PAGE_ROWS = 100
_VERSION_ROWS = 25  # Each reads its round's verdicts.


class _InviteRequest(RequestBody):
    site: str
    hours: float = Field(operations.INVITE_HOURS, gt=0, le=24 * 366)


class _RollbackRequest(RequestBody):
    version: str


def build_routes(directory: Path, get_storage_error: Callable[[], str | None]) -> list[BaseRoute]:
    """`get_storage_error` asks the running service, because a full disk cannot store its own error."""

    def get_status() -> Row:
        return get_federation_status(directory) | {"disk_problem": get_storage_error()}

    api = _ApiHandlers(directory, get_storage_error)
    return [
        *Views(directory, get_status).build_routes(),
        build_health_route(api.is_healthy),
        Route("/metrics", lambda _: render_metrics(collect_fleet_metrics(directory, get_status()))),
        Route("/v1/status", lambda _: JSONResponse(get_status())),
        Route("/v1/rounds", api.list_rounds),
        Route("/v1/rounds/{number:int}", api.get_round),
        Route("/v1/accused", api.list_accused),
        Route("/v1/sites/{site}", api.get_site),
        Route("/v1/sites/{site}/revoke", api.revoke_site, methods=["POST"]),
        Route("/v1/invites", with_json_body(_InviteRequest, api.create_invite), methods=["POST"]),
        Route("/v1/invites/{site}", api.withdraw_invite, methods=["DELETE"]),
        Route("/v1/versions", api.list_versions),
        Route("/v1/rollback", with_json_body(_RollbackRequest, api.rollback_model), methods=["POST"]),
        Route("/v1/events", api.list_events),
    ]


@dataclass(frozen=True)
class _ApiHandlers:
    directory: Path
    get_storage_error: Callable[[], str | None]

    def is_healthy(self) -> bool:
        with HistoryQueries(self.directory) as queries:
            queries.get_last_round()  # Raises if the state cannot be read, which answers 503.
        return not self.get_storage_error()

    def list_rounds(self, request: Request) -> Response:
        with HistoryQueries(self.directory) as queries:
            page = parse_pagination(request, queries.count_rows("rounds"), _PAGE_ROWS)
            return JSONResponse({"rounds": queries.list_rounds(page.size, page.offset)} | page.to_json())

    def get_round(self, request: Request) -> Response:
        number = request.path_params["number"]
        with HistoryQueries(self.directory) as queries:
            if not 1 <= number <= queries.get_last_round():
                raise NotFoundError(f"There is no round {number}. The last is {queries.get_last_round()}.")
            return JSONResponse({"round": number, "verdicts": queries.list_round_verdicts(number)})

    def list_accused(self, _: Request) -> Response:
        with HistoryQueries(self.directory) as queries:
            return JSONResponse({"accused": queries.list_accused_sites()})

    def get_site(self, request: Request) -> Response:
        site = require_site(get_federation_status(self.directory), request.path_params["site"])
        with HistoryQueries(self.directory) as queries:
            page = parse_pagination(request, queries.count_site_verdicts(site["name"]), _PAGE_ROWS)
            verdicts = queries.list_site_verdicts(site["name"], page.size, page.offset)
        return JSONResponse(site | {"verdicts": verdicts, **page.to_json()})

    def revoke_site(self, request: Request) -> Response:
        site = request.path_params["site"]
        restart_hint = f" {mosquitto.RESTART}" * operations.revoke_site(self.directory, site)
        return JSONResponse({"site": site, "message": f"Revoked {site}.{restart_hint}"})

    def create_invite(self, _: Request, body: _InviteRequest) -> Response:
        invite = operations.create_invite(self.directory, body.site, body.hours)
        headers = make_download_headers(f"{invite.site}.invite")
        return Response(invite.to_bytes(), 201, headers, "application/json")

    def withdraw_invite(self, request: Request) -> Response:
        site = request.path_params["site"]
        restart_hint = f" {mosquitto.RESTART}" * operations.withdraw_invite(self.directory, site)
        return JSONResponse({"site": site, "message": f"Withdrew the invite for {site}.{restart_hint}"})

    def list_versions(self, request: Request) -> Response:
        with HistoryQueries(self.directory) as queries:
            page = parse_pagination(request, queries.count_rows("models"), _VERSION_ROWS)
            return JSONResponse({"versions": queries.list_versions(page.size, page.offset), **page.to_json()})

    def rollback_model(self, _: Request, body: _RollbackRequest) -> Response:
        version = operations.rollback_model(self.directory, body.version)
        message = f"Published model {body.version} again, as {version}."
        return JSONResponse({"version": str(version), "message": message})

    def list_events(self, request: Request) -> Response:
        with HistoryQueries(self.directory) as queries:
            event_filter = parse_event_filter(request)
            page = parse_pagination(request, queries.count_events(event_filter), _PAGE_ROWS)
            rows = queries.list_events(event_filter, page.size, page.offset)
        events = [event | {"phases": list(event["phases"])} for event in rows]
        return JSONResponse({"events": events, **page.to_json()})
