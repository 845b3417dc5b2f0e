"""Mosquitto's start script, an invite's certificate, and a private CA."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from pqd_coordinator import operations
from pqd_coordinator.brokers import mosquitto
from pqd_shared.protocol.frames import OutgoingMessage, build_topic
from pqd_shared.protocol.invites import BrokerConfig
from pqd_shared.storage.paths import get_coordinator_directory
from support.brokers import connect_client, get_connection_error, start_broker
from support.live import find_free_port, find_mosquitto, wait_until
from support.machine import skip_unless


@pytest.fixture
def start_script(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    monkeypatch.setenv("RUNTIME_DIRECTORY", str(tmp_path / "run"))
    operations.write_broker_config(
        get_coordinator_directory(), tmp_path / "the broker", ["127.0.0.1"], find_free_port()
    )
    return tmp_path / "the broker" / mosquitto.START_SCRIPT


def test_start_script_enforces_rules_that_only_the_broker_can_read(process_group, start_script, tmp_path):
    find_mosquitto()
    broker = process_group.start("mosquitto", "sh", start_script)
    wait_until(lambda: " running" in broker.log.read_text())
    invite = operations.create_invite(get_coordinator_directory(), "one")
    own_topic, other_topic = (build_topic(invite.federation, "up", site) for site in ("one", "two"))

    with (
        connect_client(mosquitto.get_coordinator_broker(get_coordinator_directory(), None), "#") as (
            _,
            get_messages,
        ),
        connect_client(invite.broker, None) as (client, _),
    ):
        for name in other_topic, own_topic:
            client.publish_if_connected(OutgoingMessage(name, b"x"))
        assert [message.topic for message in wait_until(get_messages)] == [own_topic]

    rules, process = (tmp_path / "run/acl").stat(), Path(f"/proc/{broker.popen.pid}").stat()
    assert (rules.st_mode & 0o777, rules.st_uid, rules.st_gid) == (0o600, process.st_uid, process.st_gid)
    assert not start_script.with_name("acl").stat().st_mode & 0o007
    assert "Future versions" not in broker.log.read_text()


def test_start_script_loads_the_acl_plugin_where_it_is_installed(start_script, tmp_path, monkeypatch):
    for name, content in ("sbin/mosquitto", '#!/bin/sh\ncat "$2"'), ("lib/mosquitto_acl_file.so", ""):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(content)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "sbin"), prepend=os.pathsep)

    lines = subprocess.check_output(["sh", start_script], text=True).splitlines()

    assert [line for line in lines if "acl" in line.replace(str(tmp_path), "")] == [
        f"plugin {tmp_path}/sbin/../lib/mosquitto_acl_file.so",
        f"plugin_opt_acl_file {tmp_path}/run/acl",
    ]


def test_withdrawing_an_invite_revokes_its_certificate_and_no_other(process_group, start_script):
    enrolled, withdrawn = (
        operations.create_invite(get_coordinator_directory(), "mg3").broker for _ in range(2)
    )

    assert operations.withdraw_invite(get_coordinator_directory(), "mg3")

    start_broker(process_group, start_script.with_name(mosquitto.CONFIG))
    assert get_connection_error(enrolled) is None
    assert "certificate" in get_connection_error(withdrawn)


def test_ca_without_key_usage_is_accepted_and_chain_and_name_are_still_verified(process_group, tmp_path):
    skip_unless(shutil.which("openssl"), "OpenSSL is not installed")
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for command in (
        f"req -x509 {new_key} -subj /CN=ca -keyout ca.key -out ca.crt",
        f"req -x509 {new_key} -subj /CN=ca -keyout other.key -out other.crt",
        f"req {new_key} -subj /CN=localhost -keyout server.key -out server.csr",
        "x509 -req -in server.csr -CA ca.crt -CAkey ca.key -CAcreateserial -out server.crt",
    ):
        subprocess.run(["openssl", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    port, config = find_free_port(), tmp_path / "private.conf"
    config.write_text(
        f"user root\nlistener {port} 127.0.0.1\nallow_anonymous true\n"
        f"certfile {tmp_path}/server.crt\nkeyfile {tmp_path}/server.key\n"
    )
    start_broker(process_group, config)

    def get_error(host, ca_file):
        return get_connection_error(
            BrokerConfig(host=host, port=port, tls=True, ca=(tmp_path / ca_file).read_text())
        )

    assert get_error("localhost", "ca.crt") is None
    assert "not trusted" in get_error("localhost", "other.crt")
    assert "another name" in get_error("127.0.0.1", "ca.crt")
