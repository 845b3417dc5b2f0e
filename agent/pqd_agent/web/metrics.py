"""The agent's Prometheus metrics."""

from collections import Counter

from prometheus_client import Metric

from pqd_agent.alarms.silences import list_silences
from pqd_agent.federation.status import FederationState
from pqd_agent.storage.events import EventFilter
from pqd_agent.web.running_site import RunningSite
from pqd_shared.events import EventKind
from pqd_shared.web.metrics import build_metric


def collect_site_metrics(site: RunningSite) -> list[Metric]:
    return [*_collect_supply(site), *_collect_events(site), *_collect_alarms(site), *_collect_learning(site)]


def _collect_supply(site: RunningSite) -> list[Metric]:
    monitor, snapshots = site.monitor, site.monitor.get_snapshots()
    is_up = monitor.state in ("listening", "watching") if monitor.source else None
    rms_pu = {
        (str(circuit), phase): value
        for circuit, snapshot in snapshots.items()
        for phase, value in zip(snapshot.phases, snapshot.rms_pu, strict=True)
    }
    frequency_hz = {(str(circuit),): snapshot.frequency_hz for circuit, snapshot in snapshots.items()}
    return [
        build_metric("pqd_source_up", "1 while samples arrive, or a directory is watched.", is_up),
        build_metric("pqd_storing", "0 while events cannot be written to disk.", monitor.storing),
        build_metric("pqd_clipped_samples_total", "Samples at the ADC's limit.", monitor.clipped_samples),
        build_metric("pqd_rms_pu", "One-cycle RMS over nominal.", rms_pu, ["circuit", "phase"]),
        build_metric("pqd_frequency_hertz", "The fundamental's frequency.", frequency_hz, ["circuit"]),
    ]


def _collect_events(site: RunningSite) -> list[Metric]:
    with site.open_database() as database, site.open_store() as store:
        rows = database.statistics.count_by_kind(EventFilter())
        silenced = {silence.kind: 1 for silence in list_silences(store) if silence.circuit is None}
    snapshots = site.monitor.get_snapshots().values()
    open_counts = Counter(event.kind for snapshot in snapshots for event in snapshot.open_events)
    outside_counts = {row.kind: row.outside_itic for row in rows}
    metrics: list[tuple[str, str, dict[str, int]]] = [
        ("pqd_events_total", "Stored events.", {row.kind: row.events for row in rows}),
        ("pqd_events_outside_itic_total", "Events outside ITIC.", outside_counts),
        ("pqd_events_open", "Events in progress.", open_counts),
        ("pqd_silenced", "1 while the kind's alarms are silenced.", silenced),
    ]
    # Every kind starts at 0, so that Prometheus sees its first event as an increase.
    return [
        build_metric(name, help_text, {(kind.value,): values.get(kind, 0) for kind in EventKind}, ["kind"])
        for name, help_text, values in metrics
    ]


def _collect_alarms(site: RunningSite) -> list[Metric]:
    if not (alarms := site.get_agent_status().alarms):
        return []
    return [
        build_metric("pqd_alarm_broker_up", "0 while alarms cannot be sent.", not alarms.error),
        build_metric("pqd_alarms_queued", "Alarms that wait for the broker.", alarms.queued_count),
        build_metric("pqd_alarms_dropped_total", "Alarms dropped from a full queue.", alarms.dropped_count),
    ]


def _collect_learning(site: RunningSite) -> list[Metric]:
    client, model = site.get_agent_status().client, site.model_selector.in_use.model
    label_names = "site", "version", "network", "fine_tuned"
    info = {(site.name, model.version, model.network, str(model.fine_tuned).lower()): 1}
    state, error = (client.state, client.error) if client else (FederationState.STANDALONE, None)
    is_member = state not in (FederationState.STANDALONE, FederationState.LEFT)
    is_joined = state == FederationState.JOINED if is_member else None
    window_count = client.corrected_window_count if client else None
    month_bytes = site.get_status().get("bytes_this_month")
    return [
        build_metric("pqd_model_info", "The model in use.", info, label_names),
        build_metric("pqd_federation_up", "1 while the coordinator responds, if there is one.", is_joined),
        build_metric("pqd_learning_paused", "1 while an error stops training.", bool(error)),
        build_metric("pqd_corrected_windows", "Windows that the operator labelled.", window_count),
        build_metric("pqd_month_bytes", "This month's traffic, as last saved.", month_bytes),
    ]
