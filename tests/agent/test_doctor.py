import json
import os
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import httpx
import pytest

from pqd_agent.doctor import run_checks
from pqd_agent.storage.site_store import SiteStore
from pqd_coordinator import operations
from pqd_shared.errors import InputError
from pqd_shared.storage.paths import get_coordinator_directory, get_site_directory, lock_state_directory
from support.live import find_free_port, wait_until


def get_results(**options):
    return {result.check: f"{result.state}: {result.advice}" for result in run_checks("mg3", options)}


def test_missing_site_is_reported_and_not_created(home):
    with pytest.raises(InputError, match="no site mg3 in"):
        get_results()

    assert get_results(source="demo")["source"].startswith("ok")
    assert not home.exists()


def test_each_fault_of_a_stopped_site_is_found_with_its_remedy(tmp_path, monkeypatch):
    operations.write_broker_config(
        get_coordinator_directory(), tmp_path / "broker", ["127.0.0.1"], find_free_port()
    )
    (directory := get_site_directory("mg3")).mkdir(parents=True)
    operations.create_invite(get_coordinator_directory(), "mg3", hours=-1).write(directory / "mg3.invite")
    (directory / "settings.toml").write_text(
        f"join = 'mg3.invite'\nsource = 'watch:{tmp_path}/relay'\n"
        f"alarm-topic = 'a'\nalarm-broker = '127.0.0.1:{find_free_port()}'"
    )
    (directory / "monitor.db").touch()
    os.utime(directory / "monitor.db", (0, time.time() + 86_400))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1e6))

    results = get_results()

    assert results.pop("certificate") == "ok: It names mg3, and does not expire."
    remedies = {
        "source": "Create it",
        "clock": "NTP",
        "disk": "Free some space",
        "broker": "Check that it runs",
        "enrolment": "Ask for a new one",
        "alarms": "Check that it runs",
    }
    for check, remedy in remedies.items():
        assert results[check].startswith("failed") and remedy in results[check]


def test_option_overrides_are_rejected_for_a_running_site(tmp_path):
    with (
        lock_state_directory(get_site_directory("mg3")),
        pytest.raises(InputError, match="--join cannot be tried"),
    ):
        get_results(join=tmp_path / "missing.invite")


def test_missing_key_is_reported():
    (directory := get_site_directory("mg3")).mkdir(parents=True)
    with SiteStore(directory):
        assert "identity.key is missing" in get_results()["enrolment"]


@pytest.mark.parametrize(("kind", "advice"), [("pipe", "gives no samples"), ("watch", "is missing")])
def test_unusable_source_fails_the_health_check_and_doctor(tmp_path, kind, advice):
    (directory := tmp_path / "relay").mkdir()
    source = ["-", "--rate", "4000", "--nominal", "230"] if kind == "pipe" else [f"watch:{directory}"]
    command = [sys.executable, "-m", "pqd_agent", "start", "--site", "mg3", "--json", "--source", *source]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as agent:
        try:
            url = json.loads(agent.stdout.readline())["url"].partition("?")[0]
            directory.rmdir()
            wait_until(lambda: advice in get_results()["source"])

            assert get_results()["source"].startswith("failed")
            assert httpx.get(f"{url}healthz", trust_env=False).status_code == 503
        finally:
            agent.terminate()
