"""One real site, monitoring a live source while it trains: its peak memory, and its first round's latency."""

import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from pqd_coordinator.operations import rollback_model
from pqd_lab.bench.pages import fetch_page
from pqd_lab.testing.process_group import ProcessGroup, read_peak_memory_mb
from pqd_lab.testing.service_processes import wait_until, write_small_dataset
from pqd_shared.storage.paths import COORDINATOR

_ROUND_COUNT = 5
_NEVER_FINISHING_ROUNDS = 10_000  # The trainer must still be running when its memory is read.


def measure_site_footprint(per_class: int) -> dict[str, float]:
    with TemporaryDirectory() as directory, ProcessGroup(Path(directory)) as group:
        data_directory = write_small_dataset(group, per_class)
        options = "--min-sites", 1, "--defense", "fedavg", "--rounds", _NEVER_FINISHING_ROUNDS
        (coordinator := group.start_coordinator(*options)).read_line("listening")
        launched_s = time.perf_counter()
        agent = group.start_agent("mg1", "--data", data_directory, "--source", "demo")
        agent.read_line("listening")
        startup_s = time.perf_counter() - launched_s
        first_s, *later_s = (coordinator.read_line("round")["seconds"] for _ in range(_ROUND_COUNT))
        root = psutil.Process(agent.popen.pid)
        peaks_mb = [read_peak_memory_mb(process.pid) for process in (root, *root.children(recursive=True))]
    return {
        "startup_s": startup_s,  # From the agent's launch until its page listens.
        "first_round_s": first_s,  # From the round's opening, with no trainer process, until it closes.
        "later_round_s": min(later_s),
        "peak_mb": sum(peaks_mb),  # Of each process's peak resident size, so shared libraries count twice.
        "process_count": len(peaks_mb),
    }


def measure_model_swap_s() -> float:
    """Return the longest of three delays from publishing a model until an idle site uses it, to 0.1 s."""
    with TemporaryDirectory() as directory, ProcessGroup(Path(directory)) as group:
        group.start_coordinator("--defense", "median").read_line("listening")
        url = group.start_agent("mg1").read_line("listening")["url"]

        def wait_for_model(version: str) -> float:
            start_s = time.perf_counter()
            wait_until(lambda: json.loads(fetch_page(url, "/v1/status"))["model"] == version, version)
            return time.perf_counter() - start_s

        wait_for_model("1.0")
        return max(wait_for_model(str(rollback_model(group.home / COORDINATOR, "1.0"))) for _ in range(3))
