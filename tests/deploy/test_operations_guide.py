"""The commands of docs/guides/run-a-fleet.md and of the Compose file, on network namespaces."""

import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from pqd_coordinator.status import get_federation_status
from pqd_shared.protocol.frames import build_topic
from pqd_shared.protocol.invites import Invite
from support.live import find_mosquitto, wait_until
from support.machine import ROOT, skip_unless

GUIDE = (ROOT / "docs/guides/run-a-fleet.md").read_text()
CENTRE = "192.0.2.10"
SITES = "mg1", "mg2", "mg3"


def read_guide_commands(heading):
    return re.search(rf"```sh\n# {heading}.*?\n(.*?)\n```", GUIDE, re.DOTALL)[1].splitlines()


def run_ip(arguments):
    return subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)


class Host:
    def __init__(self, name, directory, process_group):
        self.name, self.namespace = name, f"pqd-{secrets.token_hex(4)}-{name}"
        self.directory, self.process_group = directory / name, process_group
        self.directory.mkdir()
        run_ip(f"netns add {self.namespace}")
        run_ip(f"-n {self.namespace} link set lo up")

    def start_process(self, *arguments):
        command = "ip", "netns", "exec", self.namespace, *arguments
        return self.process_group.start(
            f"{self.name}-{arguments[0]}", *command, home=self.directory / "pqd", cwd=self.directory
        )

    def run_line(self, line):
        process = self.start_process(*shlex.split(line.removesuffix("&")))
        if not line.endswith("&"):
            process.wait_for_exit()
        return process


@pytest.fixture
def host_factory(process_group, monkeypatch):
    skip_unless(os.geteuid() == 0 and shutil.which("ip"), "network namespaces need root and iproute2")
    programs = Path(sys.executable).parent, Path(find_mosquitto()).parent
    monkeypatch.setenv("PATH", os.pathsep.join([*map(str, programs), os.environ["PATH"]]))
    with tempfile.TemporaryDirectory() as directory:
        Path(directory).chmod(0o755)  # Mosquitto drops root privileges, as it does on a real machine.
        created_hosts = []

        def create_host(name):
            created_hosts.append(Host(name, Path(directory), process_group))
            return created_hosts[-1]

        yield create_host
        process_group.__exit__()
        for host in created_hosts:
            run_ip(f"netns delete {host.namespace}")


@pytest.fixture
def hosts(host_factory):
    """Each site has one veth link, to the centre."""
    centre, *sites = all_hosts = [host_factory(name) for name in ("centre", *SITES)]
    run_ip(f"-n {centre.namespace} address add {CENTRE}/32 dev lo")
    for index, site in enumerate(sites):
        run_ip(
            f"-n {centre.namespace} link add {site.name} type veth peer {site.name} netns {site.namespace}"
        )
        for host, offset in (centre, 1), (site, 2):
            run_ip(f"-n {host.namespace} address add 198.51.100.{4 * index + offset}/30 dev {site.name}")
            run_ip(f"-n {host.namespace} link set {site.name} up")
        run_ip(f"-n {site.namespace} route add default via 198.51.100.{4 * index + 1}")
    return all_hosts


def test_guide_commands_complete_round_with_three_hosts_over_mutual_tls(hosts):
    centre, *sites = hosts
    for address in CENTRE, "0.0.0.0":
        process = centre.start_process("pqd-coordinator", "serve", "--listen", f"{address}:1883")
        assert process.popen.wait(120) == 2
    assert process.log.read_text().count("loopback only") == 2

    processes = [centre.run_line(line) for line in read_guide_commands("At the control centre")]
    for site in sites:
        shutil.copy(centre.directory / f"{site.name}.invite", site.directory)
        for line in read_guide_commands("At each site"):
            site.run_line(line.replace("mg1", site.name))

    def get_status():
        return get_federation_status(centre.directory / "pqd" / "coordinator")

    wait_until(lambda: get_status()["rounds"], 300)
    assert [(site["name"], site["state"], bool(site["standing"])) for site in get_status()["sites"]] == [
        (name, "online", True) for name in SITES
    ]
    assert Path(f"/proc/{processes[1].popen.pid}").owner() == "mosquitto"

    # MQTT 5 reports a refused publish. The agent is stopped, since a certificate has one connection.
    invite, first_site = Invite.read(sites[0].directory / "mg1.invite"), sites[0]
    next(process for process in first_site.process_group.processes if "start" in process.popen.args).stop()
    (first_site.directory / "ca.pem").write_text(invite.broker.ca)
    (first_site.directory / "own.pem").write_text(invite.broker.certificate)
    publish_options = "-V", "5", "-h", CENTRE, "-p", "8883", "--cafile", "ca.pem", "-q", "1", "-m", "x", "-t"
    for site, credential, expected_log in [
        ("mg1", ("--cert", "own.pem", "--key", "own.pem"), "^$"),
        ("mg2", ("--cert", "own.pem", "--key", "own.pem"), "Not authorized"),
        ("mg1", (), "Error"),
    ]:
        writer = first_site.start_process(
            "mosquitto_pub", *credential, *publish_options, build_topic(invite.federation, "up", site)
        )
        writer.popen.wait(60)
        assert re.search(expected_log, writer.log.read_text())
        writer.log.unlink()


def test_compose_commands_start_broker_and_coordinator_as_non_root_users(host_factory):
    host = host_factory("engine")
    services = yaml.safe_load((ROOT / "deploy" / "compose.yaml").read_text())["services"]
    dockerfile = (ROOT / "deploy" / "Dockerfile").read_text()
    user = re.search(r"^USER (\d+)", dockerfile, re.MULTILINE)[1]

    def rewrite_argument(argument):
        argument = re.sub(r"\$\{PQD_HOST.*", "localhost", argument).replace("//mosquitto", "//localhost")
        return argument.replace("/var/lib", str(host.directory))

    def start_as_user(uid, arguments, *capabilities):
        identity = f"--reuid={uid}", f"--regid={uid}", "--clear-groups"
        return host.start_process("setpriv", *identity, *capabilities, *map(rewrite_argument, arguments))

    def start_in_image(arguments):  # The capability emulates a world-readable installation.
        return start_as_user(
            user, arguments, "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"
        )

    for line in re.findall(r"install -d [^\\\n]+", dockerfile):
        subprocess.run(
            [user if argument == "pqd" else rewrite_argument(argument) for argument in line.split()],
            check=True,
        )
    start_in_image(services["broker-config"]["command"]).wait_for_exit()
    start_as_user(services["mosquitto"]["user"].partition(":")[0], services["mosquitto"]["entrypoint"])
    coordinator = start_in_image(services["coordinator"]["command"])
    wait_until(lambda: "Connected to the broker at mqtts://" in coordinator.log.read_text())

    wait_until(lambda: start_in_image(services["coordinator"]["healthcheck"]["test"][1:]).popen.wait(60) == 0)
