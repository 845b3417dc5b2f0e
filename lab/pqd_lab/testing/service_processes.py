"""A broker, a small data set and resource measurements, for runs of real processes."""

import shutil
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from pqd_lab.testing.process_group import Process, ProcessGroup, read_peak_memory_mb
from pqd_shared.errors import InputError, PqdError
from pqd_shared.limits import OUTBOX_MESSAGES
from pqd_shared.synthesis.stream.simulator import VoltageSimulator
from pqd_shared.synthesis.windows import generate_windows, make_balanced_labels
from pqd_shared.tables.window_files import write_data_directory

LOOPBACK = "127.0.0.1"
_MOSQUITTO_CONFIG = f"""\
listener {{port}} {LOOPBACK}
allow_anonymous true
set_tcp_nodelay true
max_packet_size 131072
max_inflight_messages 100
max_queued_messages {OUTBOX_MESSAGES}
connection_messages false
"""


class Broker:
    """Mosquitto on loopback, with anonymous access and no persistence."""

    def __init__(self, group: ProcessGroup) -> None:
        program = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")
        if not program:
            raise InputError("This benchmark needs Mosquitto. Install the `mosquitto` package.")
        with socket.create_server((LOOPBACK, 0)) as listener:
            self.port: int = listener.getsockname()[1]
        self.url = f"mqtt://{LOOPBACK}:{self.port}"
        config = group.directory / "mosquitto.conf"
        config.write_text(_MOSQUITTO_CONFIG.format(port=self.port))
        self._start = partial(group.start, "mosquitto", program, "-c", config)
        self.start()
        wait_until(lambda: "running" in self.process.log.read_text(), "Mosquitto to start")

    def start(self) -> None:
        self.process = self._start()


def wait_until(condition: Callable[[], object], description: str, timeout_s: float = 120) -> None:
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline_s:
            raise PqdError(f"Waited {timeout_s:g} s for {description}. Give --keep DIR to read the logs.")
        time.sleep(0.1)


def build_pipe_options(supply: VoltageSimulator) -> list[object]:
    """Return the agent's options for reading `supply` from standard input."""
    options = {"source": "-", "rate": supply.rate_hz, "phases": supply.phases, "nominal": supply.nominal_v}
    return [*(f"--{name}={value}" for name, value in options.items()), "--frequency=50"]


def write_small_dataset(group: ProcessGroup, per_class: int = 5) -> Path:
    data = generate_windows(make_balanced_labels(per_class), np.random.default_rng(0))
    write_data_directory(directory := group.directory / "data", data)
    return directory


def count_updates(round_line: dict[str, Any]) -> int:
    return sum(len(round_line[standing]) for standing in ("used", "left_out", "accused"))


def get_memory_mb(process: Process, peak: bool = False) -> float:
    """Return the resident size of `process`: the current one, or with `peak` the highest so far."""
    pid = process.popen.pid
    return read_peak_memory_mb(pid) if peak else float(psutil.Process(pid).memory_info().rss / 1e6)


def get_children_memory_mb(process: Process) -> float:
    return float(sum(child.memory_info().rss for child in list_children(process)) / 1e6)


def get_cpu_time_s(process: Process) -> float:
    times = psutil.Process(process.popen.pid).cpu_times()
    return float(times.user + times.system)


def list_children(process: Process) -> list[psutil.Process]:
    return list(psutil.Process(process.popen.pid).children())


def get_directory_size_mb(directory: Path) -> float:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) / 1e6
