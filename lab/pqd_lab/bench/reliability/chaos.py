"""Injects faults at random times into a federation of real processes, which must resume and lose no data."""

import logging
import resource
import shutil
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from pqd_agent.storage.site_store import SiteStore
from pqd_coordinator import operations
from pqd_coordinator.storage import backups
from pqd_lab.bench.reliability import instrumented
from pqd_lab.bench.reliability.measurement import Measurement
from pqd_lab.storage.site import insert_label
from pqd_lab.testing.audit import Audit, find_unstored_events
from pqd_lab.testing.process_group import Process, ProcessGroup
from pqd_lab.testing.service_processes import (
    LOOPBACK,
    Broker,
    count_updates,
    list_children,
    wait_until,
    write_small_dataset,
)
from pqd_lab.testing.tcp_proxy import TcpProxy
from pqd_shared.errors import InputError, PqdError
from pqd_shared.model.classes import CLASSES, HEALTHY
from pqd_shared.protocol.invites import BrokerConfig
from pqd_shared.storage.backups import write_backup
from pqd_shared.storage.paths import COORDINATOR
from pqd_shared.synthesis.windows import generate_ideal_windows

log = logging.getLogger(__name__)

SITES = ("mg1", "mg2", "mg3")
_BROKER = "broker"
# Each fault, with the processes that it can target.
FAULTS = {
    "kill coordinator": (COORDINATOR,),
    "kill agent": SITES,
    "kill trainer": SITES,
    "kill broker": (_BROKER,),
    "cut link": (COORDINATOR, *SITES),
    "fill disk": (COORDINATOR, *SITES),
    "jump clock": (COORDINATOR, *SITES),
    "restore backup": (COORDINATOR,),
}
_PASSPHRASE = "a bench's backup"
_CONCURRENT_FAULT_RANGE = (3, 5)  # Each targets a different process.
_FAULT_DURATION_RANGE_S = (0.5, 4.0)
_TRAINING_S = 1.0
_DEADLINE_S = 20
_RESUME_TIMEOUT_S = 180


def run_chaos(
    group: ProcessGroup, faults: int, seed: int, defense: str, only_coordinator: bool = False
) -> Measurement:
    """Inject `faults` faults. With `only_coordinator`, the sites and the broker are not targeted."""
    if not find_spec("time_machine"):
        raise InputError("This benchmark shifts clocks with time-machine. Install the `test` extra.")
    rng, fault_counts, resume_times_s = Random(seed), Counter[str](), list[float]()
    excluded = (*SITES, _BROKER) if only_coordinator else ()
    with ExitStack() as stack:
        federation = _Federation(group, rng, defense, stack)
        while fault_counts.total() < faults and not federation.audit.violations:
            count = min(rng.randint(*_CONCURRENT_FAULT_RANGE), faults - fault_counts.total())
            fault_by_target = _draw_faults(rng, fault_counts, count, excluded)
            fault_counts.update(fault_by_target.values())
            federation.inject_faults(fault_by_target)
            resume_times_s.append(federation.wait_for_resume())
            log.info("%d: %s. Resumed in %.0f s.", fault_counts.total(), fault_by_target, resume_times_s[-1])
        audit, labels = federation.audit, sum(map(len, federation.labels.values()))
        events = sum(len({line["id"] for line in federation.list_output(site, "event")}) for site in SITES)
    kinds = ", ".join(f"{name} {count}" for name, count in sorted(fault_counts.items()))
    return Measurement(
        "chaos",
        {"faults": dict(fault_counts), "median_resume_s": float(np.median(resume_times_s))}
        | {"longest_resume_s": max(resume_times_s), "versions": len(audit.digests)}
        | {"events": events, "labels": labels},
        f"{fault_counts.total()} faults ({kinds}): {len(audit.violations)} violations. "
        "A round of all sites came {median_resume_s:.0f} s after the last fault at the median, and "
        "{longest_resume_s:.0f} s at worst. Checked {versions} versions, {events} events, {labels} labels.",
        dict.fromkeys(sorted(audit.violations), True),
    )


