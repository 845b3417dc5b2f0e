"""The status of a site: what its running agent reports, and what its database holds."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pqd_agent.alarms.silences import list_silences
from pqd_agent.alarms.status import AlarmStatus
from pqd_agent.federation.status import ClientStatus
from pqd_agent.storage.monitor_database import MonitorDatabase
from pqd_agent.storage.site_store import DATABASE, SiteStore
from pqd_shared.storage.paths import is_locked


@dataclass(frozen=True)
class MonitorSummary:
    """The fields of `runner.MonitorStatus` that change rarely enough to store."""

    source: str
    state: str  # A `runner.MonitorState`. Importing it would load the whole monitor.
    is_triggered: bool  # The source delivers recording files, not a continuous signal.
    is_storing: bool
    warnings: tuple[str, ...]

    def to_json(self) -> dict[str, object]:
        return {
            "source": self.source,
            "state": self.state,
            "triggered": self.is_triggered,
            "storing": self.is_storing,
            "notices": self.warnings,
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        warnings = tuple(fields["notices"])
        return cls(fields["source"], fields["state"], fields["triggered"], fields["storing"], warnings)


@dataclass(frozen=True)
class AgentStatus:
    """The status of a running agent. The service stores it as `activity`, for other processes to read."""

    client: ClientStatus | None = None  # None while the agent starts.
    monitor: MonitorSummary | None = None  # None without a source.
    alarms: AlarmStatus | None = None  # None while alarms are off, and without a source.

    def to_json(self) -> dict[str, Any]:
        alarms = self.alarms and self.alarms.to_json()
        monitor = self.monitor.to_json() | {"alarms": alarms} if self.monitor else {}
        return self.client.to_json() | {"monitor": monitor} if self.client else {}

    @classmethod
    def from_json(cls, fields: dict[str, Any] | None) -> Self:
        if not fields:
            return cls()
        monitor, alarms = fields["monitor"], fields["monitor"].get("alarms")
        return cls(
            ClientStatus.from_json(fields),
            MonitorSummary.from_json(monitor) if monitor else None,
            AlarmStatus.from_json(alarms) if alarms else None,
        )


def get_site_status(directory: Path) -> dict[str, Any]:
    """Return the JSON of `pqd-agent status` for the site whose state is in `directory`."""
    is_running = is_locked(directory)
    summary = (
        "starting" if is_running else f"stopped: start it with `pqd-agent start --site {directory.name}`"
    )
    status = {"site": directory.name, "running": is_running, "summary": summary}
    if not (directory / DATABASE).exists():
        return status | {"model": "shipped", "silences": []}
    with SiteStore(directory) as store, MonitorDatabase(directory) as database:
        in_use, pinned = map(store.get_model_by_role, ("in_use", "pinned"))
        return status | {
            **((is_running and store.get("activity")) or {}),
            "url": store.get("url") if is_running else None,
            "model": in_use.version if in_use else "shipped",
            "network": in_use and in_use.network,
            "fine_tuned": bool(in_use and in_use.fine_tuned),
            "pinned": pinned and pinned.version,
            "versions": [model.version for model in store.list_models()],
            "silences": [silence.to_json(database.get_timezone()) for silence in list_silences(store)],
            "bytes_this_month": store.get("bytes_by_month", {}).get(time.strftime("%Y-%m", time.gmtime()), 0),
        }
