"""The coordinator's Prometheus metrics."""

from collections import Counter
from datetime import datetime
from pathlib import Path

from prometheus_client import Metric

from pqd_coordinator.states import FORMER_MEMBER_STATES, CoordinatorState, SiteState
from pqd_coordinator.storage.queries import RECENT_ROUNDS, HistoryQueries, Row
from pqd_shared.web.metrics import build_metric


def collect_fleet_metrics(directory: Path, status: Row) -> list[Metric]:
    with HistoryQueries(directory) as queries:
        accusations = queries.list_accused_sites()
        recent = queries.list_rounds(RECENT_ROUNDS)
    accused = {(row["site"],): row["rounds"] for row in accusations if not row["revoked"]}
    states = {(state.value,): state == status["state"] for state in CoordinatorState}
    members = [site for site in status["sites"] if site["state"] not in FORMER_MEMBER_STATES]
    online = {(site["name"],): site["state"] != SiteState.OFFLINE for site in members}
    counts = Counter(site["state"] for site in status["sites"])
    site_counts = {(state.value,): counts[state] for state in SiteState}
    model = {(status["model"], status["network"]): 1} if status["model"] else {}
    return [
        build_metric("pqd_coordinator_state", "1 for the current state.", states, ["state"]),
        build_metric("pqd_broker_up", "1 while connected to the broker.", not status.get("broker_problem")),
        build_metric("pqd_rounds_paused", "1 while storage is unavailable.", bool(status["disk_problem"])),
        build_metric("pqd_sites", "Enrolled sites.", site_counts, ["state"]),
        build_metric("pqd_site_online", "1 while a site's heartbeats arrive.", online, ["site"]),
        build_metric("pqd_site_accused_rounds", f"Of the last {RECENT_ROUNDS} rounds.", accused, ["site"]),
        build_metric("pqd_rounds_total", "Stored rounds, published or not.", status["rounds"]),
        build_metric("pqd_global_model_info", "The newest model.", model, ["version", "network"]),
        *(_build_round_metrics(recent) if recent else ()),
    ]


def _build_round_metrics(recent: list[Row]) -> list[Metric]:
    last = recent[0]
    verdicts = {(standing,): last[standing] for standing in ("used", "left_out", "accused")}
    refused = next((index for index, row in enumerate(recent) if row["version"]), len(recent))
    metrics = recent[refused]["quality"] if refused < len(recent) else None
    recall = {(name,): value for name, value in metrics["recall"].items()} if metrics else {}
    closed_s = datetime.fromisoformat(last["closed_at"]).timestamp()
    return [
        build_metric("pqd_last_round_timestamp_seconds", "When the last round closed.", closed_s),
        build_metric("pqd_last_round_seconds", "The last round's duration.", last["seconds"]),
        build_metric("pqd_last_round_sites", "The last round's verdicts.", verdicts, ["standing"]),
        build_metric("pqd_rounds_refused_in_a_row", "The latest rounds that published nothing.", refused),
        build_metric("pqd_model_accuracy", "On the validation set.", metrics and metrics["accuracy"]),
        build_metric(
            "pqd_model_recall", "Of the last published round, on the validation set.", recall, ["class"]
        ),
    ]
