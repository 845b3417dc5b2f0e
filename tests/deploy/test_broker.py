"""The broker that `broker-config` sets up, and an operator's own."""

import resource
import shutil
import subprocess
import threading

import pytest

from pqd_agent.status import get_site_status
from pqd_coordinator import operations
from pqd_coordinator.brokers import mosquitto
from pqd_coordinator.storage import backups
from pqd_coordinator.storage.store import CoordinatorStore
from pqd_lab.testing.process_group import build_module_command
from pqd_shared.errors import InputError
from pqd_shared.mqtt.certificates import create_authority, create_client_certificate
from pqd_shared.mqtt.options import BrokerOptions
from pqd_shared.protocol.frames import OutgoingMessage, build_topic
from pqd_shared.protocol.invites import Invite
from pqd_shared.storage.backups import write_backup
from pqd_shared.storage.paths import get_coordinator_directory, get_site_directory
from support.brokers import connect_client, get_connection_error, start_broker
from support.live import find_free_port, wait_until
from support.machine import run_command, skip_unless


@pytest.fixture
def config(tmp_path):
    operations.write_broker_config(
        get_coordinator_directory(), tmp_path / "broker", ["127.0.0.1"], find_free_port()
    )
    return tmp_path / "broker" / mosquitto.CONFIG


def issue_invite(site):
    return operations.create_invite(get_coordinator_directory(), site)


def test_site_certificate_authorizes_only_its_own_topics(process_group, config):
    start_broker(process_group, config)
    invites = {site: issue_invite(site) for site in ("mg1", "mg2")}  # Issued after the broker has started.
    federation = invites["mg1"].federation
    up, down = (
        {site: build_topic(federation, direction, site) for site in invites} for direction in ("up", "down")
    )
    coordinator_config = mosquitto.get_coordinator_broker(get_coordinator_directory(), None)
    with (  # The sites' client ids collide with the coordinator's id and with its user name.
        connect_client(coordinator_config, "#", "duplicate") as (coordinator, get_uplink),
        connect_client(invites["mg1"].broker, "#", "duplicate") as (mg1, get_mg1_downlink),
        connect_client(invites["mg2"].broker, "#", "coordinator") as (mg2, get_mg2_downlink),
    ):
        for topic in up["mg2"], down["mg2"], down["mg1"], up["mg1"]:
            mg1.publish_if_connected(OutgoingMessage(topic, b"mg1"))
        wait_until(get_uplink)
        mg2.publish_if_connected(OutgoingMessage(up["mg2"], b"mg2"))
        wait_until(lambda: len(get_uplink()) > 1)
        for topic in down["mg2"], down["mg1"]:
            coordinator.publish_if_connected(OutgoingMessage(topic, b"coordinator"))
        wait_until(lambda: get_mg1_downlink() and get_mg2_downlink())

        for get_messages, expected in [
            (get_uplink, [(up["mg1"], b"mg1"), (up["mg2"], b"mg2")]),
            (get_mg1_downlink, [(down["mg1"], b"coordinator")]),
            (get_mg2_downlink, [(down["mg2"], b"coordinator")]),
        ]:
            assert [(message.topic, message.payload) for message in get_messages()] == expected
        assert "already connected" not in (process_group.directory / "mosquitto.log").read_text()


def test_each_tls_failure_has_a_specific_message(process_group, config):
    valid, revoked, foreign = (
        issue_invite("good").broker,
        issue_invite("gone").broker,
        create_authority("foreign"),
    )
    operations.revoke_site(get_coordinator_directory(), "gone")
    operations.write_broker_config(get_coordinator_directory(), config.parent, ["127.0.0.2"], valid.port)
    start_broker(process_group, config)
    valid, revoked = (
        broker_config.model_copy(update={"host": "127.0.0.2"}) for broker_config in (valid, revoked)
    )

    def get_error(**changes):
        return get_connection_error(valid.model_copy(update=changes))

    assert get_error() is None
    assert "not trusted" in get_error(ca=foreign.certificate_pem)
    assert "Give its CA with --broker-ca" in get_error(ca=None)
    assert "another name than 127.0.2" in get_error(host="127.0.2")  # The same address, spelled as a name.
    assert "mqtts://" in get_error(tls=False)
    assert "connection refused" in get_error(port=find_free_port())
    # Under load, the broker's reset can overtake the alert that gives its reason.
    wait_until(lambda: "wants a TLS client certificate" in get_error(certificate=None))
    wait_until(
        lambda: (
            "certificate (unknown ca)"
            in get_error(certificate=create_client_certificate(foreign, "good").pem)
        )
    )
    wait_until(lambda: "certificate (certificate revoked)" in get_connection_error(revoked))


