"""`FederatedClient` with a real database, on the simulated transport and clock of a harness."""

import errno
from dataclasses import replace
from datetime import UTC, datetime
from types import SimpleNamespace

import numpy as np
import pytest

from pqd_agent import models, operations
from pqd_agent.federation import client, quota, session
from pqd_agent.federation.leaving import notify_coordinator
from pqd_agent.federation.trainer_process import JobResult, TrainerProcess
from pqd_agent.learning import model_selection
from pqd_agent.learning.training_data import DataSources, SiteData
from pqd_agent.monitor.events import Event
from pqd_agent.monitor.records import MonitorOutput
from pqd_agent.runner import MonitorStatus
from pqd_agent.service import StatusReporter
from pqd_agent.storage.monitor_writer import MonitorWriter
from pqd_agent.storage.site_store import DATABASE, SiteStore
from pqd_coordinator.rounds import schedule
from pqd_coordinator.status import get_federation_status
from pqd_lab.testing.stub_client import generate_stub_update
from pqd_shared.limits import EVENTS_PER_HEARTBEAT, SITE_MODELS
from pqd_shared.model.registry import load_network
from pqd_shared.mqtt.inbox import Connected, Received
from pqd_shared.protocol.keys import Identity
from pqd_shared.storage import weight_files
from pqd_shared.storage.database import StorageUnavailableError
from pqd_shared.storage.paths import lock_state_directory
from pqd_shared.synthesis.windows import generate_ideal_windows, generate_windows, make_balanced_labels
from support.federation import capture_messages, decode_body, get_accepted_sites, restart_coordinator

LABELLED = generate_windows(make_balanced_labels(12), np.random.default_rng(0))


class InlineTrainerProcess(TrainerProcess):
    def start_process(self):
        pass

    def submit_job(self, job_key, job):
        self._latest_keys[type(job_key)] = job_key
        try:
            self._on_result(JobResult(job_key, job()))
        except MemoryError:
            self._on_result(JobResult(job_key, None, "the training process ended"))


class Agent:
    """Site mg3. It also stands in for its `MqttClient`."""

    connection_error = None

    def __init__(self, harness, monkeypatch):
        self.harness, self.broker = harness, harness.broker
        self.directory = harness.directory.parent / "sites/mg3"
        self.training_count, self.trainer = 0, generate_stub_update
        self.directory.mkdir(parents=True)
        clock = SimpleNamespace(monotonic=lambda: harness.now_s)
        monkeypatch.setattr(client, "time", clock)
        monkeypatch.setattr(client, "TrainerProcess", InlineTrainerProcess)
        monkeypatch.setattr(session, "time", clock)
        monkeypatch.setattr(session, "MqttClient", self.connect)

    def start(self, budget_bytes=1e9, share_events=False):
        """Start a new client. The previous one is not closed, as after a crash."""
        identity = Identity.load_or_create(self.directory, self.directory / DATABASE)
        self.store, self.monitor = SiteStore(self.directory), MonitorWriter(self.directory)
        data = DataSources(None)
        data.current = SiteData(LABELLED)
        self.client = client.FederatedClient(
            "mg3", identity, self.store, data, self.train, budget_bytes, share_events
        )
        self.reporter = StatusReporter(self.store, self.client, MonitorStatus())
        self.harness.online["mg3"] = self
        self.on_tick(0)
        return self

    def connect(self, _broker, _client, _subscription, inbox, will):
        self.inbox, self.will = inbox, will
        inbox.put(Connected())
        return self

    def train(self, task, _data):
        self.training_count += 1
        return self.trainer(task)

    def publish_if_connected(self, message):
        self.harness.publish_if_connected(message)

    def close(self):
        pass

    def receive_message(self, topic, payload, _now_s):
        self.inbox.put(Received(topic, payload))
        self.on_tick(0)

    def on_tick(self, _now_s):
        for _ in range(3):  # A message, and the jobs that it leads to.
            self.client.run_once(self.monitor, 0)
            self.reporter.update_status(None)

    @property
    def in_use(self):
        return str(self.client.model_selector.in_use.model)

    @property
    def note(self):
        """The note that the coordinator has stored."""
        self.harness.run(3)
        return self.harness.store.load_site_statuses()["mg3"].note


@pytest.fixture
def make_agent(make_harness, monkeypatch):
    def build_agent(others=(), **config):
        return Agent(make_harness(others, **config), monkeypatch)

    return build_agent


def run_until_done(harness):
    assert harness.run_until(lambda: harness.coordinator.is_done(harness.now_s))


def fill_disk(patch, function_name):
    def raise_disk_full(*_):
        raise StorageUnavailableError("database or disk is full")

    patch.setattr(session, function_name, raise_disk_full)


