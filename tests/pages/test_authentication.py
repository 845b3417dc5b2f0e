"""Token, origin and host checks. The tests iterate over every route of both services."""

import re
import stat

import pytest

from pqd_shared.limits import MAX_REQUEST_BYTES
from support.pages import serve_site

PATH_PARAMETERS = {"id": "1", "number": "1", "site": "site2", "kind": "sag"}
PATHS = {"/v1/invites/{site}": "/v1/invites/mg9"}  # The invite that the POST before it creates.
BODIES = {
    "/v1/silences": {"kind": "swell", "length": "1h"},
    "/v1/invites": {"site": "mg9"},
    "/v1/rollback": {"version": "1.3"},
    "/v1/classify": [[0.0] * 100],
}


@pytest.fixture
def clients(site, coordinator_client):
    site.post("/v1/events/1/labels")
    site.post("/v1/silences", json={"kind": "sag", "length": "1h"})
    return site, coordinator_client


def request_all_routes(clients, **options):
    """Send a valid request to each route. Return the responses by (client index, method, path)."""
    responses = {}
    for index, client in enumerate(clients):
        for route in client.routes:
            path = re.sub(
                r"{(\w+).*?}", lambda match: PATH_PARAMETERS[match[1]], PATHS.get(route.path, route.path)
            )
            for method in route.methods - {"HEAD"}:
                responses[index, method, path] = client.request(
                    method, path, json=BODIES.get(path), **options
                )
    return responses


def read_state(clients):
    site, coordinator_client = clients
    status = coordinator_client.json("/v1/status")
    return site.json("/v1/labels"), site.json("/v1/silences"), status, coordinator_client.get_text("/sites")


def test_every_route_accepts_the_token_and_forbids_framing_and_caching(clients):
    before = read_state(clients)

    responses = request_all_routes(clients)

    assert [request for request, response in responses.items() if not response.is_success] == []
    assert read_state(clients) != before
    for response in responses.values():
        assert "frame-ancestors 'none'" in response.headers["content-security-policy"]
        assert (response.headers["cache-control"], response.headers["referrer-policy"]) == (
            "no-store",
            "no-referrer",
        )
        assert "access-control-allow-origin" not in response.headers


def test_nothing_but_healthz_is_served_without_the_token(clients):
    before = read_state(clients)

    for options in (
        {"headers": {"Authorization": ""}},
        {"headers": {"Authorization": "Bearer wrong", "Accept": "text/html"}},
        {"headers": {"Authorization": ""}, "params": {"token": "é"}},
    ):
        for (index, _, path), response in request_all_routes(clients, **options).items():
            if path == "/healthz":
                assert response.json() == {"ok": True}
            else:
                assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
                assert "needs the token" in response.text
                assert clients[index].token not in response.text

    assert read_state(clients) == before


def test_foreign_origin_or_host_gets_403_even_with_the_token(clients):
    before = read_state(clients)

    for headers in (
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null", "Accept": "text/html"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"},
        {"Host": "other.example"},
        {"Host": "127.0.0.1.other.example", "Origin": "http://127.0.0.1.other.example"},
    ):
        for (index, *_), response in request_all_routes(clients, headers=headers).items():
            assert response.status_code == 403
            assert not re.search(f"mg3|site1|{clients[index].token}", response.text)

    assert read_state(clients) == before


def test_cross_site_navigation_and_localhost_tunnel_are_allowed(site):
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document", "Authorization": ""}
    tunnel = {"Host": "localhost:8700", "Origin": "http://localhost:8700"}

    assert site.get(site.build_url("/"), headers=link).status_code == 200
    assert site.post("/v1/events/1/labels", headers=tunnel).status_code == 201


def test_token_file_is_private_and_persists_across_restarts(home):
    with serve_site(home / "sites" / "mg3") as first:
        pass
    with serve_site(home / "sites" / "mg3") as second, serve_site(home / "sites" / "mg4") as other:
        assert first.token == second.token != other.token
    assert stat.S_IMODE((home / "sites" / "mg3" / "token").stat().st_mode) == 0o600


def test_oversized_body_gets_413(site):
    response = site.post("/v1/events/1/labels", content=b" " * (MAX_REQUEST_BYTES + 1))

    assert (response.status_code, f"{MAX_REQUEST_BYTES:,}" in response.json()["error"]) == (413, True)
