"""When rounds open and close, and when training runs start."""

import gc
import weakref

import numpy as np
import pytest

from pqd_agent.federation.state_machine import DatasetInfo
from pqd_coordinator import operations
from pqd_coordinator.rounds.schedule import FIRST_RUN_ROUNDS, LATER_RUN_ROUNDS
from pqd_coordinator.status import describe_activity
from pqd_coordinator.storage import store
from pqd_lab.testing.stub_client import generate_stub_update
from support.federation import (
    capture_messages,
    clear_message_filter,
    decode_body,
    get_accepted_sites,
    matches_message,
    run_until_idle,
    run_until_waiting_for,
)

ALL_SITES = ["mg1", "mg2", "mg3"]
HOUR_S = 3600


def test_round_requires_min_sites_with_data(make_harness):
    harness = make_harness(("mg1", "mg2"), min_sites=3)
    harness.add_site("watcher").dataset_info = DatasetInfo()
    assert harness.run_next_round(30) is None
    assert describe_activity(harness.store.get("activity")).startswith(
        "waiting: 2 can train, and a round needs 3"
    )

    harness.add_site("mg3")
    harness.run(0)

    assert describe_activity(harness.store.get("activity")).endswith("a round is about to open")
    assert get_accepted_sites(harness.run_next_round()) == ALL_SITES


def test_sites_started_together_share_the_first_round(make_harness):
    harness = make_harness(("mg1",))
    for name in "mg2", "mg3":
        harness.run(1)
        harness.add_site(name)

    assert get_accepted_sites(harness.run_next_round()) == ALL_SITES


def test_round_publishes_base_plus_merged_update(make_harness):
    harness = make_harness(rounds=1)
    base = harness.store.load_model().weights
    for site, step in zip(harness.sites.values(), (0.25, 0.5, 2), strict=True):
        site.train = lambda task, step=step: np.full(len(task.base), step)

    assert harness.run_until(lambda: harness.coordinator.is_done(harness.now_s), 5)

    for site in harness.sites.values():
        np.testing.assert_array_equal(site.state_machine.global_model.weights, base + np.float32(0.5))


def test_silent_site_delays_the_round_until_the_deadline(make_harness):
    harness = make_harness()
    harness.sites["mg3"].train = lambda _: None

    assert get_accepted_sites(harness.run_next_round(200)) == ["mg1", "mg2"]
    assert harness.store.db.execute("SELECT seconds FROM rounds").fetchone()[0] == 100


def test_offline_site_does_not_halt_the_run(make_harness):
    harness = make_harness(rounds=4)
    harness.run_next_round()
    harness.stop_site("mg3")

    assert harness.run_until(lambda: harness.coordinator.is_done(harness.now_s), 45)
    assert [get_accepted_sites(result) for result in harness.rounds[1:]] == [["mg1", "mg2"]] * 3


def test_round_without_a_quorum_stalls_until_a_site_returns(make_harness):
    harness = make_harness(("mg1", "mg2", "mg3", "mg4"))
    harness.run_next_round()
    for name in "mg3", "mg4":
        harness.stop_site(name)
    assert harness.run_next_round(250) is None
    assert describe_activity(harness.store.get("activity")).startswith("stalled: 2 of 4, need 3.")

    harness.start_site("mg3")

    assert get_accepted_sites(harness.run_next_round(5)) == ALL_SITES
    assert harness.sites["mg1"].trainings == 2  # Its update was kept.


def test_revoking_offline_sites_ends_a_stall(make_harness):
    harness = make_harness(("mg1", "mg2"))
    harness.run_next_round()
    harness.stop_site("mg2")
    harness.run(150)

    operations.revoke_site(harness.directory, "mg2")

    assert get_accepted_sites(harness.run_next_round(2)) == ["mg1"]


def test_absent_sites_do_not_give_a_minority_the_median(make_harness):
    harness = make_harness([f"mg{number}" for number in range(5)])
    base = harness.store.load_model().weights
    steps = (5, 5, 0, None, None)
    for site, step in zip(harness.sites.values(), steps, strict=True):
        site.train = lambda task, step=step: None if step is None else np.full(len(task.base), step)

    np.testing.assert_array_equal(harness.run_next_round(200).weights, base)


def test_site_without_data_is_dropped_from_the_round(make_harness):
    harness = make_harness()
    harness.sites["mg3"].train = lambda _: None
    harness.run(3)

    harness.sites["mg3"].dataset_info = DatasetInfo()

    assert get_accepted_sites(harness.run_next_round(5)) == ["mg1", "mg2"]


def test_rejected_candidate_leaves_the_base_unchanged(make_harness):
    harness = make_harness(("mg1",), gated=True)
    harness.sites["mg1"].train = lambda task: -task.base

    refused = harness.run_next_round()
    assert "on generated windows" in refused.refusal
    assert (harness.coordinator.round.number, harness.coordinator.round.base) == (2, (1, 0))

    harness.sites["mg1"].train = generate_stub_update
    assert harness.run_next_round().refusal is None
    assert harness.store.get_newest_version() == (1, 1)


