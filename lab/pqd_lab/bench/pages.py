"""Page latency on large databases, and the effect of page requests on the monitor. Linux only."""

import json
import os
import resource
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from pqd_lab.bench.timing import time_interleaved
from pqd_lab.testing.database_fixtures import fill_fleet, fill_site
from pqd_lab.testing.process_group import Process, ProcessGroup, build_module_command
from pqd_lab.testing.service_processes import (
    build_pipe_options,
    get_cpu_time_s,
    get_memory_mb,
    wait_until,
    write_small_dataset,
)
from pqd_shared.synthesis.stream.simulator import VoltageSimulator

_REPEATS = 5
_CLIENT_COUNT = 4
_BLOCK_S = 0.02
_SITE = "busy"
_SITE_PATHS = (
    *("/", "/live", "/events", "/events?kind=sag&phase=B&since=7d", "/events?page={last_page}"),
    *("/events?phase=A", "/events?since=30d"),
    *("/events/{captured}", "/trends", "/trends?since=30d", "/labels", "/metrics"),
    *("/v1/status", "/v1/events", "/v1/events?itic=outside", "/v1/events/{captured}", "/v1/trends"),
)
_DOWNLOADS = ("/report?since=30d", "/v1/events.csv?since=7d")
_COORDINATOR_PATHS = (
    *("/", "/?page=20&upto=500", "/sites", "/sites/site1", "/models", "/timeline", "/timeline?kind=swell"),
    *("/metrics", "/v1/status", "/v1/rounds", "/v1/accused", "/v1/versions", "/v1/events"),
)
_LISTINGS = (
    ("pqd_agent", "status", "--site", _SITE),
    ("pqd_agent", "events", "--site", _SITE),
    ("pqd_coordinator", "status"),
    ("pqd_coordinator", "versions"),
)


@dataclass(frozen=True)
class Timing:
    name: str
    wall_ms: float  # The median.
    cpu_ms: float  # The mean, over all threads of the serving process.


@dataclass(frozen=True)
class LoadResult:
    requests: int
    samples: int
    samples_lost: int
    gaps: int
    peak_mb: float


class SimulatedAdc:
    """Writes to a pipe in real time, as an ADC does. Samples are lost if the pipe is full."""

    def __init__(self, pipe: int) -> None:
        self.samples = self.lost = 0
        self._pipe = pipe
        os.set_blocking(pipe, False)

    def run(self, stop: threading.Event) -> None:
        supply, start_s = VoltageSimulator(), time.monotonic()
        for block in supply.iter_blocks(round(_BLOCK_S * supply.rate_hz)):
            self.samples += len(block)
            if stop.wait(start_s + self.samples / supply.rate_hz - time.monotonic()):
                return
            try:
                os.write(self._pipe, block.astype("<f4").tobytes())  # Below PIPE_BUF, so the write is atomic.
            except BlockingIOError:
                self.lost += len(block)


