"""Parsing of query parameters and JSON bodies, and the responses that both services share."""

from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import urlencode

from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from pqd_shared.errors import InputError
from pqd_shared.limits import MAX_PAGE_ROWS
from pqd_shared.web.connections import read_body
from pqd_shared.web.rendering import Pagination, render_template


class RequestBody(BaseModel):
    """A request's JSON body."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Links:
    """Builds same-server URLs. Each carries the token, because a cookie would be sent to every port."""

    def __init__(self, request: Request) -> None:
        self._request = request

    def __call__(self, path: str, **query: object) -> str:
        parameters = {name: value for name, value in query.items() if value not in (None, "")}
        return f"{path}?{urlencode(parameters | {'token': self._request.state.token})}"

    def with_query(self, path: str | None = None, **query: object) -> str:
        """Return a URL with this request's query parameters, overridden by `query`."""
        current = {name: value for name, value in self._request.query_params.items() if name != "path"}
        return self(path or self._request.url.path, **current | query)


def render_page(request: Request, package: str, template: str, **context: Any) -> Response:
    return HTMLResponse(render_template(package, template, link=Links(request), request=request, **context))


def parse_int_parameter(request: Request, name: str, minimum: int = 0, maximum: int = 10**12) -> int | None:
    if not (text := request.query_params.get(name, "").strip()):
        return None
    if not (text.isdecimal() and len(text) < 19 and minimum <= int(text) <= maximum):
        raise InputError(f"{name} {text[:40]!r} is not a whole number from {minimum:,} to {maximum:,}.")
    return int(text)


def parse_pagination(request: Request, total: int, size: int) -> Pagination:
    size = parse_int_parameter(request, "limit", 1, MAX_PAGE_ROWS) or size
    return Pagination(parse_int_parameter(request, "page", 1) or 1, size, total)


def with_json_body[Body: RequestBody](
    body_type: type[Body], handler: Callable[[Request, Body], Response]
) -> Callable[[Request], Awaitable[Response]]:
    """Return an endpoint that validates the body as `body_type`, then runs `handler` in a worker thread."""

    async def handle_request(request: Request) -> Response:
        try:
            body = body_type.model_validate_json(await read_body(request) or b"{}")
        except ValidationError as error:
            detail = error.errors()[0]
            location = ".".join(map(str, detail["loc"])) or "body"
            raise InputError(f"The request's {location[:40]} is not usable: {detail['msg']}.") from None
        return await run_in_threadpool(handler, request, body)

    return handle_request


def make_download_headers(filename: str) -> dict[str, str]:
    """Return the headers of a download. `filename` is not escaped, so it must not be user input."""
    return {"Content-Disposition": f'attachment; filename="{filename}"'}
