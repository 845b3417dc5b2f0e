"""The web server's connections, uploads and health check stay bounded."""

import logging
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from starlette.responses import Response
from starlette.routing import Route

from pqd_shared.limits import MAX_CONCURRENT_UPLOADS, MAX_IDLE_CONNECTIONS
from pqd_shared.web import connections
from pqd_shared.web.server import build_health_route, run_http_server
from support.live import wait_until
from support.pages import Client


@pytest.fixture
def server(tmp_path):
    """Serves `/slow`, which blocks a worker thread until `release` is set, and `/upload`."""
    state = SimpleNamespace(release=threading.Event(), slow_requests=[], upload_count=0)

    def block_worker(request):
        state.slow_requests.append(request)
        state.release.wait(60)
        return Response()

    async def read_upload(request):
        state.upload_count += 1
        return Response(str(len(await connections.read_body(request))))

    routes = [build_health_route(lambda: True), Route("/slow", block_worker)]
    routes.append(Route("/upload", read_upload, methods=["POST"]))
    with (
        run_http_server(routes, None, tmp_path) as url,
        Client(url) as state.client,
        ExitStack() as state.sockets,
    ):
        yield state
        state.release.set()


def open_socket(server, content=b""):
    address = "127.0.0.1", server.client.base_url.port
    connection = server.sockets.enter_context(socket.create_connection(address, timeout=30))
    connection.sendall(content)
    return connection


def start_upload(server, size_bytes=100_000):
    head = f"POST /upload?token={server.client.token} HTTP/1.1\r\nHost: localhost\r\n"
    return open_socket(server, f"{head}Content-Length: {size_bytes}\r\n\r\nx".encode())


def test_healthz_answers_while_every_worker_thread_is_busy(server):
    with ThreadPoolExecutor(4) as pool:
        responses = [pool.submit(server.client.get, "/slow") for _ in range(4)]
        wait_until(lambda: len(server.slow_requests) == 2)

        assert server.client.get("/healthz").json() == {"ok": True}
        assert not any(response.done() for response in responses)
        server.release.set()


def test_oldest_idle_connections_are_closed_and_an_authenticated_request_is_not(server):
    upload = start_upload(server)
    wait_until(lambda: server.upload_count == 1)

    idle = [open_socket(server, b"GET / HT" * (index % 2)) for index in range(MAX_IDLE_CONNECTIONS + 20)]

    wait_until(lambda: select.select(idle, [], [], 0)[0] == idle[:20])
    upload.sendall(b"x" * 99_999)
    assert upload.recv(100).startswith(b"HTTP/1.1 200")
    assert server.client.get("/healthz").status_code == 200


def test_large_uploads_wait_unread_and_an_aborted_one_frees_its_slot_without_a_traceback(server, caplog):
    uploads = [start_upload(server) for _ in range(6)]

    assert server.client.post("/upload", content=b"small").text == "5"
    assert server.upload_count == MAX_CONCURRENT_UPLOADS + 1
    for upload in uploads:
        upload.close()
    assert server.client.post("/upload", content=b"x" * 100_000).text == "100000"
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_stalled_upload_times_out_and_oversized_one_is_refused_before_it_is_sent(server, monkeypatch):
    assert start_upload(server, 9_000_000).recv(100).startswith(b"HTTP/1.1 413")
    monkeypatch.setattr(connections, "UPLOAD_TIMEOUT_S", 0.05)
    assert start_upload(server).recv(100).startswith(b"HTTP/1.1 408")


def test_requests_past_the_pending_limit_get_503_and_healthz_does_not(server, monkeypatch):
    monkeypatch.setattr(connections, "MAX_PENDING_REQUESTS", 1)
    start_upload(server)
    wait_until(lambda: server.upload_count == 1)

    assert [server.client.get(path).status_code for path in ("/slow", "/healthz")] == [503, 200]
