"""The state of a running agent that its pages and its API read."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from starlette.requests import Request

from pqd_agent.learning.model_selection import ModelSelector
from pqd_agent.monitor.thresholds import Thresholds
from pqd_agent.reports.event_query import parse_event_filter
from pqd_agent.runner import MonitorStatus
from pqd_agent.status import AgentStatus, get_site_status
from pqd_agent.storage.events import EventFilter
from pqd_agent.storage.monitor_database import MonitorDatabase
from pqd_agent.storage.site_store import SiteStore
from pqd_shared.model.classifier import Classifier


@dataclass(frozen=True)
class RunningSite:
    """Each request opens its own database connections, so it shares no lock with the monitor."""

    directory: Path
    model_selector: ModelSelector
    monitor: MonitorStatus
    get_agent_status: Callable[[], AgentStatus]

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def classifier(self) -> Classifier:
        return self.model_selector.get_classifier()

    def open_database(self) -> MonitorDatabase:
        return MonitorDatabase(self.directory)

    def open_store(self) -> SiteStore:
        return SiteStore(self.directory)

    def get_thresholds(self, database: MonitorDatabase) -> Thresholds:
        """Return the thresholds in force, or with no source those that detected the stored events."""
        return self.monitor.thresholds if self.monitor.source else database.get_thresholds()

    def get_status(self) -> dict[str, Any]:
        """Return the JSON of `/v1/status`: the stored status, updated with the live values."""
        status = get_site_status(self.directory) | self.get_agent_status().to_json()
        live = {"monitor": status.get("monitor", {}) | self.monitor.to_json()} if self.monitor.source else {}
        return status | live


def parse_request_filter(request: Request, database: MonitorDatabase) -> EventFilter:
    query = request.query_params
    kinds = ",".join(filter(None, query.getlist("kind")))
    return parse_event_filter({**query, "kind": kinds}, database.get_timezone())
