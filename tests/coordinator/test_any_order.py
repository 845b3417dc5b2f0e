"""A stateful property test: the invariants hold under message loss, duplication, reordering and crashes."""

import os
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from pqd_coordinator import operations
from pqd_coordinator.rounds.state_machine import RoundConfig
from pqd_coordinator.storage.origins import ModelOrigin, OriginKind
from pqd_lab.testing.audit import Audit
from pqd_lab.testing.harness import FederationHarness
from pqd_shared.protocol.messages import compute_digest
from support.federation import (
    build_summary,
    clear_message_filter,
    copy_state,
    get_accepted_sites,
    restart_coordinator,
    restore_state,
)

SITES = ("mg1", "mg2", "mg3")
sites = st.sampled_from(SITES)
generators = st.integers(0, 2**32).map(np.random.default_rng)


class FederationMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.temporary_directory = tempfile.TemporaryDirectory()
        config = RoundConfig(min_sites=2, deadline_s=60, rounds=10_000)
        self.harness = FederationHarness(Path(self.temporary_directory.name) / "state", SITES, config)
        self.audit, self.history, self.delayed = Audit(), [], []
        self.site_versions, self.acknowledged, self.trained = {}, set(), {}
        self.backup, self.checked_round_count, self.events = None, 0, 0
        for name, site in self.harness.sites.items():
            site.train = lambda task, name=name: self.train(name, task)

    def train(self, name, task):
        """Return an update that is unique to this call, so that each model identifies its inputs."""
        update = np.full(len(task.base), np.float32(1e-3 * (1 + sum(map(len, self.trained.values())))))
        self.trained.setdefault((name, task.round), []).append((task.base, update[0]))
        return update

    @initialize(rng=generators)
    def start_federation(self, rng):
        self.deliver_messages(rng, 100, 0)

    @rule(rng=generators, count=st.integers(20, 150), fault_rate=st.sampled_from([0, 0.05, 0.3]))
    def deliver_messages(self, rng, count, fault_rate):
        queue = self.harness.message_queue
        for _ in range(count):
            if not queue:
                self.harness.advance_clock(2)
                continue
            queue.rotate(-rng.integers(len(queue)) if rng.random() < fault_rate else 0)
            self.history.append(message := queue.popleft())
            action = (
                rng.choice(["dropped", "doubled", "delayed"]) if rng.random() < fault_rate else "delivered"
            )
            self.delayed += [message] * (action in ("doubled", "delayed"))
            if action in ("doubled", "delivered"):
                self.harness.deliver(message)

    @rule(rng=generators)
    def deliver_delayed_and_replayed(self, rng):
        replayed = [self.history[index] for index in rng.integers(len(self.history), size=20)]
        self.harness.message_queue.extendleft(self.delayed + replayed)
        self.delayed = []
        self.deliver_messages(rng, 40, 0)

    @rule(seconds=st.sampled_from([2, 20, 61, 700]))
    def advance_clock(self, seconds):
        self.harness.advance_clock(seconds)

    @rule(is_slow=st.booleans())
    def set_aggregation_speed(self, is_slow):
        self.harness.delays_results = is_slow

    @rule()
    def crash_coordinator(self):
        restart_coordinator(self.harness)

    @rule(site=sites, restarts=st.booleans())
    def crash_site(self, site, restarts):
        (self.harness.start_site if restarts else self.harness.stop_site)(site)

    @rule(site=sites)
    def upload_event(self, site):
        client, self.events = self.harness.sites[site].state_machine, self.events + 1
        if site in self.harness.online and not client.pending_summaries:
            client.upload_summaries([build_summary(self.events)], self.harness.now_s)
            self.deliver_messages(np.random.default_rng(self.events), 30, 0.1)
            self.acknowledged |= set() if client.pending_summaries else {self.events}

    @rule()
    def rollback_model(self):
        operations.rollback_model(self.harness.directory, "1.0")

    @precondition(lambda self: not self.backup)
    @rule()
    def create_backup(self):
        copy = copy_state(self.harness, Path(self.temporary_directory.name) / "copy")
        self.backup = copy, set(self.audit.expected_versions), set(self.acknowledged)

    @precondition(lambda self: self.backup)
    @rule()
    def restore(self):
        epoch = self.harness.store.get_newest_version().epoch
        restore_state(self.harness, self.backup[0])
        with self.harness.store.transaction():
            self.harness.store.begin_epoch(epoch, ModelOrigin(OriginKind.BACKUP))
        restart_coordinator(self.harness)
        self.audit.expected_versions, self.acknowledged = set(self.backup[1]), set(self.backup[2])
        self.harness.rounds, self.checked_round_count = [], 0

    @invariant()
    def check_versions_are_durable_and_unique(self):
        self.audit.check_coordinator(self.harness.directory, [result.round for result in self.harness.rounds])
        assert not self.audit.violations
        assert self.acknowledged <= {
            row[0] for row in self.harness.store.db.execute("SELECT event_id FROM events")
        }

        self.check_sites_hold_published_models_in_order()  # It needs the digests of this audit.

    def check_sites_hold_published_models_in_order(self):
        for name, site in self.harness.sites.items():
            if model := site.state_machine.global_model:
                assert (
                    self.audit.digests[str(model.release.model_version)]
                    == compute_digest(model.weights.tobytes()).hex()
                )
                assert model.release.version >= self.site_versions.get(name, (0, 0))
                self.site_versions[name] = model.release.version

    @invariant()
    def check_models_are_medians_of_a_quorum(self):
        for result in self.harness.rounds[self.checked_round_count :]:
            trainings = (self.trained[site, result.round] for site in get_accepted_sites(result))
            assert len(get_accepted_sites(result)) >= 2
            assert any(is_median_of(result.weights, choice) for choice in product(*trainings))
        self.checked_round_count = len(self.harness.rounds)

    def teardown(self):
        """Check that rounds resume from any state once the faults stop."""
        harness = self.harness
        with self.temporary_directory, harness:
            clear_message_filter(harness)
            harness.delays_results = False
            for name in set(SITES) - set(harness.online):
                harness.start_site(name)
            assert harness.run_next_round(within_s=1300)


def is_median_of(weights, trainings):
    bases, steps = zip(*trainings, strict=True)
    medians = np.median(steps), np.median([*steps, 0][: len(SITES)])  # One participant may be absent.
    is_one_base = all(np.array_equal(base, bases[0]) for base in bases)
    return is_one_base and any(
        np.allclose(weights, bases[0] + median, rtol=0, atol=1e-5) for median in medians
    )


TestFederation = FederationMachine.TestCase
TestFederation.settings = settings(
    max_examples=int(os.environ.get("PQD_EXAMPLES", 20)),
    stateful_step_count=25,
    suppress_health_check=list(HealthCheck),
)
