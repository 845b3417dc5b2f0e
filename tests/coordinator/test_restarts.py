"""Crashes, storage errors, rollbacks, outdated state and upgrades."""

import errno
import sqlite3
from dataclasses import replace

import numpy as np
import pytest

from pqd_agent.federation import state_machine as site_module
from pqd_coordinator import bootstrap, operations
from pqd_coordinator.rounds.schedule import Schedule
from pqd_coordinator.storage.store import CoordinatorStore
from pqd_shared.errors import InputError, PqdError
from pqd_shared.model.classes import CLASSES
from pqd_shared.model.registry import Network, load_network
from pqd_shared.protocol.frames import RejectedMessage, sign_body
from pqd_shared.protocol.keys import KEY_FILE, SIGNATURE_BYTES
from pqd_shared.storage import weight_files
from support.federation import (
    capture_messages,
    copy_state,
    deliver_to_coordinator,
    deliver_to_site,
    get_accepted_sites,
    restart_coordinator,
    restore_state,
    run_until_waiting_for,
)

ALL_SITES = ["mg1", "mg2", "mg3"]


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def raise_read_error(*_):
    error = sqlite3.OperationalError("disk I/O error")
    error.sqlite_errorname = "SQLITE_IOERR_READ"
    raise error


def load_changed_network(name):
    return replace(load_network(name), fingerprint="new " + name)


def test_coordinator_crash_mid_round_needs_no_retraining(make_harness):
    harness = make_harness()
    published = harness.run_next_round().weights
    run_until_waiting_for(harness)

    restart_coordinator(harness)

    np.testing.assert_array_equal(harness.coordinator.model.weights, published)
    result = harness.run_next_round(10)
    assert (result.round, get_accepted_sites(result)) == (2, ALL_SITES)
    assert [site.trainings for site in harness.sites.values()] == [2, 2, 2]


def test_round_limit_counts_across_restarts(make_harness):
    harness = make_harness(rounds=3)
    harness.run_next_round()
    harness.run_next_round()

    restart_coordinator(harness)
    harness.run(30)

    assert [result.round for result in harness.rounds] == [1, 2, 3]
    assert harness.coordinator.is_done(harness.now_s)


def test_last_model_is_served_for_one_deadline(make_harness):
    harness = make_harness(rounds=1)
    harness.run_next_round()
    capture_messages(harness, "model", "mg3", lose=True)

    assert not harness.run_until(lambda: harness.coordinator.is_done(harness.now_s), 99)
    assert harness.run_until(lambda: harness.coordinator.is_done(harness.now_s), 3)


def test_restarted_site_resends_the_same_update(make_harness):
    harness = make_harness()
    first = run_until_waiting_for(harness)
    resent = capture_messages(harness, "update", "mg3")

    harness.start_site("mg3")

    assert get_accepted_sites(harness.run_next_round(0)) == ALL_SITES
    assert resent == first
    assert get_accepted_sites(harness.run_next_round(0)) == ALL_SITES


def test_restored_site_recovers_its_heartbeat_counter(make_harness):
    harness = make_harness()
    harness.start_site("mg3", counter=5000)
    harness.run_next_round()

    harness.start_site("mg3", counter=0)

    assert get_accepted_sites(harness.run_next_round(5)) == ALL_SITES


def test_full_disk_pauses_rounds_and_publishes_nothing(make_harness, monkeypatch, caplog):
    harness = make_harness()
    with monkeypatch.context() as patch:
        patch.setattr(weight_files, "write_atomically", raise_disk_full)
        assert harness.run_next_round(60) is None

    assert caplog.text.count("Rounds are paused") == 1
    assert "No space" in harness.store.get("activity")["disk_problem"]
    assert {site.state_machine.manifest.release.version for site in harness.sites.values()} == {(1, 0)}
    assert get_accepted_sites(harness.run_next_round(6)) == ALL_SITES
    assert [site.trainings for site in harness.sites.values()] == [1, 1, 1]