def test_replaced_device_loses_its_key_and_certificate(process_group, config, tmp_path):
    broker = start_broker(process_group, config)
    coordinator = process_group.start_coordinator("--defense", "median")
    process_group.start_agent("local")
    for device in "old", "new":
        issue_invite("mg3").write(tmp_path / f"{device}.invite")
        agent = process_group.start_agent(
            "mg3", "--join", tmp_path / f"{device}.invite", home=tmp_path / device
        )
        wait_until(lambda: get_site_status(tmp_path / device / "sites/mg3")["model"] == "1.0")  # noqa: B023
        agent.stop()
    wait_until(lambda: get_site_status(get_site_directory("local"))["model"] == "1.0")
    old, new = (Invite.read(tmp_path / f"{device}.invite").broker for device in ("old", "new"))

    process_group.start_agent("mg3", home=tmp_path / "old")
    wait_until(lambda: "another key" in get_site_status(tmp_path / "old/sites/mg3")["summary"])
    wait_until(lambda: "earlier certificate of mg3 is revoked" in coordinator.log.read_text())
    broker.stop()
    start_broker(process_group, config)

    assert "certificate" in get_connection_error(old)
    assert get_connection_error(new) is None


def test_restore_preserves_certificate_revocations(process_group, config, tmp_path):
    directory, before = get_coordinator_directory(), issue_invite("before").broker
    write_backup(directory, tmp_path / "backup", "long enough")
    after, valid = issue_invite("after").broker, issue_invite("kept").broker
    operations.revoke_site(directory, "before")

    backups.restore_coordinator(directory, tmp_path / "backup", "long enough", replace=True)
    operations.revoke_site(directory, "after")
    start_broker(process_group, config)

    assert [get_connection_error(broker_config) is None for broker_config in (before, after, valid)] == [
        False,
        False,
        True,
    ]


def test_restore_over_corrupt_state_warns_and_preserves_revocations(process_group, config, tmp_path, caplog):
    directory, before, valid = (
        get_coordinator_directory(),
        issue_invite("before").broker,
        issue_invite("kept").broker,
    )
    write_backup(directory, tmp_path / "backup", "long enough")
    after = issue_invite("after").broker
    for site in "before", "after":
        operations.revoke_site(directory, site)
    for database in directory.glob("*.db"):
        database.write_bytes(b"damage" * 999)

    backups.restore_coordinator(directory, tmp_path / "backup", "long enough", replace=True)
    operations.write_broker_config(directory, config.parent, ["127.0.0.1"])
    start_broker(process_group, config)

    assert "Revoke again" in caplog.text
    assert [get_connection_error(broker_config) is None for broker_config in (before, after, valid)] == [
        False,
        False,
        True,
    ]


def test_adding_host_name_keeps_port_and_previous_name(process_group, tmp_path):
    state_directory, directory = get_coordinator_directory(), tmp_path / "broker"
    operations.write_broker_config(state_directory, directory, ["127.0.0.2"], find_free_port())
    earlier = issue_invite("earlier").broker

    later = operations.write_broker_config(state_directory, directory, ["127.0.0.3"])
    config = directory / mosquitto.CONFIG
    config.write_text(config.read_text().replace("127.0.0.3", "127.0.0.2"))
    start_broker(process_group, config)

    assert (later.host, later.port) == ("127.0.0.3", earlier.port)
    assert get_connection_error(earlier) is None


def test_broker_files_of_another_federation_are_not_overwritten(config, tmp_path):
    before = {path: path.read_bytes() for path in config.parent.iterdir()}
    operations.write_broker_config(tmp_path / "other", tmp_path / "its broker", ["127.0.0.1"])

    for directory in tmp_path / "other", tmp_path / "new":
        with pytest.raises(InputError, match="another federation"):
            operations.write_broker_config(directory, config.parent, ["127.0.0.1"])

    assert {path: path.read_bytes() for path in config.parent.iterdir()} == before
    assert not (tmp_path / "new").exists()


def test_full_disk_delays_revocation_without_stopping_coordinator(config):
    directory, zero_limit = get_coordinator_directory(), (0, resource.RLIM_INFINITY)
    issue_invite("mg3")
    command = *build_module_command("pqd_coordinator"), "serve", "--defense", "median"
    # RLIMIT_FSIZE simulates a full disk. It does not apply to the log, which is a pipe.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as coordinator:
        (kill_timer := threading.Timer(120, coordinator.kill)).start()
        try:
            assert any("waiting" in line for line in coordinator.stderr)
            issue_invite("mg3")
            original_limit = resource.prlimit(coordinator.pid, resource.RLIMIT_FSIZE, zero_limit)
            with CoordinatorStore(directory) as store, store.transaction():
                store.enrol_site("mg3", bytes(32))

            assert any("keep their certificates for now" in line for line in coordinator.stderr)
            resource.prlimit(coordinator.pid, resource.RLIMIT_FSIZE, original_limit)
            assert any("earlier certificate of mg3 is revoked" in line for line in coordinator.stderr)
        finally:
            kill_timer.cancel()
            coordinator.terminate()


