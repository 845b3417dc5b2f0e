"""The federation's status, as `pqd-coordinator status --json` and `/v1/status` return it."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pqd_coordinator.states import CoordinatorState, SiteState
from pqd_coordinator.storage.queries import HistoryQueries, Row
from pqd_coordinator.storage.schema import DATABASE
from pqd_shared.errors import NotFoundError
from pqd_shared.formatting import format_count, format_iso_time, format_timestamp
from pqd_shared.storage.paths import is_locked

_SUMMARY_TEMPLATES = {
    CoordinatorState.STOPPED: "stopped: start it with `pqd-coordinator serve`",
    CoordinatorState.STARTING: "starting",
    CoordinatorState.WAITING: "waiting: {ready} can train, and a round needs {min_sites}. "
    "Start sites with `pqd-agent start --site NAME --data DIR`",
    CoordinatorState.TRAINING: "training: round {round}, answered by {answered} of {participants}",
    CoordinatorState.STALLED: "stalled: {answered} of {roster}, need {quorum}. "
    "Reconnect the offline sites, or `pqd-coordinator revoke` those that are decommissioned",
    CoordinatorState.IDLE: "idle: new labels or a new site will start more rounds",
    CoordinatorState.FINISHED: "finished: all the requested rounds are complete",
}


def describe_activity(activity: Mapping[str, Any]) -> str:
    """Format the `activity` that `CoordinatorService.save_status` stores as one line."""
    if activity["state"] == CoordinatorState.WAITING and activity["ready"] >= activity["min_sites"]:
        return "waiting: enough sites can train, and a round is about to open"
    if next_run_at := activity.get("next_run_at"):
        cause = "new data will" if activity["has_new_data"] else "new labels or a new site can"
        start = format_timestamp(next_run_at)
        return f"idle: {cause} start more rounds from {start}, when `--interval` has passed"
    participants = format_count(activity.get("roster") or 0, "site")
    return _SUMMARY_TEMPLATES[activity["state"]].format(**activity, participants=participants)


def get_federation_status(directory: Path) -> Row:
    activity: Row = {"state": CoordinatorState.STOPPED}
    if not (directory / DATABASE).exists():
        return activity | {"summary": describe_activity(activity), "model": None, "rounds": 0, "sites": []}
    is_running = is_locked(directory)
    with HistoryQueries(directory) as queries:
        if is_running:
            activity = queries.get("activity", {"state": CoordinatorState.STARTING})
        model = queries.get_newest_model()
        return activity | {
            "summary": describe_activity(activity),
            "url": queries.get("url") if is_running else None,
            "model": model and model["version"],
            "network": model and model["network"],
            "origin": model and model["origin"],
            "rounds": queries.get("schedule", {}).get("stored", 0),
            "sites": [_build_site_status(row, is_running) for row in queries.list_sites()],
        }


def require_site(status: Row, name: str) -> Row:
    for site in status["sites"]:
        if site["name"] == name:
            return dict(site)
    raise NotFoundError(f"No site named {name[:40]!r} is enrolled. See `pqd-coordinator status`.")


def sort_by_priority(sites: Iterable[Row]) -> list[Row]:
    """Return the accused members first, then sites in the order of `SiteState`."""
    ranks = {state: rank for rank, state in enumerate(SiteState)}

    def get_sort_key(site: Row) -> tuple[bool, int]:
        return site["standing"] != "accused" or site["state"] == SiteState.REVOKED, ranks[site["state"]]

    return sorted(sites, key=get_sort_key)


def _build_site_status(row: Row, is_running: bool) -> Row:
    report = json.loads(row["report"] or "{}")  # `SiteStatus.to_json`, whose module is slow to import.
    state = SiteState.ONLINE if is_running and row["online"] else SiteState.OFFLINE
    if row["revoked"]:
        state = SiteState.REVOKED
    elif report.get("has_left"):
        state = SiteState.LEFT
    elif not report.get("compatible", True):
        state = SiteState.UPGRADE_NEEDED
    newest_model = report.get("holds") and "{}.{}".format(*report["holds"])
    return {
        "name": row["name"],
        "state": state,
        "has_data": bool(report.get("offer")),
        "model": report.get("in_use") or newest_model,
        "newest_model": newest_model,
        "enrolled_after_round": row["enrolled_after_round"],
        "last_seen": row["seen_at"] and format_iso_time(row["seen_at"]),
        "shares_events": report.get("shares_events", False),
        "note": report.get("note", ""),
        "round": row["round"],
        "standing": row["standing"],
        "reason": row["reason"],
    }