@pytest.mark.parametrize(
    "read", ["has_external_changes", "load_registry", "load_aggregator_state", "load_model"]
)
def test_read_error_pauses_rounds_and_loses_no_revocation(make_harness, monkeypatch, caplog, read):
    harness = make_harness()
    run_until_waiting_for(harness)
    operations.revoke_site(harness.directory, "mg1")
    with monkeypatch.context() as patch:
        patch.setattr(CoordinatorStore, read, raise_read_error)
        assert harness.run_next_round(30) is None

    assert caplog.text.count("Rounds are paused") == 1
    assert "disk I/O error" in harness.service.storage_error
    result = harness.run_next_round(6)
    assert (result.round, sorted(result.verdicts)) == (1, ["mg2", "mg3"])
    assert harness.service.storage_error is None


def test_rollback_is_distributed_as_a_new_version(make_harness):
    harness = make_harness()
    expected_weights = harness.run_next_round().weights
    harness.run_next_round()
    run_until_waiting_for(harness)

    version = operations.rollback_model(harness.directory, "1.1")

    assert version == (1, 3)
    assert harness.run_until(
        lambda: all(s.state_machine.global_model.release.version == version for s in harness.sites.values())
    )
    np.testing.assert_array_equal(harness.sites["mg3"].state_machine.global_model.weights, expected_weights)
    assert (harness.coordinator.round.number, harness.coordinator.round.base) == (3, version)
    assert get_accepted_sites(harness.run_next_round()) == ALL_SITES


def test_outdated_state_begins_an_epoch_before_publishing(make_harness, tmp_path):
    harness = make_harness()
    harness.run_next_round()
    copy = copy_state(harness, tmp_path / "copy")
    harness.run_next_round()
    run_until_waiting_for(harness)

    restore_state(harness, copy)

    assert get_accepted_sites(harness.run_next_round()) == ALL_SITES
    epoch, counter = harness.store.get_newest_version()
    assert (epoch > 1, counter) == (True, 1)
    assert harness.store.db.execute("SELECT max(counter) FROM models WHERE epoch = 1").fetchone()[0] == 1


def test_outdated_state_publishes_nothing_until_its_epoch_is_stored(make_harness, tmp_path, monkeypatch):
    harness = make_harness(("mg1", "mg2", "mg3", "ahead"))
    run_until_waiting_for(harness)
    copy = copy_state(harness, tmp_path / "copy")
    for name in ALL_SITES:
        capture_messages(harness, "model", name, lose=True)
    harness.run_until(lambda: harness.sites["ahead"].state_machine.global_model.release.version == (1, 1))
    monkeypatch.setattr(CoordinatorStore, "begin_epoch", raise_disk_full)

    restore_state(harness, copy)
    harness.run(5)
    harness.stop_site("ahead")

    assert harness.run_next_round(300) is None


def test_missing_key_with_existing_state_is_an_error(make_harness):
    harness = make_harness()
    (harness.directory / KEY_FILE).unlink()

    with pytest.raises(PqdError, match="Restore it from a backup"):
        CoordinatorStore(harness.directory)


def test_changed_network_restarts_training_as_sites_upgrade(make_harness, monkeypatch, caplog):
    harness = make_harness(min_sites=2)
    harness.run_next_round()
    run_until_waiting_for(harness)
    monkeypatch.setattr(bootstrap, "load_network", load_changed_network)

    restart_coordinator(harness)

    assert "starts again from its new weights" in caplog.text
    np.testing.assert_array_equal(
        harness.coordinator.model.weights, load_network("compact").load_pretrained_weights()
    )
    assert harness.run_next_round(30) is None
    assert all("Upgrade needed" in site.state_machine.error for site in harness.sites.values())

    monkeypatch.setattr(site_module, "load_network", load_changed_network)
    for upgraded, expected in ("mg1", None), ("mg2", ["mg1", "mg2"]):
        harness.start_site(upgraded)
        result = harness.run_next_round(30)
        assert (result and get_accepted_sites(result)) == expected
    assert harness.sites["mg3"].state_machine.global_model.release.version == (1, 1)  # It keeps its model.
    assert not harness.store.load_site_statuses()["mg3"].compatible


