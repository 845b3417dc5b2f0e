"""Synthetic database contents, at the sizes that years of operation produce."""

import time
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np

from pqd_agent.models import load_classifier
from pqd_agent.monitor.event_tracker import EventTracker, PendingEvent
from pqd_agent.monitor.events import Event
from pqd_agent.monitor.measurements.aggregation import INTERVAL_S, Trend
from pqd_agent.monitor.pipeline import Monitor
from pqd_agent.monitor.records import CoverageInterval, MonitorOutput
from pqd_agent.signals import CircuitInfo, SampleBlock
from pqd_agent.standards import PHASES
from pqd_agent.storage.monitor_writer import MonitorWriter
from pqd_coordinator.bootstrap import load_or_initialize_model
from pqd_coordinator.rounds.sessions import SiteStatus
from pqd_coordinator.storage.store import CoordinatorStore
from pqd_lab.storage.coordinator import backdate_models, insert_round, insert_sags
from pqd_shared.events import EventKind
from pqd_shared.model.classes import CLASSES
from pqd_shared.storage.paths import lock_state_directory
from pqd_shared.synthesis.stream.disturbances import iter_demo_disturbances
from pqd_shared.synthesis.stream.simulator import VoltageSimulator

_DAYS = 30
_KIND_WEIGHTS = {"sag": 0.6, "swell": 0.15, "transient": 0.15, "harmonics": 0.1}


def fill_site(directory: Path, events: int, monitored_s: float = 20) -> None:
    """Store 30 days of events and trends, then monitor `monitored_s` of demo signal for the captures."""
    rng, supply, now = np.random.default_rng(0), VoltageSimulator(), datetime.now().astimezone()
    end = now - timedelta(seconds=monitored_s)
    circuit = CircuitInfo(tuple(PHASES), supply.frequency_hz, supply.nominal_v, end - timedelta(days=_DAYS))
    with lock_state_directory(directory), MonitorWriter(directory) as store:
        tracker = EventTracker(circuit, supply.frequency_hz, store.event_ids)
        for start_s in np.sort(rng.uniform(0, _DAYS * 86_400 - 60, events)).tolist():
            tracker.open_event(pending_event := _generate_event(start_s, rng))
            tracker.close_event(pending_event)
        closed = [event for event in tracker.pop_updates() if event.is_final]
        coverage = [CoverageInterval(end - timedelta(days=_DAYS), end, False)]
        store.store_output(MonitorOutput([*closed, *_generate_trends(end, closed, rng), *coverage]))
        classifier = load_classifier()
        monitor = Monitor(replace(circuit, origin=end), lambda: classifier, ids=store.event_ids)
        volts = supply.generate_samples(monitored_s, iter_demo_disturbances(supply.seed))
        store.store_output(monitor.feed_block(SampleBlock(volts, supply.rate_hz, 0)))
        store.store_output(monitor.finish())


def _generate_event(start_s: float, rng: np.random.Generator) -> PendingEvent:
    kind_draw, amplitude_draw, duration_draw = rng.random(3).tolist()
    kind = list(_KIND_WEIGHTS)[int(np.searchsorted(np.cumsum(list(_KIND_WEIGHTS.values())), kind_draw))]
    rms_magnitudes_pu = {"sag": 0.89 - 0.85 * amplitude_draw**3, "swell": 1.11 + 0.6 * amplitude_draw**4}
    magnitude_pu = rms_magnitudes_pu.get(kind, 0.09 + amplitude_draw / 5)
    duration_s = 0.002 if kind == "transient" else 0.01 * 2000 ** (duration_draw**2)
    event = PendingEvent(
        EventKind(kind), start_s, start_s + duration_s, kind.capitalize(), magnitude_pu, {int(start_s) % 3}
    )
    if kind == "transient":
        event.peak_pu, event.overshoot_s = 1.2 + amplitude_draw, 0.002 * duration_draw
    return event


def _generate_trends(end: datetime, events: list[Event], rng: np.random.Generator) -> list[Trend]:
    count, trends = _DAYS * 86_400 // INTERVAL_S, []
    magnitudes_by_interval: list[list[float]] = [[] for _ in range(count)]
    for event in events:
        if event.kind in ("sag", "swell") and event.magnitude_pu:
            magnitudes_by_interval[int(event.start_s // INTERVAL_S)].append(event.magnitude_pu)
    for index, magnitudes_pu in enumerate(magnitudes_by_interval):
        load = float(np.sin(index * INTERVAL_S * 2 * np.pi / 86_400))
        rms, hz = 1 - 0.02 * load + rng.normal([0.008, 0, -0.008], 0.001), rng.normal(50, 0.02)
        minimum = np.minimum(rms - 0.01, min([1, *magnitudes_pu]))
        maximum = np.maximum(rms + 0.01, max([1, *magnitudes_pu]))
        thd = rng.normal(np.array([0.02, 0.024, 0.028]) + 0.006 * load, 0.0005)
        start = end - timedelta(seconds=(count - index) * INTERVAL_S)
        values_by_field = [values.round(4).tolist() for values in (minimum, rms, maximum, thd)]
        values_by_field += [0.006, hz - 0.05, hz, hz + 0.05]
        trends.append(Trend(0, index * INTERVAL_S, start, INTERVAL_S, *values_by_field))
    return trends


def fill_fleet(directory: Path, sites: int, rounds: int, events: int, accused_share: float = 0.4) -> None:
    """Store `rounds` rounds. The first `accused_share` of the sites are used, left out, then accused."""
    rng, names = np.random.default_rng(0), [f"site{number + 1}" for number in range(sites)]
    accused = set(names[: round(sites * accused_share)])
    with lock_state_directory(directory), CoordinatorStore(directory) as store:
        load_or_initialize_model(store, None, False)
        with store.transaction():
            for name in names:
                store.enrol_site(name, bytes(32))
            status = SiteStatus(dataset_revision="labels", model_version=store.get_newest_version())
            store.save_sites(dict.fromkeys(names, (status, True, 0.0)), now_s=0.0)
            backdate_models(store, 60 * (rounds + 1))
            for number in range(1, rounds + 1):
                standing = (
                    "used" if number < rounds / 2 else "left_out" if number < rounds / 2 + 2 else "accused"
                )
                honest = np.where(rng.random(sites) < 0.05, "left_out", "used").tolist()
                standings = {n: standing if n in accused else s for n, s in zip(names, honest, strict=True)}
                closed_at = time.time() - 60 * (rounds - number)
                insert_round(store, number, closed_at, standings, _generate_metrics(number, rng))
            store.put(schedule=replace(store.load_schedule(), completed_rounds=rounds).to_json())
            store.put(start={"version": "1.0", "accuracy": 0.9} if rounds else None)
            starts = np.sort(time.time() - rng.uniform(0, 86_400, events)).tolist()
            senders, magnitudes_pu = rng.choice(names, events).tolist(), rng.uniform(0.6, 0.9, events)
            insert_sags(store, zip(senders, range(events), starts, magnitudes_pu, strict=True))


def _generate_metrics(round_number: int, rng: np.random.Generator) -> dict[str, object]:
    recall = (1 - rng.uniform(0, 0.03 + 0.3 / (round_number + 1), len(CLASSES))).round(2).tolist()
    return {"accuracy": np.mean(recall), "recall": dict(zip(CLASSES, recall, strict=True))}