def _draw_faults(
    rng: Random, fault_counts: Counter[str], count: int, excluded: Collection[str]
) -> dict[str, str]:
    """Return a fault for each of up to `count` processes, preferring those with the lowest `fault_counts`."""
    fault_by_target: dict[str, str] = {}
    for fault in sorted(FAULTS, key=lambda fault: fault_counts[fault] + rng.random()):
        targets = [name for name in FAULTS[fault] if name not in fault_by_target and name not in excluded]
        if targets and len(fault_by_target) < count:
            fault_by_target[rng.choice(targets)] = fault
    return fault_by_target


class _Federation:
    """Three invited sites and a coordinator, each connected to the broker through its own `TcpProxy`."""

    def __init__(self, group: ProcessGroup, rng: Random, defense: str, stack: ExitStack) -> None:
        self.audit, self.labels = Audit(), {site: set[str]() for site in SITES}
        self._group, self._rng, self._defense, self._data = group, rng, defense, write_small_dataset(group)
        self._broker = Broker(group)
        names = COORDINATOR, *SITES
        self._proxies = {name: stack.enter_context(closing(TcpProxy(self._broker.port))) for name in names}
        self._processes: dict[str, list[Process]] = {name: [] for name in self._proxies}
        self._backups: list[tuple[Path, set[str]]] = []
        self._start_process(COORDINATOR).read_line("listening")
        for site in SITES:
            broker = BrokerConfig(host=LOOPBACK, port=self._proxies[site].port)
            invite = operations.create_invite(self._get_directory(COORDINATOR), site, broker=broker)
            invite.write(group.directory / site)
            self._start_process(site)
        self.wait_for_resume()
        self._create_backup()

    def list_output(self, name: str, kind: str) -> list[dict[str, Any]]:
        return [line for process in self._processes[name] for line in process.list_lines(kind)]

    def inject_faults(self, fault_by_target: dict[str, str]) -> None:
        """Start and end each fault at a random time, and return once all have ended."""
        actions: list[tuple[float, Callable[[], object]]] = []
        injectors = {
            "kill coordinator": self._kill_service,
            "kill agent": self._kill_service,
            "kill trainer": self._kill_trainer,
            "kill broker": self._kill_broker,
            "cut link": self._disconnect_link,
            "fill disk": self._fill_disk,
            "jump clock": self._shift_clock,
            "restore backup": self._restore_backup,
        }
        for name, fault in fault_by_target.items():
            offset_s, fault_scope = self._rng.uniform(0, 2), ExitStack()
            actions.append((offset_s, partial(fault_scope.enter_context, injectors[fault](name))))
            actions.append((offset_s + self._rng.uniform(*_FAULT_DURATION_RANGE_S), fault_scope.close))
        self._add_label(self._rng.choice(SITES))
        start_s = time.monotonic()
        for offset_s, action in sorted(actions, key=lambda item: item[0]):
            time.sleep(max(start_s + offset_s - time.monotonic(), 0))
            action()

    def wait_for_resume(self) -> float:
        """Return the time until a round opened after the faults has all updates. Then run the audit."""
        start_s, coordinator = time.monotonic(), self._processes[COORDINATOR][-1]
        line_count = len(coordinator.lines)

        def has_resumed() -> bool:
            rounds = [line for line in coordinator.lines[line_count:] if line["type"] == "round"][1:]
            return any(count_updates(line) == len(SITES) and line["published"] for line in rounds)

        try:
            wait_until(has_resumed, "a round of all sites", _RESUME_TIMEOUT_S)
            waited_s = time.monotonic() - start_s
            self._run_audit()
        except PqdError as error:
            self.audit.violations.add(str(error))
            return time.monotonic() - start_s
        if self._backups and self._rng.random() < 0.1:
            self._create_backup()
        return waited_s

    def _run_audit(self) -> None:
        self._check_coordinator()
        for name, processes in self._processes.items():
            if processes[-1].popen.poll() is not None or "Traceback" in processes[-1].log.read_text():
                self.audit.violations.add(f"{name} crashed.")
        for site in SITES:
            self.audit.check_site(self._get_directory(site), self.labels[site])
            self._check_events(site)

    def _check_events(self, site: str) -> None:
        """Wait until each reported event is stored. Those reported on a full disk are written later."""
        directory, reported = self._get_directory(site), self.list_output(site, "event")
        wait_until(lambda: not find_unstored_events(directory, reported), f"{site} to store its events", 30)

    def _check_coordinator(self) -> None:
        announced = [line["round"] for line in self.list_output(COORDINATOR, "round") if line["published"]]
        self.audit.check_coordinator(self._get_directory(COORDINATOR), announced)

    def _get_directory(self, name: str) -> Path:
        return self._group.directory / f"home of {name}" / (name if name == COORDINATOR else f"sites/{name}")

    def _start_process(self, name: str) -> Process:
        options: list[object]
        if name == COORDINATOR:
            command = instrumented.build_command("pqd_coordinator", shift_clock=True)
            broker = f"mqtt://{LOOPBACK}:{self._proxies[name].port}"
            options = ["serve", "--broker", broker, "--rounds", 10**6, "--deadline", _DEADLINE_S]
            options += ["--defense", self._defense]
        else:
            command = instrumented.build_command("pqd_agent", _TRAINING_S, shift_clock=True)
            options = ["start", "--site", name, "--join", self._group.directory / name, "--data", self._data]
            options += ["--source", "demo", "--rate", 3200, "--share-events"]
        home = self._group.directory / f"home of {name}"
        self._processes[name].append(self._group.start(name, *command, *options, "--json", home=home))
        return self._processes[name][-1]

    def _add_label(self, site: str) -> None:
        """Label a window that the model already classifies correctly, so that no fine-tuning starts."""
        note = str(len(self.labels[site]))
        window = generate_ideal_windows(np.array([HEALTHY]), np.random.default_rng(0)).windows
        with SiteStore(self._get_directory(site)) as store, store.transaction():
            insert_label(store, CLASSES[HEALTHY], window, note)
        self.labels[site].add(note)

    def _create_backup(self) -> None:
        self._check_coordinator()
        path = self._group.directory / f"backup {len(self._backups)}"
        self._backups.append((path, set(self.audit.expected_versions)))
        write_backup(self._get_directory(COORDINATOR), path, _PASSPHRASE)

    @contextmanager
    def _kill_service(self, name: str) -> Iterator[None]:
        self._processes[name][-1].kill()
        yield
        self._start_process(name)

    @contextmanager
    def _kill_trainer(self, name: str) -> Iterator[None]:
        wait_until(lambda: list_children(self._processes[name][-1]), f"the trainer of {name}")
        for child in list_children(self._processes[name][-1]):
            child.kill()
        yield

    @contextmanager
    def _kill_broker(self, _: str) -> Iterator[None]:
        self._broker.process.kill()
        yield
        self._broker.start()

    @contextmanager
    def _disconnect_link(self, name: str) -> Iterator[None]:
        self._proxies[name].disconnect(silently=self._rng.random() < 0.5)
        yield
        self._proxies[name].reconnect()

    @contextmanager
    def _fill_disk(self, name: str) -> Iterator[None]:
        """Simulate a full disk: with RLIMIT_FSIZE at 0, every file write of the process fails."""
        pid = self._processes[name][-1].popen.pid
        limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, limits[1]))
        yield
        with suppress(ProcessLookupError):  # The audit reports a crash.
            resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)

    @contextmanager
    def _shift_clock(self, name: str) -> Iterator[None]:
        clock_signal = self._rng.choice((instrumented.ADVANCE_CLOCK_SIGNAL, instrumented.REWIND_CLOCK_SIGNAL))
        self._processes[name][-1].popen.send_signal(clock_signal)
        yield

    @contextmanager
    def _restore_backup(self, name: str) -> Iterator[None]:
        """Restore a random backup; with probability 0.5 into an empty directory, as on a new machine."""
        self._processes[name][-1].kill()
        self._check_coordinator()
        backup, expected_versions = self._rng.choice(self._backups)
        if self._rng.random() < 0.5:
            shutil.rmtree(self._get_directory(name))
        if replaced := backups.restore_coordinator(
            self._get_directory(name), backup, _PASSPHRASE, replace=True
        ):
            shutil.rmtree(replaced)
        self.audit.expected_versions, self._processes[name] = set(expected_versions), []
        yield
        self._start_process(name)
