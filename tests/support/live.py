"""Ports, polling and Mosquitto, for tests that run the commands as processes."""

import shutil
import socket
import time

from support.machine import skip_unless


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout_s=60):
    """Poll `condition` and return its first truthy result. Fail after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_s} s"
        time.sleep(0.05)
    return value


def find_mosquitto():
    program = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")
    skip_unless(program, "Mosquitto is not installed")
    return program


def start_mosquitto(process_group, port):
    """Start a broker with anonymous access on loopback `port`, and return its URL."""
    config = process_group.directory / "mosquitto.conf"
    config.write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\n")
    broker = process_group.start("mosquitto", find_mosquitto(), "-c", config)
    wait_until(lambda: "running" in broker.log.read_text())
    return f"mqtt://127.0.0.1:{port}"
