"""Limits on the HTTP server's connections and request bodies."""

import asyncio
from typing import override

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from pqd_shared.errors import InputError
from pqd_shared.limits import (
    MAX_CONCURRENT_UPLOADS,
    MAX_IDLE_CONNECTIONS,
    MAX_PENDING_REQUESTS,
    MAX_REQUEST_BYTES,
    UPLOAD_TIMEOUT_S,
)

_ADMITTED = "pqd.admitted"  # An ASGI scope key: the request passed the token check and is counted.
_SMALL_BODY_BYTES = 65_536  # uvicorn buffers this much for each connection, so queueing it saves nothing.


class BodyTooLargeError(InputError):
    """A request's body is over `MAX_REQUEST_BYTES`."""


class BodyTimeoutError(InputError):
    """No part of a request's body arrived for `UPLOAD_TIMEOUT_S`."""


class BoundedProtocol(H11Protocol):
    """Closes the oldest idle connection when more than `MAX_IDLE_CONNECTIONS` are open.

    A connection is idle unless it has an authenticated request in progress. uvicorn's own limit answers
    503 after the headers arrive, so it never closes a connection that sends nothing.
    """

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._opened_s = self.loop.time()
        idle = [peer for peer in self.connections if isinstance(peer, BoundedProtocol) and peer._is_idle()]
        if len(idle) > MAX_IDLE_CONNECTIONS:
            min(idle, key=lambda peer: peer._opened_s).transport.abort()

    def _is_idle(self) -> bool:
        is_serving = self.cycle and not self.cycle.response_complete and _ADMITTED in self.cycle.scope
        return not is_serving and not self.transport.is_closing()


class AdmissionMiddleware:
    """Bounds the authenticated requests in progress, and the large bodies that are in memory at once."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._pending_count = 0
        self._upload_slots = asyncio.Semaphore(MAX_CONCURRENT_UPLOADS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/healthz":
            return await self._app(scope, receive, send)
        if self._pending_count >= MAX_PENDING_REQUESTS:
            error = {"error": f"{MAX_PENDING_REQUESTS} requests are already in progress. Try again later."}
            return await JSONResponse(error, 503, {"Retry-After": "5"})(scope, receive, send)
        scope[_ADMITTED] = True
        headers = Headers(scope=scope)
        self._pending_count += 1
        try:
            if "transfer-encoding" in headers or _SMALL_BODY_BYTES < _get_size(headers) <= MAX_REQUEST_BYTES:
                async with self._upload_slots:
                    await self._app(scope, receive, send)
            else:
                await self._app(scope, receive, send)
        finally:
            self._pending_count -= 1


async def read_body(request: Request) -> bytes:
    """Return the body of `request`, or raise if it is too large or stalls."""
    body, declared_bytes = bytearray(), _get_size(request.headers)
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_S) as timeout:
            async for chunk in request.stream():
                body += chunk
                if max(len(body), declared_bytes) > MAX_REQUEST_BYTES:
                    raise BodyTooLargeError(f"The body is over {MAX_REQUEST_BYTES:,} bytes. Split it.")
                timeout.reschedule(asyncio.get_running_loop().time() + UPLOAD_TIMEOUT_S)
    except TimeoutError:
        raise BodyTimeoutError(f"The body stalled for {UPLOAD_TIMEOUT_S} s. Send it again.") from None
    return bytes(body)


def _get_size(headers: Headers) -> int:
    return int(headers.get("content-length", 0))
