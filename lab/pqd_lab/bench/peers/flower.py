"""Runs Flower's processes on loopback, with telemetry and update checks off."""

import json
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from pqd_lab.testing.process_group import Process, ProcessGroup, build_module_command
from pqd_lab.testing.service_processes import LOOPBACK, wait_until
from pqd_shared.arrays import Vector
from pqd_shared.errors import PqdError
from pqd_shared.protocol.transfer import from_bytes

OFFLINE = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
_TIMEOUT_S = 60  # For one site and one round, with a margin for a loaded machine.
_APP = """\
from pqd_lab.bench.peers import flower_app

client = flower_app.client
server = flower_app.server
"""
_PROJECT = """\
[project]
name = "pqd-peer"
version = "1.0.0"
description = "The product's training, run by Flower"
license = "Apache-2.0"
dependencies = []

[tool.flwr.app]
publisher = "pqd"

[tool.flwr.app.components]
serverapp = "app:server"
clientapp = "app:client"

[tool.flwr.app.config]
sites = {sites}
rounds = {rounds}
out = {out}
"""


def run_deployment(group: ProcessGroup, directories: Sequence[Path], rounds: int) -> Vector:
    """A SuperLink with its state in memory, a SuperNode for each site, and `flwr run`. No TLS."""
    port, *node_ports = _find_free_ports(len(directories) + 1)
    address, app, weights_path = f"{LOOPBACK}:{port}", group.directory / "app", group.directory / "weights"
    app.mkdir()
    (app / "app.py").write_text(_APP)
    project = _PROJECT.format(sites=len(directories), rounds=rounds, out=json.dumps(str(weights_path)))
    (app / "pyproject.toml").write_text(project)
    group.home.mkdir()
    (group.home / "config.toml").write_text(
        f'[superlink]\ndefault = "bench"\n[superlink.bench]\naddress = "{address}"\ninsecure = true\n'
    )
    listen_options = "--insecure", "--host", LOOPBACK, "--port"
    no_install = "--disable-runtime-dependency-installation"
    _start_process(group, "superlink", "flower-superlink", *listen_options, port, no_install)
    _wait_for_port(port)
    for directory, node_port in zip(directories, node_ports, strict=True):
        node = "--superlink", address, "--node-config", f"data={json.dumps(str(directory))}"
        _start_process(group, directory.name, "flower-supernode", *listen_options, node_port, *node)
    _start_process(group, "run", "flwr", "run", app, "bench").wait_for_exit(_TIMEOUT_S * len(directories))
    return _wait_for_weights(group, weights_path, directories, rounds)


def run_legacy(backend: str, group: ProcessGroup, directories: Sequence[Path], rounds: int) -> Vector:
    """`backend` is what the clients train with: `torch`, or `onnxruntime` on our gradient graphs."""
    (port,), weights_path = _find_free_ports(1), group.directory / "weights"
    module, address = build_module_command("pqd_lab.bench.peers.flower_legacy"), f"{LOOPBACK}:{port}"
    _start_process(group, "server", *module, "server", address, rounds, len(directories), weights_path)
    _wait_for_port(port)
    for directory in directories:
        arguments = "client", address, rounds, directory
        _start_process(group, directory.name, f"PQD_PEER_BACKEND={backend}", *module, *arguments)
    return _wait_for_weights(group, weights_path, directories, rounds)


def _start_process(group: ProcessGroup, name: str, *command: object) -> Process:
    """Start `command` with this interpreter's directory on PATH, where Flower looks up its commands."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    settings = OFFLINE | {"FLWR_HOME": str(group.home), "PATH": path, "OMP_NUM_THREADS": "1"}
    return group.start(name, "env", *(f"{key}={value}" for key, value in settings.items()), *command)


def _wait_for_weights(
    group: ProcessGroup, weights_path: Path, directories: Sequence[Path], rounds: int
) -> Vector:
    def is_finished() -> bool:
        for process in group.processes:
            if process.popen.poll():
                process.wait_for_exit()  # Raises, with its log.
        return weights_path.exists()

    wait_until(is_finished, "Flower to finish", _TIMEOUT_S * len(directories) * (rounds + 1))
    counter_path = directories[0].parent / "trained"
    actual = len(counter_path.read_text()) if counter_path.exists() else 0
    if actual != (expected := len(directories) * rounds):
        raise PqdError(f"Flower's sites trained {actual} times, expected {expected}. Run it again.")
    return from_bytes(weights_path.read_bytes())


def _find_free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def _wait_for_port(port: int) -> None:
    def is_listening() -> bool:
        with socket.socket() as connection:
            return connection.connect_ex((LOOPBACK, port)) == 0

    wait_until(is_listening, "Flower's server to listen")
