import pytest

from pqd_coordinator import operations
from pqd_coordinator.rounds import registry
from pqd_coordinator.storage.origins import ModelOrigin, OriginKind
from pqd_coordinator.storage.queries import HistoryQueries
from pqd_shared.errors import InputError
from pqd_shared.protocol.keys import Identity
from pqd_shared.protocol.messages import Join
from support.federation import (
    capture_messages,
    copy_state,
    encode_site_message,
    get_accepted_sites,
    restart_coordinator,
    restore_state,
    run_until_idle,
    run_until_waiting_for,
)


@pytest.fixture
def harness(make_harness):
    return make_harness(("mg1",), rounds=3)


def wait_for_error(harness, site):
    harness.run_until(lambda: site.state_machine.error, 20)
    return site.state_machine.error


def wait_for_join(harness, site):
    return harness.run_until(lambda: site.state_machine.manifest and site.state_machine.global_model, 20)


def test_local_site_joins_without_rejections(harness):
    assert wait_for_join(harness, harness.sites["mg1"])
    assert harness.service.rejection_log.total == 0


def test_invite_works_without_a_restart(harness):
    assert wait_for_join(harness, harness.add_site("far", operations.create_invite(harness.directory, "far")))


def test_invite_binds_to_the_first_key(harness):
    invite = operations.create_invite(harness.directory, "far")
    first = harness.add_site("far", invite)
    second = harness.add_site("far", invite)

    assert "enrolled with another key" in wait_for_error(harness, second)
    restart_coordinator(harness)
    assert harness.coordinator.registry.members["far"].signing_key == first.identity.signing_key


def test_join_is_idempotent(harness):
    site = harness.add_site("far", operations.create_invite(harness.directory, "far"))
    capture_messages(harness, "manifest", "far", lose=True)
    harness.run(3)
    harness.message_filter = lambda _: True

    assert wait_for_join(harness, site)
    assert harness.service.rejection_log.total == 0


def test_expired_invite_is_reported(harness):
    site = harness.add_site("far", operations.create_invite(harness.directory, "far", hours=-1))

    assert wait_for_error(harness, site).startswith("The invite for far has expired. Ask for a new invite")


def test_invite_is_valid_only_for_its_site_name(harness):
    site = harness.add_site("other", operations.create_invite(harness.directory, "far"))

    assert "does not know site other" in wait_for_error(harness, site)


def test_member_cannot_enrol_another_key(harness):
    wait_for_join(harness, harness.sites["mg1"])

    harness.deliver(encode_site_message(harness, "mg1", Join(signing_key=Identity.generate().signing_key)))

    assert (
        harness.coordinator.registry.members["mg1"].signing_key == harness.sites["mg1"].identity.signing_key
    )


def test_new_invite_replaces_the_device_and_rejects_the_old_key(harness):
    old = harness.sites["mg1"]
    wait_for_join(harness, old)

    assert wait_for_join(harness, harness.add_site("mg1", operations.create_invite(harness.directory, "mg1")))
    harness.sites["mg1"] = old
    harness.start_site("mg1")
    assert "enrolled with another key" in wait_for_error(harness, old)


def test_site_limit_rejects_joins_until_a_revocation(harness, monkeypatch):
    monkeypatch.setattr(registry, "MAX_SITES", 1)
    site = harness.add_site("mg2")
    assert "at its limit of 1 sites" in wait_for_error(harness, site)

    operations.revoke_site(harness.directory, "mg1")

    assert wait_for_join(harness, site)


def test_revocation_drops_the_update_from_the_open_round(make_harness):
    harness = make_harness()
    run_until_waiting_for(harness)
    assert "mg1" in harness.coordinator.round.updates

    operations.revoke_site(harness.directory, "mg1")

    assert sorted(harness.run_next_round().verdicts) == ["mg2", "mg3"]
    assert "was revoked" in wait_for_error(harness, harness.sites["mg1"])


def test_revoked_site_needs_a_new_invite(harness):
    site = harness.sites["mg1"]
    wait_for_join(harness, site)
    operations.revoke_site(harness.directory, "mg1")
    harness.start_site("mg1")
    assert "was revoked" in wait_for_error(harness, site)

    site.invite = operations.create_invite(harness.directory, "mg1")
    harness.start_site("mg1")

    assert get_accepted_sites(harness.run_next_round()) == ["mg1"]
    assert site.state_machine.error is None


def test_site_missing_from_restored_state_gets_the_reason(make_harness, tmp_path):
    harness = make_harness(("mg1",))
    harness.run(0)
    copy = copy_state(harness, tmp_path / "copy")
    site = harness.add_site("far", operations.create_invite(harness.directory, "far"))
    harness.run_next_round()

    restore_state(harness, copy)

    assert "restored from an earlier backup. Ask for a new invite" in wait_for_error(harness, site)