def test_a_site_joins_trains_and_classifies_with_each_new_model(make_agent):
    agent = make_agent(rounds=2).start()

    run_until_done(agent.harness)

    assert (agent.in_use, agent.training_count) == ("1.2", 2)
    np.testing.assert_array_equal(
        agent.client.model_selector.in_use.weights, agent.harness.coordinator.model.weights
    )


def test_worse_global_model_is_trained_from_but_not_activated(make_agent):
    agent, bases = make_agent(rounds=2), []
    agent.trainer = lambda task: bases.append(task.base) or -task.base

    run_until_done(agent.start().harness)

    assert agent.in_use == "1.0"
    assert agent.note.startswith("It keeps model 1.0 in place of 1.2: it gets")
    assert not bases[1].any()


def test_a_pinned_site_goes_on_training_and_takes_the_newest_model_when_unpinned(make_agent):
    agent = make_agent(rounds=SITE_MODELS + 5).start()
    agent.harness.run_until(lambda: agent.in_use == "1.1")
    operations.pin_model(agent.directory, "1.1")

    run_until_done(agent.harness)
    assert (agent.in_use, agent.note) == ("1.1", "It is pinned to model 1.1.")
    (status,) = get_federation_status(agent.harness.directory)["sites"]
    assert (status["model"], status["newest_model"]) == ("1.1", f"1.{SITE_MODELS + 5}")
    assert len(list(agent.store.files.directory.iterdir())) == SITE_MODELS + 1
    assert agent.start().in_use == "1.1"

    operations.unpin_model(agent.directory)
    agent.harness.run(1)
    assert agent.in_use == f"1.{SITE_MODELS + 5}"


def test_model_stored_before_a_crash_is_validated_after_restart(make_agent, monkeypatch):
    agent = make_agent(rounds=1)
    with monkeypatch.context() as patch:
        patch.setattr(model_selection.ModelSelector, "validate_candidate", lambda *_: None)
        run_until_done(agent.start().harness)
    assert agent.in_use == "shipped"

    assert agent.start().in_use == "1.1"


def test_stored_update_is_resent_after_a_crash_without_reusing_a_counter(make_agent):
    agent = make_agent().start()
    lost = capture_messages(agent.harness, "update", lose=True)
    agent.harness.run(30)
    agent.harness.message_filter = lambda _: True
    resent = capture_messages(agent.harness, "update")

    agent.start()

    assert get_accepted_sites(agent.harness.run_next_round(0)) == ["mg3"]
    assert (resent, agent.training_count, agent.harness.service.rejection_log.total) == (
        lost[: len(resent)],
        1,
        0,
    )


@pytest.mark.parametrize("function_name", ["save_global_model", "save_sealed_update"])
def test_full_disk_pauses_without_repeating_download_or_training(make_agent, monkeypatch, function_name):
    agent = make_agent(("mg1",), rounds=2)
    harness, fetched = agent.harness, capture_messages(agent.harness, "model", "mg3")
    with monkeypatch.context() as full:
        fill_disk(full, function_name)
        agent.start()
        assert harness.run_until(lambda: len(harness.rounds) == 2, 10)  # Nobody waited for it.
        harness.run(900, step_s=5)

        assert agent.training_count <= 1
        assert sum(decode_body(chunk)["index"] == 0 for chunk in fetched) == 1
        assert "disk is full" in agent.note

    harness.run(10)
    assert (agent.in_use, agent.note) == ("1.2", "")


def test_failed_training_is_retried_with_backoff(make_agent):
    agent = make_agent()

    def raise_memory_error(_):
        raise MemoryError

    agent.trainer = raise_memory_error
    agent.start().harness.run(1200, step_s=4)
    assert 5 < agent.training_count < 12
    assert "training failed" in agent.note

    agent.trainer = generate_stub_update
    assert agent.harness.run_next_round(700)


def insert_correction(agent):
    windows = generate_ideal_windows(np.zeros(5, int), np.random.default_rng(0)).windows.astype("<f4")
    with agent.store.transaction():
        agent.store.db.execute(
            "INSERT INTO labels (label, windows, labelled_at) VALUES ('Notch', ?, 0)", [windows.tobytes()]
        )


def test_fine_tuning_is_not_repeated_while_the_disk_is_full(make_agent, monkeypatch):
    agent, tunings = make_agent(min_sites=2).start(), []
    monkeypatch.setattr(model_selection, "fine_tune", lambda _, base, *rest: tunings.append(1) or base * 1.01)
    agent.harness.run(1)

    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(weight_files, "write_atomically", raise_no_space)
        insert_correction(agent)
        agent.harness.run(60)
    agent.harness.run(6)

    assert (agent.in_use, len(tunings)) == ("1.0, fine-tuned here", 1)