def test_coordinator_broker_password_is_in_no_invite_log_or_site(process_group, tmp_path, monkeypatch):
    skip_unless(shutil.which("mosquitto_passwd"), "Mosquitto is not installed")
    port, accounts, secret = find_free_port(), tmp_path / "accounts", "the centre's p@ss"
    accounts.write_text(f"centre:{secret}\nmg3:its own\n")
    subprocess.run(["mosquitto_passwd", "-U", accounts], check=True)
    (tmp_path / "own.conf").write_text(f"user root\nlistener {port} 127.0.0.1\npassword_file {accounts}\n")
    (tmp_path / "mg3.password").write_text("its own\n")
    start_broker(process_group, tmp_path / "own.conf")
    monkeypatch.setenv("PQD_BROKER_PASSWORD", secret)
    process_group.start_coordinator(
        "--broker", f"mqtt://centre@127.0.0.1:{port}", "--defense", "median"
    ).read_line("listening")
    invite_path = tmp_path / "mg3.invite"
    run_command(
        "pqd-coordinator", "invite", "mg3", "--out", invite_path, "--broker", f"mqtt://mg3@127.0.0.1:{port}"
    )
    assert Invite.read(invite_path).broker.password is None
    monkeypatch.delenv("PQD_BROKER_PASSWORD")

    account = "--broker", f"mqtt://mg3@127.0.0.1:{port}", "--broker-password-file", tmp_path / "mg3.password"
    run_command("pqd-coordinator", "invite", "mg3", "--out", invite_path, *account)
    process_group.start_agent("local")

    wait_until(lambda: get_site_status(get_site_directory("local"))["model"] == "1.0")
    assert get_connection_error(Invite.read(invite_path).broker) is None
    assert "not authorized" in get_connection_error(issue_invite("bare").broker)
    files_with_secret = [
        path.name for path in tmp_path.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()
    ]
    assert files_with_secret == ["broker-account.json"]


def test_operator_certificate_files_are_used_and_key_in_ca_file_is_removed(process_group, config, tmp_path):
    start_broker(process_group, config)
    issued_config = issue_invite("mg3").broker
    certificate, key_header, key = issued_config.certificate.partition("-----BEGIN PRIVATE")
    files = {
        "ca": f"Bundle é\n{issued_config.ca}{key_header}{key}",
        "certificate": certificate.strip(),
        "key": key_header + key,
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))

    broker_config = BrokerOptions(
        broker=str(issued_config), **{f"broker_{name}": tmp_path / name for name in files}
    ).to_broker_config()

    assert get_connection_error(broker_config) is None
    assert broker_config.ca == issued_config.ca


@pytest.mark.parametrize(
    "url", ["http://u:hunter2@h", "mqtt://u:hunter2@h:99999", "mqtt://u:1/hunter2@h", "u:hunter2@a..b"]
)
def test_invalid_url_error_omits_password(url):
    with pytest.raises(InputError, match="not a broker's URL") as error_info:
        BrokerOptions(broker=url).to_broker_config()

    assert "hunter2" not in str(error_info.value)


@pytest.mark.parametrize(
    "host", ["0.0.0.0", "a b", "host:8883", "mqtts://host", "a\nlistener 1", "", "1.2.3"]
)
def test_invalid_host_is_rejected_before_files_are_created(tmp_path, host):
    with pytest.raises(InputError, match="--host"):
        operations.write_broker_config(get_coordinator_directory(), tmp_path / "broker", [host])

    assert list(tmp_path.iterdir()) == []


def test_unrelated_broker_files_are_not_overwritten(tmp_path):
    (tmp_path / "mosquitto.conf").write_text("listener 1883")

    with pytest.raises(InputError, match="holds other files"):
        operations.write_broker_config(get_coordinator_directory(), tmp_path, ["localhost"])


def test_broker_directory_contains_only_broker_key(config):
    assert [path.name for path in config.parent.iterdir() if "PRIVATE" in path.read_text()] == ["broker.key"]
    assert not (config.parent / "broker.key").stat().st_mode & 0o007
    assert "PRIVATE" not in (get_coordinator_directory() / "local-invite.json").read_text()
