"""What the service does while a round is being aggregated."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from pqd_coordinator import operations
from pqd_coordinator.defenses import load_defense
from pqd_coordinator.main import PeriodicTasks
from pqd_coordinator.storage.origins import ModelOrigin, OriginKind
from pqd_lab.testing import harness as harness_module
from support.federation import capture_messages, get_accepted_sites, run_until_waiting_for

ALL_SITES = ["mg1", "mg2", "mg3"]


@pytest.fixture
def aggregating(make_harness):
    """A harness whose first round is aggregated, with the result still in the inbox."""
    harness = make_harness()
    harness.delays_results = True
    harness.run(5)
    assert harness.coordinator.round.is_complete and not harness.rounds
    return harness


def test_heartbeats_are_answered_while_the_defense_runs_on_its_thread(make_harness, monkeypatch):
    release, calls = threading.Event(), []

    def run_blocking_defense(submissions):
        calls.append(submissions)
        assert release.wait(60)
        return load_defense("median")(submissions)

    with ThreadPoolExecutor(1) as executor:
        monkeypatch.setattr(harness_module, "InlineExecutor", lambda: executor)
        monkeypatch.setattr(harness_module, "load_defense", lambda _: run_blocking_defense)
        harness = make_harness()
        harness.run(5)
        manifests = capture_messages(harness, "manifest", "mg1")
        harness.run(150)  # Past the deadline, and the timeout of a site's liveness.
        online_sites = sorted(harness.coordinator.sites.get_online_participants(harness.now_s))
        release.set()

    assert (online_sites, len(calls), harness.rounds) == (ALL_SITES, 1, [])
    assert len(manifests) > 5
    harness.service.handle_item(harness.inbox.get(0))
    assert [get_accepted_sites(result) for result in harness.rounds] == [ALL_SITES]


@pytest.mark.parametrize("delay_s", [0, 2])  # After 2 s the state machine has applied the revocation.
def test_revocation_discards_the_result(aggregating, delay_s):
    operations.revoke_site(aggregating.directory, "mg1")
    aggregating.run(delay_s)
    aggregating.delays_results = False
    aggregating.service.handle_item(aggregating.inbox.get(0))

    assert not aggregating.rounds
    assert sorted(aggregating.run_next_round().verdicts) == ["mg2", "mg3"]


@pytest.mark.parametrize("delay_s", [0, 2])
def test_rollback_discards_the_result(aggregating, delay_s):
    version = operations.rollback_model(aggregating.directory, "1.0")
    aggregating.run(delay_s)
    aggregating.delays_results = False
    aggregating.service.handle_item(aggregating.inbox.get(0))

    assert (aggregating.rounds, aggregating.store.get_newest_version()) == ([], version)
    assert aggregating.run_next_round().round == 1


def test_watchdog_is_not_notified_until_the_aggregation_finishes(aggregating):
    run_periodic_tasks = PeriodicTasks(aggregating.directory, aggregating.service, None, watchdog := Mock())

    run_periodic_tasks()
    assert not watchdog.notify_alive.called

    aggregating.service.handle_item(aggregating.inbox.get(0))
    run_periodic_tasks()
    assert watchdog.notify_alive.called


def test_result_does_not_restore_the_evidence_that_an_enrolment_cleared(make_harness):
    harness = make_harness()
    harness.store.try_put(**{"memory of median": {"trust": {"mg4": 0, "mg5": 0}}})
    harness.delays_results = True
    harness.run(5)

    harness.add_site("mg4")
    harness.run(1)
    harness.delays_results = False

    assert harness.run_next_round()
    assert harness.store.load_aggregator_state("median").memory == {"trust": {"mg5": 0}}


def test_update_that_arrives_during_aggregation_is_reported_as_late(make_harness):
    harness = make_harness()
    chunks = run_until_waiting_for(harness)
    capture_messages(harness, "update", "mg3", lose=True)
    harness.delays_results = True
    harness.run(101)

    for chunk in chunks:
        harness.deliver(chunk)
    harness.delays_results = False

    assert get_accepted_sites(harness.run_next_round()) == ["mg1", "mg2"]
    assert "had not arrived" in harness.coordinator.sites["mg3"].status.exclusion.reason


@pytest.mark.parametrize(
    ("text", "kind", "restored_version"),
    [
        ("shipped weights", OriginKind.PRETRAINED, None),
        ("random weights, after an upgrade changed cnn", OriginKind.RANDOM, None),
        ("round 7", OriginKind.ROUND, None),
        ("rollback to 1.12", OriginKind.ROLLBACK, "1.12"),
        ("a backup", OriginKind.BACKUP, None),
        ("an older copy of the state", OriginKind.OUTDATED_STATE, None),
    ],
)
def test_stored_model_origins_round_trip(text, kind, restored_version):
    origin = ModelOrigin.parse(text)

    assert (origin.kind, origin.restored_version, str(origin)) == (kind, restored_version, text)
