"""The demo: a coordinator and five sites as real processes, two of them poisoning, on generated data."""

import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from pqd_agent.models import load_weights, resolve_compatible_model
from pqd_agent.storage.site_store import SiteStore
from pqd_coordinator.defenses import DEFAULT_DEFENSE
from pqd_coordinator.rounds.schedule import FIRST_RUN_ROUNDS
from pqd_lab.data import Split
from pqd_lab.results import evaluate
from pqd_lab.simulation import Scenario, simulate
from pqd_lab.testing.process_group import Process, ProcessGroup, build_module_command
from pqd_shared.arrays import Dataset
from pqd_shared.model.registry import DEFAULT_NETWORK, load_network
from pqd_shared.synthesis.windows import generate_ideal_windows, make_balanced_labels
from pqd_shared.tables.window_files import write_data_directory

SITES = ("mg1", "mg2", "mg3", "mg4", "mg5")
POISONERS = ("mg2", "mg5")
LIVE_SITE = "mg3"  # The only site with a live source.
ATTACK = "label-flip"
ROUNDS = FIRST_RUN_ROUNDS
_EVENT_COUNT = 2

Reporter = Callable[[str, Mapping[str, Any]], None]  # Called with each JSON line's type and fields.


def run_demo(report: Reporter, stay: bool = False) -> None:
    """Run the demo. With `stay`, the coordinator and the sites keep running afterwards, until Ctrl-C."""

    def log_step(text: str) -> None:
        report("step", {"text": text})

    rng = np.random.default_rng(0)
    site_data = {site: generate_ideal_windows(make_balanced_labels(60), rng) for site in SITES}
    data = Split(Dataset.join(site_data.values()), generate_ideal_windows(make_balanced_labels(200), rng))
    with tempfile.TemporaryDirectory(prefix="pqd-demo-") as directory, ProcessGroup(Path(directory)) as group:
        log_step(f"Starting a coordinator and five sites. {' and '.join(POISONERS)} poison their training.")
        coordinator = group.start_coordinator("--min-sites", len(SITES))
        agents = {site: _start_site(group, site, windows) for site, windows in site_data.items()}
        for name, process in (("coordinator", coordinator), (LIVE_SITE, agents[LIVE_SITE])):
            report("listening", {**process.read_line("listening"), "of": name})

        accusations: Counter[str] = Counter()
        for _ in range(ROUNDS):
            report("round", line := coordinator.read_line("round"))
            accusations.update(line["accused"])

        log_step(f"{LIVE_SITE} classifies a live, generated three-phase supply with the global model.")
        earlier_ids = {line["id"] for line in agents[LIVE_SITE].lines if line["type"] == "event"}
        closed_events = (
            e for e in agents[LIVE_SITE].iter_lines("event") if not e["open"] and e["id"] not in earlier_ids
        )
        for event in islice(closed_events, _EVENT_COUNT):
            report("event", event)

        defended = _evaluate_site_model(group.home / "sites" / LIVE_SITE, data.test)

        log_step("Running the same sites again, in this process, with no defense.")
        scenario = Scenario(rounds=ROUNDS, sites=len(SITES), attack=ATTACK, attackers=len(POISONERS))
        run = simulate(replace(scenario, defense="fedavg"), data, site_data, attackers=POISONERS)
        undefended = run.result["accuracy"]
        comparison = {"defense": DEFAULT_DEFENSE, "defended": defended, "undefended": undefended}
        report("comparison", comparison | {"accused": dict(sorted(accusations.items())), "rounds": ROUNDS})
        if stay:
            log_step("The pages above stay up until Ctrl-C.")
            threading.Event().wait()


def _start_site(group: ProcessGroup, site: str, windows: Dataset) -> Process:
    write_data_directory(data := group.directory / site, windows)
    if site in POISONERS:
        return group.start(site, *build_module_command("pqd_lab.poisoning_site"), site, data, ATTACK)
    return group.start_agent(site, "--data", data, *(["--source", "demo"] if site == LIVE_SITE else []))


def _evaluate_site_model(site_directory: Path, test: Dataset) -> float:
    with SiteStore(site_directory) as store:
        weights = load_weights(resolve_compatible_model(store.get_model_by_role("in_use")), store)
    return evaluate(load_network(DEFAULT_NETWORK), weights, test).accuracy
