"""Site and coordinator state on disk, with their pages served from the test process."""

import re
from contextlib import contextmanager
from datetime import datetime, timedelta

import httpx

from pqd_agent.federation.client import FederatedClient
from pqd_agent.learning.training_data import DataSources
from pqd_agent.monitor.pipeline import Monitor
from pqd_agent.runner import MonitorStatus
from pqd_agent.signals import CircuitInfo
from pqd_agent.status import AgentStatus
from pqd_agent.storage.monitor_writer import MonitorWriter
from pqd_agent.storage.site_store import SiteStore
from pqd_agent.web import api as site_api
from pqd_coordinator.operations import create_local_invite
from pqd_coordinator.storage.store import CoordinatorStore
from pqd_coordinator.web import api as fleet_api
from pqd_shared.learning.local import run_local_training
from pqd_shared.protocol.invites import BrokerConfig
from pqd_shared.protocol.keys import Identity
from pqd_shared.storage.paths import lock_state_directory
from pqd_shared.web.server import run_http_server
from support.waves import NOMINAL_V, get_classifier, make_sine

SITE_PAGES = ("/", "/events", "/events/1", "/trends", "/labels")
FLEET_PAGES = ("/", "/sites", "/sites/site1", "/models", "/timeline")
# A sag outside the ITIC curve, and a swell and a sag within it.
THREE_EVENTS = make_sine(3, steps=[(0.5, 0.7, 0.5, "A"), (1.2, 1.3, 1.15, "B"), (2, 2.1, 0.8, "BC")])


def record_site(directory, block=THREE_EVENTS, channels=("V1", "V2", "V3"), origin=None, frequency_hz=50):
    """Store the events of `block`, timed from `origin` (default: an hour ago). Return a healthy status."""
    origin = origin or datetime.now().astimezone().replace(microsecond=0) - timedelta(hours=1)
    circuit = CircuitInfo(channels[: block.values.shape[1]], frequency_hz, NOMINAL_V, origin)
    with lock_state_directory(directory), MonitorWriter(directory) as writer:
        monitor = Monitor(circuit, get_classifier, ids=writer.event_ids)
        writer.store_output(monitor.feed_block(block))
        writer.store_output(monitor.finish())
    live = Monitor(circuit, get_classifier)
    live.feed_block(make_sine(0.2, frequency_hz=frequency_hz, phases=len(circuit.channels)))
    return MonitorStatus(source="demo", state="listening", monitors={0: live})


class Client(httpx.Client):
    """An HTTP client that sends the token of the server at `url`."""

    disk_problem = None

    def __init__(self, url, routes=(), directory=None):
        self.origin, self.token = url.split("/?token=")
        self.routes, self.directory = routes, directory
        bearer = {"Authorization": f"Bearer {self.token}"}
        # `verify=False` skips loading CA certificates, which takes longer than most of these tests.
        super().__init__(base_url=self.origin, headers=bearer, timeout=60, trust_env=False, verify=False)

    def build_url(self, path):
        return f"{self.origin}{path}{'&' if '?' in path else '?'}token={self.token}"

    def json(self, path):
        return self.get(path).raise_for_status().json()

    def get_text(self, path):
        return extract_text(self.get(path).raise_for_status().text)


def extract_text(html):
    text = re.sub(r"<(style|script)>.*?</\1>|<[^>]*>", " ", html, flags=re.DOTALL)
    return " ".join(text.replace("&nbsp;", " ").split())


@contextmanager
def serve_site(directory, monitor=None):
    monitor = monitor or MonitorStatus()
    with lock_state_directory(directory), SiteStore(directory) as store, MonitorWriter(directory) as writer:
        federated_client = FederatedClient(
            directory.name, Identity.generate(), store, DataSources(None), run_local_training, 1e9
        )
        federated_client.run_once(writer, 0)
        routes = site_api.build_routes(
            directory, federated_client.model_selector, monitor, lambda: client.status
        )
        with run_http_server(routes, None, directory) as url, Client(url, routes, directory) as client:
            client.monitor, client.status = monitor, AgentStatus(federated_client.status)
            yield client


@contextmanager
def serve_fleet(directory):
    with lock_state_directory(directory), CoordinatorStore(directory) as store:
        create_local_invite(store, BrokerConfig(host="127.0.0.1", port=1883))
        routes = fleet_api.build_routes(directory, lambda: client.disk_problem)
        with run_http_server(routes, None, directory) as url, Client(url, routes, directory) as client:
            yield client
