"""The HTTP server of both services, with its authentication and error responses."""

import asyncio
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import Thread
from urllib.parse import urlsplit

import uvicorn
from anyio import CapacityLimiter, to_thread
from starlette.applications import Starlette
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pqd_shared.addresses import LOOPBACK, Address, listen
from pqd_shared.errors import InputError, NotFoundError, PqdError
from pqd_shared.files import load_or_create_secret
from pqd_shared.web.connections import (
    AdmissionMiddleware,
    BodyTimeoutError,
    BodyTooLargeError,
    BoundedProtocol,
)
from pqd_shared.web.rendering import build_content_policy, render_template

_MAX_WORKER_THREADS = 2  # Further requests queue, which bounds their memory and CPU use.
_ACCEPT_BACKLOG = 64  # asyncio accepts this many connections in one step, before any limit sees them.
_ERROR_STATUS = {BodyTooLargeError: 413, BodyTimeoutError: 408, NotFoundError: 404, InputError: 400}
_HEADERS = {
    "Content-Security-Policy": f"{build_content_policy()}; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",  # The URL contains the token.
    "Cache-Control": "no-store",
}


class AuthMiddleware:
    """Rejects a request unless its Host header, its origin and its token are valid."""

    def __init__(self, app: ASGIApp, token: str, host: str) -> None:
        self._app, self._token, self._host = app, token, host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        scope["state"] = {"token": self._token}  # For `Links`. Only authenticated requests render them.
        await (self._check_request(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _check_request(self, request: Request) -> Response | None:
        authority = request.headers.get("host", "")
        if not self._is_allowed_host(authority):
            return _build_error(request, 403, "The Host header names another server. Use its IP address.")
        if _is_cross_origin(request, authority):
            return _build_error(request, 403, "Requests from another origin are refused.")
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        token = bearer if scheme.lower() == "bearer" else request.query_params.get("token", "")
        is_authenticated = secrets.compare_digest(token.encode(), self._token.encode())
        if is_authenticated or request.scope["path"] == "/healthz":
            return None
        return _build_error(request, 401, "This needs the token. Use the URL that `status` prints.")

    def _is_allowed_host(self, authority: str) -> bool:
        """Accept the configured host or any IP address: DNS rebinding needs a host name."""
        try:
            name = urlsplit(f"//{authority}").hostname or ""
        except ValueError:
            return False
        return name == self._host or Address(name, 0).ip is not None


def _is_cross_origin(request: Request, authority: str) -> bool:
    """Allow navigation from any site. Images and scripts send no Origin, but do send Sec-Fetch-Site."""
    headers = request.headers
    if headers.get("origin", f"http://{authority}").partition("://")[2] != authority:
        return True
    is_navigation = headers.get("sec-fetch-dest") == "document"
    return headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_navigation


@contextmanager
def run_http_server(routes: Sequence[BaseRoute], address: Address | None, directory: Path) -> Iterator[str]:
    """Serve `routes` in a thread, and yield the first page's URL, with the token from `directory`."""
    token = load_or_create_secret(directory / "token")
    host = address.host if address else LOOPBACK
    error_types = PqdError, HTTPException, OSError, ClientDisconnect
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(error_types, _handle_error))
    config = uvicorn.Config(
        AuthMiddleware(AdmissionMiddleware(app), token, host),
        http=BoundedProtocol,
        backlog=_ACCEPT_BACKLOG,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,  # It would log the token.
        timeout_graceful_shutdown=1,
    )
    server = uvicorn.Server(config)
    with listen(address, "--http", directory / "http-port") as listener:
        bound = Address(LOOPBACK if host in ("0.0.0.0", "::") else host, listener.getsockname()[1])
        thread = Thread(target=lambda: asyncio.run(_run_server(server, listener)), name="web", daemon=True)
        thread.start()
        try:
            yield f"http://{bound}/?token={token}"
        finally:
            server.should_exit = True
            thread.join(2)


async def _run_server(server: uvicorn.Server, listener: socket.socket) -> None:
    to_thread.current_default_thread_limiter().total_tokens = _MAX_WORKER_THREADS
    await server.serve([listener])


def isolate_handler(handler: Callable[[Request], Response]) -> Callable[[Request], Awaitable[Response]]:
    """Return an endpoint that runs `handler` one request at a time, outside the shared worker threads."""
    limiter = CapacityLimiter(1)

    async def run_handler(request: Request) -> Response:
        return await to_thread.run_sync(handler, request, limiter=limiter)

    return run_handler


def build_health_route(is_healthy: Callable[[], bool]) -> Route:
    """Return `/healthz`, which never waits behind another kind of request."""
    return Route("/healthz", isolate_handler(lambda _: _build_health_response(is_healthy())))


def _build_health_response(is_healthy: bool) -> Response:
    """The endpoint is unauthenticated, so the response has no detail."""
    return JSONResponse({"ok": is_healthy}, 200 if is_healthy else 503)


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=400)
    status, message = 500, str(error)
    if isinstance(error, HTTPException):
        status, message = error.status_code, f"{error.detail}: {request.method} {request.url.path}."
    elif isinstance(error, InputError):
        status = next(status for base, status in _ERROR_STATUS.items() if isinstance(error, base))
    elif not isinstance(error, PqdError):
        message = f"The stored state cannot be used: {error}. Check the disk."
    if request.scope["path"] == "/healthz":
        return _build_health_response(False)
    return _build_error(request, status, message, request.state.token)


def _build_error(request: Request, status: int, message: str, token: str | None = None) -> Response:
    """Return HTML for a browser, else JSON. Pass `token` only for an authenticated request."""
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    if "text/html" in request.headers.get("accept", ""):
        html = render_template("pqd_shared.web", "error.html", message=message, token=token)
        return HTMLResponse(html, status, headers)
    return JSONResponse({"error": message}, status, headers)