def test_new_epoch_voids_unused_invites_and_accepts_repeated_joins(make_harness):
    harness = make_harness(())
    member = harness.add_site("far", operations.create_invite(harness.directory, "far"))
    unused = operations.create_invite(harness.directory, "late")
    assert wait_for_join(harness, member)
    with harness.store.transaction():
        harness.store.begin_epoch(1, ModelOrigin(OriginKind.BACKUP))
    harness.stop_coordinator()
    harness.run(60)
    joins = capture_messages(harness, "join", "far")

    harness.start_coordinator()

    assert get_accepted_sites(harness.run_next_round()) == ["far"]
    assert joins and harness.service.rejection_log.total == 0
    assert "Ask for a new invite" in wait_for_error(harness, harness.add_site("late", unused))
    assert "another key" in wait_for_error(harness, harness.add_site("far", member.invite))


def test_local_site_missing_from_restored_state_enrols_again(make_harness, tmp_path):
    harness = make_harness(())
    copy = copy_state(harness, tmp_path / "copy")
    harness.add_site("mg1")
    harness.run_next_round()

    restore_state(harness, copy)

    assert get_accepted_sites(harness.run_next_round()) == ["mg1"]


def test_enrolled_site_without_a_model_survives_a_new_epoch(harness):
    site = harness.add_site("far", operations.create_invite(harness.directory, "far"))
    harness.run_until(lambda: "far" in harness.coordinator.registry.members)
    with harness.store.transaction():
        harness.store.begin_epoch(1, ModelOrigin(OriginKind.BACKUP))  # It voids the invites.
    harness.message_queue.clear()
    restart_coordinator(harness)
    harness.start_site("far")

    assert wait_for_join(harness, site)


def test_site_invited_during_downtime_gets_a_heartbeat_request(make_harness):
    harness = make_harness(("mg1",))
    run_until_idle(harness)
    harness.stop_coordinator()
    site = harness.add_site("far", operations.create_invite(harness.directory, "far"))
    harness.run(1100, step_s=10)

    harness.start_coordinator()

    assert wait_for_join(harness, site)


def test_invite_is_consumed_by_an_enrolled_device(harness):
    site = harness.sites["mg1"]
    wait_for_join(harness, site)
    site.invite = operations.create_invite(harness.directory, "mg1")
    lost_joins = capture_messages(harness, "join", lose=True)
    harness.start_site("mg1")
    assert harness.run_until(lambda: lost_joins)
    harness.message_filter = lambda _: True
    assert harness.run_until(lambda: harness.coordinator.registry.invites["mg1"].used_by)

    assert "another key" in wait_for_error(harness, harness.add_site("mg1", site.invite))
    assert harness.coordinator.registry.members["mg1"].signing_key == site.identity.signing_key


def test_withdrawing_a_replacement_invite_leaves_the_enrolled_site_working(harness):
    wait_for_join(harness, harness.sites["mg1"])
    invite = operations.create_invite(harness.directory, "mg1")

    operations.withdraw_invite(harness.directory, "mg1")

    assert get_accepted_sites(harness.run_next_round()) == ["mg1"]
    assert "another key" in wait_for_error(harness, harness.add_site("mg1", invite))
    with pytest.raises(InputError, match="no unused invite"):
        operations.withdraw_invite(harness.directory, "mg1")


@pytest.mark.parametrize(("is_new_device", "expected_standing"), [(True, "used"), (False, "accused")])
def test_evidence_is_cleared_for_a_new_device_and_kept_for_the_enrolled_one(
    make_harness, is_new_device, expected_standing
):
    harness = make_harness(defense="sentry")
    suspects = {name: {"suspicion": 9, "reason": "It poisoned the model."} for name in ("mg3", "absent")}
    harness.run(0)
    harness.store.try_put(**{"memory of sentry": {"suspects": suspects}})
    assert harness.run_next_round().verdicts["mg3"].standing == "accused"

    if is_new_device:
        operations.revoke_site(harness.directory, "mg3")
        harness.add_site("mg3", operations.create_invite(harness.directory, "mg3"))
    else:
        harness.sites["mg3"].invite = operations.create_invite(harness.directory, "mg3")
        harness.start_site("mg3")
    assert harness.run_until(lambda: len(harness.rounds) > 1 and "mg3" in harness.rounds[-1].verdicts)

    assert harness.coordinator.registry.invites["mg3"].used_by
    assert harness.rounds[-1].verdicts["mg3"].standing == expected_standing
    assert "absent" in harness.store.load_aggregator_state("sentry").memory["suspects"]
    with HistoryQueries(harness.directory) as queries:
        assert [row["site"] for row in queries.list_accused_sites()] == ([] if is_new_device else ["mg3"])