def test_exhausted_quota_pauses_until_the_next_month(make_agent, monkeypatch):
    agent = make_agent(("mg1",), rounds=10)
    harness = agent.harness
    agent.trainer = lambda task: setattr(harness, "now_s", harness.now_s + 1) or generate_stub_update(task)
    agent.start(budget_bytes=600_000)

    harness.run(60)
    assert len(harness.rounds) == 10
    assert get_accepted_sites(harness.rounds[-1]) == ["mg1"]
    assert 600_000 < agent.client.quota.used_bytes < 900_000
    assert "data budget" in agent.start(budget_bytes=600_000).note

    monkeypatch.setattr(quota, "_get_month", lambda: "2999-01")
    harness.run(5)
    assert (agent.in_use, agent.note) == ("1.10", "")


def test_leaving_removes_the_participant_and_keeps_its_model(make_agent):
    agent = make_agent(rounds=1).start()
    run_until_done(agent.harness)

    operations.leave_federation(agent.directory)
    agent.harness.run(1)

    assert agent.harness.coordinator.sites.get_participants() == {}
    assert get_federation_status(agent.harness.directory)["sites"][0]["state"] == "left"
    assert (agent.in_use, agent.client.status.state) == ("1.1", "left")


def test_when_a_release_changes_the_network_the_site_keeps_its_labels(make_agent, monkeypatch):
    agent = make_agent(rounds=1).start()
    run_until_done(agent.harness)
    insert_correction(agent)
    monkeypatch.setattr(models, "load_network", lambda name: replace(load_network(name), fingerprint="new"))
    monkeypatch.setattr(model_selection, "fine_tune", lambda _, base, *rest: base)

    agent.start()

    assert agent.client.model_selector.in_use.model.version == "shipped"
    assert agent.client.status.corrected_window_count == 5


def record_event(agent, event_id, is_open=False, **changes):
    event = Event(
        event_id, "sag", 0, ("A", "C"), 0, 0.1 if is_open else 2, datetime(2026, 1, 1, tzinfo=UTC), is_open
    )
    agent.monitor.store_output(MonitorOutput([replace(event, **changes)]))


def get_uploaded_rows(agent, columns="event_id"):
    agent.harness.run(15)
    return [
        tuple(row)
        for row in agent.harness.store.db.execute(f"SELECT {columns} FROM events ORDER BY event_id")
    ]


def test_no_event_leaves_a_site_by_default(make_agent):
    agent = make_agent(min_sites=2).start()
    heartbeats = capture_messages(agent.harness, "hello")

    record_event(agent, 1)

    assert get_uploaded_rows(agent) == []
    assert heartbeats and not any(decode_body(heartbeat)["events"] for heartbeat in heartbeats)


def test_events_wait_through_an_outage_and_a_crash_and_are_then_sent_once(make_agent):
    agent = make_agent(min_sites=2).start(share_events=True)
    record_event(agent, 1, is_open=True)
    assert get_uploaded_rows(agent, "phases, open") == [("AC", 1)]
    agent.harness.stop_coordinator()
    for event_id in range(1, EVENTS_PER_HEARTBEAT + 11):
        record_event(agent, event_id)
    agent.harness.run(100)

    agent.start(share_events=True).harness.start_coordinator()

    assert get_uploaded_rows(agent, "open, duration_s") == [(0, 2)] * (EVENTS_PER_HEARTBEAT + 10)
    heartbeats = capture_messages(agent.harness, "hello")
    agent.start(share_events=True).harness.run(10)
    assert heartbeats and not any(decode_body(heartbeat)["events"] for heartbeat in heartbeats)


def test_an_event_that_cannot_be_summarised_does_not_block_the_rest(make_agent):
    agent = make_agent(min_sites=2).start(share_events=True)
    record_event(agent, 1, time=datetime(9000, 1, 1, tzinfo=UTC))
    assert get_uploaded_rows(agent) == []

    record_event(agent, 2)

    assert get_uploaded_rows(agent) == [(2,)]


def test_idle_timeout_does_not_run_during_a_job(make_agent, monkeypatch):
    agent, jobs, job_counts_at_stop = make_agent(deadline_s=1000), [], []
    monkeypatch.setattr(InlineTrainerProcess, "submit_job", lambda *job: jobs.append(job))
    monkeypatch.setattr(InlineTrainerProcess, "stop_process", lambda _: job_counts_at_stop.append(len(jobs)))

    agent.start().harness.run(300)

    assert jobs
    assert not any(job_counts_at_stop)