def measure_site(
    group: ProcessGroup, events: int, load_s: float, rounds: int, repeats: int = _REPEATS
) -> tuple[list[Timing], LoadResult]:
    """Time each page while the monitor runs. Then train for `rounds`, and request pages for `load_s`."""
    fill_site(group.home / "sites" / _SITE, events)
    paths = [path.format(captured=events + 1, last_page=max(events // 25, 1)) for path in _SITE_PATHS]
    with (
        _run_monitoring_agent(group) as (agent, url, adc),
        ProcessGroup(group.directory) as coordinator_group,
    ):
        timings = [_time_page(agent, url, path, "site", repeats) for path in paths]
        if rounds:
            coordinator = coordinator_group.start_coordinator("--defense", "median")
            for _ in range(rounds):
                coordinator.read_line("round", 600)
        with ThreadPoolExecutor(_CLIENT_COUNT) as executor:
            request_pages = partial(_request_pages, url, [*paths, *_DOWNLOADS], time.monotonic() + load_s)
            requests = sum(executor.map(request_pages, range(_CLIENT_COUNT)))
        gaps = {e["id"] for e in agent.list_lines("event") if e["kind"] == "gap" and e["start_s"] > 0}
        peak_mb = get_memory_mb(agent, peak=True)
        return timings, LoadResult(requests, adc.samples, adc.lost, len(gaps), peak_mb)


@contextmanager
def _run_monitoring_agent(group: ProcessGroup) -> Iterator[tuple[Process, str, SimulatedAdc]]:
    options = *build_pipe_options(VoltageSimulator()), "--data", write_small_dataset(group, 60)
    agent = group.start_agent(_SITE, *options, stdin=subprocess.PIPE)
    url, stop = agent.read_line("listening")["url"], threading.Event()
    assert agent.popen.stdin
    wait_until(lambda: json.loads(fetch_page(url, "/v1/status")).get("monitor"), "the monitor to start")
    adc = SimulatedAdc(agent.popen.stdin.fileno())
    adc_thread = threading.Thread(target=adc.run, args=(stop,))
    adc_thread.start()
    try:
        wait_until(lambda: json.loads(fetch_page(url, "/v1/live"))["circuits"], "the first cycles")
        yield agent, url, adc
    finally:
        stop.set()
        adc_thread.join()
        agent.stop()
        with suppress(BrokenPipeError):
            agent.popen.stdin.close()


def _request_pages(url: str, paths: list[str], until_s: float, client_index: int) -> int:
    """Request pages until `until_s`, and at least this client's part of `paths`. Return the count."""
    requests = 0
    while requests * _CLIENT_COUNT < len(paths) or time.monotonic() < until_s:
        fetch_page(url, paths[(client_index + requests * _CLIENT_COUNT) % len(paths)])
        requests += 1
    return requests


def measure_fleet(group: ProcessGroup, sites: int, rounds: int, events: int) -> list[Timing]:
    shutil.rmtree(group.home / "coordinator", ignore_errors=True)  # Left by `measure_site`.
    fill_fleet(group.home / "coordinator", sites, rounds, events)
    coordinator = group.start_coordinator()
    url = coordinator.read_line("listening")["url"]
    wait_until(lambda: json.loads(fetch_page(url, "/v1/status"))["state"] != "starting", "the coordinator")
    timings = [_time_page(coordinator, url, path, "fleet") for path in _COORDINATOR_PATHS]
    coordinator.stop()
    return timings


def measure_listings(home: Path) -> Iterator[Timing]:
    """Time each of `_LISTINGS` from process start to exit."""
    environment = os.environ | {"PQD_HOME": str(home)}
    for module, *arguments in _LISTINGS:
        command = [*build_module_command(module), *arguments]
        name = f"{module.replace('_', '-')} {arguments[0]}"
        run = partial(subprocess.run, command, env=environment, capture_output=True, check=True)
        yield _time_calls(name, run, lambda: sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), _REPEATS)


def fetch_page(url: str, path: str) -> bytes:
    """Request `path` from the service whose printed URL, with its token, is `url`."""
    origin, _, token = url.partition("/?token=")
    request = Request(origin + path, headers={"Authorization": f"Bearer {token}"})
    with _OPENER.open(request, timeout=60) as response:
        return bytes(response.read())


_OPENER = build_opener(ProxyHandler({}))


def _time_page(server: Process, url: str, path: str, service: str, repeats: int = _REPEATS) -> Timing:
    get_cpu_s = partial(get_cpu_time_s, server)
    return _time_calls(f"{service} {path}", partial(fetch_page, url, path), get_cpu_s, repeats)


def _time_calls(name: str, call: Callable[[], object], get_cpu_s: Callable[[], float], count: int) -> Timing:
    start_cpu_s = get_cpu_s()
    (wall_ms,) = time_interleaved(count, 1e-3, (name, call), warm_ups=0)
    return Timing(name, wall_ms.median, (get_cpu_s() - start_cpu_s) / count * 1e3)