def test_initial_options_stay_valid_after_a_network_change(home, monkeypatch):
    home.mkdir()
    monkeypatch.setattr(
        bootstrap, "create_initial_weights", lambda network, *_: network.load_pretrained_weights()
    )
    with CoordinatorStore(home) as store:
        bootstrap.load_or_initialize_model(store, "compact", from_scratch=True)
        monkeypatch.setattr(bootstrap, "load_network", load_changed_network)

        for _ in range(2):
            assert (
                bootstrap.load_or_initialize_model(store, "compact", from_scratch=True).fingerprint
                == "new compact"
            )
        assert store.get_newest_version() == (1, 1)
        with pytest.raises(InputError, match="trains compact from scratch"):
            bootstrap.load_or_initialize_model(store, "lstm", from_scratch=True)


def sign_as_protocol_2(signer, message):
    return sign_body(signer, message.topic, b"\2" + message.payload[SIGNATURE_BYTES + 1 :])


def test_protocol_mismatch_removes_the_participant_and_is_reported(make_harness):
    harness = make_harness()
    heartbeats, manifests = (
        capture_messages(harness, "hello", "mg3"),
        capture_messages(harness, "manifest", "mg3"),
    )
    harness.run_next_round()
    heartbeat = sign_as_protocol_2(harness.sites["mg3"].identity, heartbeats[0])
    reason = "upgrade needed: it speaks protocol 2, and this release speaks 1"
    assert deliver_to_coordinator(harness, heartbeat) == [RejectedMessage("mg3", reason)]
    assert "mg3" in harness.coordinator.sites.get_participants()  # It is online, so that was a replay.

    restart_coordinator(harness)
    deliver_to_coordinator(harness, heartbeat)
    harness.start_site("mg3")
    deliver_to_site(harness, sign_as_protocol_2(harness.store.identity, manifests[0]))

    assert "mg3" not in harness.coordinator.sites.get_participants()
    assert reason in harness.sites["mg3"].state_machine.error


def test_random_weights_train_at_the_from_scratch_rate_after_a_model_restart(make_harness, monkeypatch):
    harness, tasks = make_harness(("mg1",), from_scratch=True), []
    harness.run_next_round()
    for module in bootstrap, site_module:
        monkeypatch.setattr(module, "load_network", load_changed_network)
    monkeypatch.setattr(Network, "has_pretrained_weights", False)
    harness.message_queue.clear()
    restart_coordinator(harness)
    harness.sites["mg1"].train = tasks.append
    harness.start_site("mg1")

    assert harness.run_until(lambda: tasks)
    assert not harness.coordinator.model.release.trained
    assert (tasks[0].round, tasks[0].from_scratch, tasks[0].progress) == (2, True, 0)


def test_only_an_initial_run_trains_at_the_from_scratch_rate(make_harness):
    harness, tasks = make_harness(("mg1",), from_scratch=True), []
    harness.coordinator.schedule = Schedule(completed_rounds=20)
    harness.sites["mg1"].train = tasks.append

    assert harness.run_until(lambda: tasks)
    assert not tasks[0].from_scratch


def test_federation_keeps_its_network_and_model_when_the_default_network_changes(make_harness, monkeypatch):
    monkeypatch.setattr(bootstrap, "DEFAULT_NETWORK", "compact")
    harness = make_harness()
    weights = harness.run_next_round().weights
    monkeypatch.setattr(bootstrap, "DEFAULT_NETWORK", "cnn")

    restart_coordinator(harness)

    assert (harness.coordinator.model.release.network, harness.coordinator.model.version) == (
        "compact",
        (1, 1),
    )
    np.testing.assert_array_equal(harness.coordinator.model.weights, weights)
    assert get_accepted_sites(harness.run_next_round()) == ALL_SITES


def test_validation_ignores_a_best_score_from_another_validation_set(make_harness):
    harness = make_harness(("mg1",), gated=True)
    harness.store.try_put(best={"accuracy": 2.0, "recall": dict.fromkeys(CLASSES, 2.0)})

    assert harness.run_next_round().refusal is None
