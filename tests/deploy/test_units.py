"""The files in deploy/, and the watchdog that the units rely on."""

import ast
import re
import shutil
import socket
import subprocess
import sys
import threading
import tomllib
from contextlib import suppress
from functools import partial
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from pqd_agent import service
from pqd_agent.liveness import LivenessMonitor
from pqd_agent.settings import StartSettings
from pqd_agent.signal_options import SignalOptions
from pqd_agent.sources.items import SampleBatch, SourceTimeout
from pqd_agent.sources.registry import ConfiguredSource
from support.live import find_mosquitto, wait_until
from support.machine import ROOT, skip_unless

UNITS = ROOT / "deploy" / "systemd"


@pytest.fixture
def systemd(monkeypatch):
    """The socket on which systemd would receive sd_notify messages."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("")
        monkeypatch.setenv("NOTIFY_SOCKET", "@" + listener.getsockname()[1:].decode())
        monkeypatch.setenv("WATCHDOG_USEC", "400000")
        listener.settimeout(60)
        yield listener


def substitute_install_path(text):
    return text.replace("/opt/pqd/bin", str(Path(sys.executable).parent))


@pytest.mark.parametrize("unit", ["pqd-coordinator.service", "pqd-agent@.service"])
def test_unit_command_notifies_readiness_and_watchdog_and_exits_cleanly(process_group, systemd, unit):
    command = re.search("^ExecStart=(.*)", substitute_install_path((UNITS / unit).read_text()), re.MULTILINE)[
        1
    ]
    process = process_group.start("service", *command.replace("%i", "mg3").split())

    assert [systemd.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
    assert process.stop() == 0


def test_watchdog_notifications_stop_when_monitor_hangs(systemd, monkeypatch):
    monkeypatch.setattr(service, "LivenessMonitor", partial(LivenessMonitor, stuck_s=0.2))
    stop, hung = threading.Event(), threading.Event()
    arguments = (
        "mg3",
        StartSettings(source="demo", stall_seconds=0.1),
        stop,
        print,
        lambda _: (hung.set(), stop.wait()),
    )
    thread = threading.Thread(target=service.run_agent, args=arguments)
    thread.start()
    try:
        while not hung.is_set() and thread.is_alive():
            systemd.settimeout(1)
            with suppress(TimeoutError):
                systemd.recv(99)
        with pytest.raises(TimeoutError):
            for _ in range(30):
                systemd.recv(99)
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()


def test_liveness_has_no_deadline_after_source_timeout():
    def consume_item(item):
        liveness = LivenessMonitor(stuck_s=0.01)
        source = ConfiguredSource("pipe", SignalOptions(stall_seconds=0.1), lambda _: iter([item]))
        list(liveness.wrap_source(source).read_items(threading.Event()))
        return liveness

    after_timeout, after_samples = consume_item(SourceTimeout(0)), consume_item(SampleBatch(0, None))

    wait_until(lambda: not after_samples.is_alive)  # Its deadline is the later of the two.

    assert after_timeout.is_alive


def test_onnxruntime_writes_no_telemetry(tmp_path):
    environment = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}

    subprocess.run([sys.executable, "-c", "import pqd_shared.model.classifier"], env=environment, check=True)

    assert list(tmp_path.iterdir()) == []


def test_systemd_verifies_units_and_their_security_score(tmp_path):
    skip_unless(shutil.which("systemd-analyze") and find_mosquitto(), "systemd is not installed")
    for unit in UNITS.iterdir():
        (tmp_path / unit.name).write_text(substitute_install_path(unit.read_text()))
    analyze = partial(subprocess.run, capture_output=True, text=True, check=True)

    assert "pqd" not in analyze(["systemd-analyze", "verify", *tmp_path.iterdir()]).stderr
    for name in "pqd-agent@", "pqd-coordinator", "pqd-broker":
        analyze(
            ["systemd-analyze", "security", "--offline=true", "--threshold=20", tmp_path / f"{name}.service"]
        )


def test_declared_dependencies_equal_imported_distributions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    sources = [
        path for package in ("agent", "coordinator", "shared") for path in (ROOT / package).rglob("*.py")
    ]
    nodes = (node for path in sources for node in ast.walk(ast.parse(path.read_text())))
    imported = set()
    for node in nodes:
        imported |= {alias.name for alias in node.names} if isinstance(node, ast.Import) else set()
        imported |= {node.module} if isinstance(node, ast.ImportFrom) else set()
    modules = {name.partition(".")[0] for name in imported if not name.startswith("pqd_")}
    providers = packages_distributions()

    actual = {providers[module][0].lower().replace("_", "-") for module in modules - sys.stdlib_module_names}

    # `make lint` checks that these three are imported only by code that the plain install never runs.
    expected = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"]}
    assert actual - {"torch", "onnx", "onnxscript"} == expected
