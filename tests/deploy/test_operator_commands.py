"""`revoke`, `rollback`, `pin`, `leave`, `backup`, `restore` and `doctor`, beside real services."""

import pytest

from pqd_agent.status import get_site_status
from pqd_coordinator import operations
from pqd_coordinator.status import get_federation_status
from pqd_coordinator.storage.store import CoordinatorStore
from pqd_shared.model.registry import load_network
from pqd_shared.protocol.versions import Version
from pqd_shared.storage.paths import get_coordinator_directory, get_site_directory
from support.live import wait_until
from support.machine import parse_json_lines, run_command


def read_status():
    return get_site_status(get_site_directory("mg3"))


def get_site_states():
    return {
        site["name"]: site["state"] for site in get_federation_status(get_coordinator_directory())["sites"]
    }


def run_json_command(name, *arguments):
    result = run_command(name, *arguments, "--json")
    assert result.returncode == 0, result.stderr
    return parse_json_lines(result.stdout)[0]


def get_failed_checks():
    result = run_command("pqd-agent", "doctor", "--site", "mg3", "--json")
    failures = {
        check["check"]: check["advice"]
        for check in parse_json_lines(result.stdout)
        if check["state"] == "failed"
    }
    assert result.returncode == bool(failures), result.stderr
    return failures


@pytest.fixture
def services(process_group):
    processes = (
        process_group.start_coordinator("--defense", "median"),
        process_group.start_agent("mg3", "--source", "demo"),
    )
    wait_until(lambda: get_site_directory("mg3").exists() and read_status()["model"] == "1.0")
    return processes


def test_rollback_reaches_unpinned_site_and_monitoring_continues_after_leave(services):
    with CoordinatorStore(get_coordinator_directory()) as store, store.transaction():
        initial_model = store.load_model()
        store.publish_model(
            load_network(initial_model.release.network), initial_model.weights * 1.0001, "a round"
        )
    wait_until(lambda: read_status()["model"] == "1.1")

    assert run_json_command("pqd-agent", "pin", "--site", "mg3")["version"] == "1.1"
    assert run_json_command("pqd-coordinator", "rollback", "1.0")["version"] == "1.2"
    wait_until(lambda: "1.2" in read_status()["versions"] and "pinned" in read_status()["note"])
    assert read_status()["model"] == "1.1"
    with CoordinatorStore(get_coordinator_directory()) as store:
        assert store.load_model().content == initial_model.content

    run_json_command("pqd-agent", "pin", "--off", "--site", "mg3")
    wait_until(lambda: read_status()["model"] == "1.2")

    run_json_command("pqd-agent", "leave", "--site", "mg3")
    wait_until(lambda: "left" in get_federation_status(get_coordinator_directory())["sites"][0]["note"])
    wait_until(lambda: read_status()["federation"] == "left")
    assert (read_status()["model"], read_status()["monitor"]["state"]) == ("1.2", "listening")


@pytest.mark.parametrize("is_coordinator_running", [True, False])
def test_leave_on_stopped_agent_reports_whether_coordinator_was_notified(services, is_coordinator_running):
    for service in services[is_coordinator_running:]:
        service.kill()

    result = run_json_command("pqd-agent", "leave", "--site", "mg3")

    assert result["coordinator_notified"] == is_coordinator_running
    wait_until(lambda: get_site_states() == {"mg3": "left" if is_coordinator_running else "offline"})


def test_revocation_is_reported_survives_restore_and_is_undone_by_invite(
    services, process_group, tmp_path, monkeypatch
):
    coordinator, agent = services
    monkeypatch.setenv("PQD_PASSPHRASE", "long enough")
    assert get_failed_checks() == {}
    run_json_command("pqd-coordinator", "backup", tmp_path / "centre.backup")
    run_json_command("pqd-agent", "backup", tmp_path / "mg3.backup", "--site", "mg3")

    run_json_command("pqd-coordinator", "revoke", "mg3")
    wait_until(lambda: read_status()["federation"] == "refused")
    assert "was revoked" in get_failed_checks()["enrolment"]

    assert run_command("pqd-coordinator", "restore", tmp_path / "centre.backup", "--replace").returncode == 1
    coordinator.stop()
    agent.stop()
    future_epoch = 4_000_000_000  # Later than the Unix time, from which a restore also derives its epoch.
    with CoordinatorStore(get_coordinator_directory()) as store, store.transaction():
        store.begin_epoch(future_epoch, "an earlier restore")
    run_json_command("pqd-coordinator", "restore", tmp_path / "centre.backup", "--replace")
    run_json_command("pqd-agent", "restore", tmp_path / "mg3.backup", "--site", "mg3", "--replace")
    assert get_site_states() == {"mg3": "revoked"}

    operations.create_invite(get_coordinator_directory(), "mg3").write(tmp_path / "mg3.invite")
    process_group.start_coordinator("--defense", "median")
    process_group.start_agent("mg3", "--join", tmp_path / "mg3.invite")
    wait_until(lambda: read_status()["model"] == str(Version(future_epoch + 2, 0)))
    wait_until(lambda: get_site_states() == {"mg3": "online"})