def test_only_missing_update_chunks_are_resent(make_harness):
    harness = make_harness()
    chunks = run_until_waiting_for(harness)
    for chunk in chunks[:2] + chunks[4:]:
        harness.deliver(chunk)
    resent = capture_messages(harness, "update", "mg3")

    assert get_accepted_sites(harness.run_next_round(5)) == ALL_SITES
    assert resent == chunks[2:4]


def test_only_missing_model_chunks_are_fetched_again(make_harness):
    harness = make_harness(("mg1",), min_sites=2)
    harness.message_filter = lambda message: (
        not (matches_message(message, "model") and decode_body(message)["index"] == 3)
    )
    harness.run(0)
    clear_message_filter(harness)
    fetched = capture_messages(harness, "model")

    assert harness.run_until(lambda: harness.sites["mg1"].state_machine.global_model, 5)
    assert [decode_body(message)["index"] for message in fetched] == [3]


def test_rounds_complete_with_a_third_of_messages_lost(make_harness):
    harness, rng = make_harness(rounds=3, deadline_s=300), np.random.default_rng(0)
    harness.message_filter = lambda _: rng.random() > 1 / 3

    assert harness.run_until(lambda: len(harness.rounds) == 3, 900)


@pytest.fixture
def converged(make_harness):
    harness = make_harness()
    run_until_idle(harness)
    harness.run(5)
    assert len(harness.rounds) == FIRST_RUN_ROUNDS
    return harness


def count_runs(harness, hours):
    round_count = len(harness.rounds)
    harness.run(hours * HOUR_S, step_s=5)
    return (len(harness.rounds) - round_count) / LATER_RUN_ROUNDS


def test_new_data_starts_one_run_per_interval(converged):
    assert count_runs(converged, 2) == 0
    converged.sites["mg1"].dataset_info = DatasetInfo("more", 100)
    assert count_runs(converged, 0.1) == 1

    converged.sites["mg1"].dataset_info = DatasetInfo("yet more", 100)

    assert count_runs(converged, 0.8) == 0
    assert count_runs(converged, 2) == 1


@pytest.mark.parametrize("stays_online", [True, False])
def test_new_silent_site_starts_only_one_run(converged, stays_online):
    converged.add_site("new").train = lambda _: None
    converged.run(1)
    if not stays_online:
        converged.stop_site("new")

    assert count_runs(converged, 3) == 1


def test_data_of_an_offline_site_starts_a_run_when_it_returns(converged):
    converged.sites["mg1"].dataset_info = DatasetInfo("more", 100)
    converged.run_until(lambda: converged.coordinator.round)
    converged.stop_site("mg1")
    assert count_runs(converged, 2) == 1

    converged.start_site("mg1")

    assert count_runs(converged, 0.1) == 1


def test_idle_site_that_missed_the_manifest_gets_a_heartbeat_request(converged):
    converged.sites["mg1"].dataset_info = DatasetInfo("more", 100)
    lost = capture_messages(converged, "manifest", "mg3", lose=True)
    converged.run_until(lambda: lost)
    clear_message_filter(converged)

    assert get_accepted_sites(converged.run_next_round()) == ALL_SITES


def test_updates_are_released_after_their_round(make_harness):
    harness = make_harness()
    run_until_waiting_for(harness)
    update = weakref.ref(harness.coordinator.round.updates["mg1"].update)
    assert update() is not None

    assert harness.run_next_round()
    gc.collect()

    assert update() is None


def test_models_and_verdicts_are_pruned_to_their_limits(make_harness, monkeypatch):
    harness = make_harness(("mg1",), rounds=50)
    model_bytes = len(harness.coordinator.model.content)
    monkeypatch.setattr(store, "COORDINATOR_MODEL_BYTES", 55 * model_bytes)
    monkeypatch.setattr(store, "VERDICT_ROUNDS", 10)

    harness.run_until(lambda: harness.coordinator.is_done(harness.now_s))

    assert len(list(harness.store.files.directory.iterdir())) == 5  # 50 more fit before the next pruning.
    assert harness.store.db.execute("SELECT min(round) FROM verdicts").fetchone()[0] == 41
    assert harness.store.load_model().version == (1, 50)


def test_stalled_round_keeps_the_update_of_a_site_that_can_no_longer_train(make_harness):
    harness = make_harness(("mg1", "mg2", "mg3", "mg4"))
    for name in "mg2", "mg3", "mg4":
        harness.sites[name].train = lambda _: None
    assert harness.run_until(lambda: harness.coordinator.round and harness.coordinator.round.updates, 10)

    harness.sites["mg1"].dataset_info = DatasetInfo()
    assert harness.run_next_round(250) is None

    assert harness.coordinator.round.stalled
    assert list(harness.coordinator.round.updates) == ["mg1"]