def test_open_event_matches_outside_at_the_coordinator_at_a_bounded_data_rate(make_agent):
    agent = make_agent(min_sites=2).start(share_events=True)
    record_event(agent, 1, is_open=True, duration_s=0.0, magnitude_pu=0.791, itic="undecided")
    assert get_uploaded_rows(agent, "itic") == [("undecided",)]
    record_event(agent, 1, is_open=True, duration_s=0.3, magnitude_pu=0.5, itic="outside")
    assert get_uploaded_rows(agent, "open, itic, magnitude_pu") == [(1, "outside", 0.5)]
    heartbeats = capture_messages(agent.harness, "hello")

    for duration_s in range(5, 661, 5):
        record_event(agent, 1, is_open=True, duration_s=duration_s, magnitude_pu=0.5, itic="outside")
        agent.harness.run(5, step_s=2.5)

    ((is_open, shared_duration_s),) = get_uploaded_rows(agent, "open, duration_s")
    assert is_open and 660 / 1.25 <= shared_duration_s <= 660
    assert len(heartbeats) < 25


def test_withdrawn_gap_is_deleted_at_the_coordinator_after_a_restart_of_the_site(make_agent):
    agent = make_agent(min_sites=2).start(share_events=True)
    record_event(agent, 1, is_open=True, kind="gap")
    record_event(agent, 2)
    assert get_uploaded_rows(agent) == [(1,), (2,)]

    record_event(agent, 1, kind="gap", withdrawn=True)

    assert get_uploaded_rows(agent.start(share_events=True)) == [(2,)]


def test_summary_has_the_circuit_name_and_a_time_of_unknown_zone(make_agent):
    agent = make_agent(min_sites=2).start(share_events=True)

    record_event(agent, 1, time=datetime(2026, 5, 4, 18, 30, 1, 250_000), circuit_name="Süd 20 kV")

    assert get_uploaded_rows(agent, "time, circuit_name") == [("2026-05-04T18:30:01.250", "Süd 20 kV")]


def test_status_says_when_and_why_updates_are_left_out(make_agent):
    agent = make_agent(rounds=2, gated=True)
    agent.trainer = lambda task: -task.base

    run_until_done(agent.start().harness)
    agent.harness.run(1)

    assert agent.store.get("activity")["left_out"].startswith(
        "This site's last 2 updates were left out, up to round 2. The round's model was not published"
    )


def test_upgrade_of_the_generator_starts_one_training_run(make_agent, monkeypatch):
    monkeypatch.setattr(schedule, "LATER_RUN_ROUNDS", 2)
    agent = make_agent(interval_s=10)
    harness = agent.harness
    # The first release offered the bare revision of the data.
    harness.coordinator.schedule = schedule.Schedule(
        completed_rounds=20, dataset_revisions={"mg3": SiteData(LABELLED).revision}
    )

    agent.start().harness.run(30)
    restart_coordinator(harness)
    agent.start().harness.run(30)

    assert [result.round for result in harness.rounds] == [21, 22]


def test_site_that_cannot_train_the_network_is_no_participant_and_reports_why(make_agent, monkeypatch):
    monkeypatch.setattr(client, "get_missing_backend_message", lambda _: "Install the lab extra.")
    agent = make_agent().start()

    assert agent.note == "Install the lab extra."
    assert (agent.harness.coordinator.sites.get_participants(), agent.training_count) == ({}, 0)


def test_clean_stop_takes_the_site_offline(make_agent):
    agent = make_agent(min_sites=2).start()
    agent.harness.run(1)
    assert agent.harness.coordinator.sites.get_online_participants(agent.harness.now_s)
    agent.harness.stop_site("mg3")

    agent.client.close()
    agent.harness.run(0)

    assert not agent.harness.coordinator.sites.get_online_participants(agent.harness.now_s)


def test_will_takes_a_crashed_site_offline(make_agent):
    agent = make_agent(min_sites=2).start()
    agent.harness.run(1)
    agent.harness.stop_site("mg3")

    agent.harness.deliver(agent.will)
    agent.harness.run(40)

    assert not agent.harness.coordinator.sites.get_online_participants(agent.harness.now_s)


@pytest.mark.parametrize(("error", "expected"), [(None, True), ("cannot be reached", False)])
def test_leave_beside_a_running_agent_reports_whether_the_coordinator_is_reachable(
    make_agent, error, expected
):
    agent = make_agent(min_sites=2).start()
    agent.harness.run(1)
    agent.connection_error = error
    agent.harness.run(2)

    with lock_state_directory(agent.directory):
        assert notify_coordinator(agent.directory) == expected


def test_rejected_site_puts_its_mqtt_client_on_standby(make_agent):
    agent = make_agent(("mg3",), min_sites=2)
    agent.harness.run(1)

    agent.start().harness.run(5)

    assert (agent.client.status.state, agent.is_standby) == ("refused", True)
