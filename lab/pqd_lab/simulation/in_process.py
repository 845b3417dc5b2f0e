"""A federation in one process: the server and client state machines, joined by a queue, without storage."""

from collections import deque
from collections.abc import Collection, Mapping

from pqd_agent.federation.state_machine import ClientStateMachine, DatasetInfo, GlobalModel, StartTraining
from pqd_agent.federation.state_machine import Effect as SiteEffect
from pqd_coordinator.aggregation.aggregator import AggregatorState, RoundAggregator, RoundResult
from pqd_coordinator.models import SignedModel
from pqd_coordinator.operations import build_invite
from pqd_coordinator.rounds.effects import AggregateRound, Effect, EnrolSite
from pqd_coordinator.rounds.registry import Registry
from pqd_coordinator.rounds.schedule import Schedule
from pqd_coordinator.rounds.state_machine import RoundConfig, ServerStateMachine
from pqd_shared.arrays import Vector
from pqd_shared.learning.task import Task
from pqd_shared.protocol.frames import OutgoingMessage
from pqd_shared.protocol.invites import BrokerConfig
from pqd_shared.protocol.keys import Identity
from pqd_shared.protocol.versions import Version

_SEEDS_PER_SITE = 100_000  # More than any run has rounds, so that no two tasks share a seed.


class InProcessFederation:
    """For each round, call `get_tasks`, train them, and pass the updates to `finish_round`."""

    def __init__(
        self,
        aggregator: RoundAggregator,
        initial_weights: Vector,
        sample_counts: Mapping[str, int],
        config: RoundConfig,
        seed: int,
    ) -> None:
        self.aggregator, self.aggregator_state = aggregator, AggregatorState()
        self.now_s = 0.0
        self.wire_bytes = 0
        self.identity, local_identity = Identity.generate(), Identity.generate()
        self.invite = build_invite(self.identity, local_identity, BrokerConfig(host="loopback", port=1))
        model = SignedModel.sign(self.identity, Version(1, 0), aggregator.network, initial_weights)
        registry = Registry(local_key=local_identity.signing_key)
        self.coordinator = ServerStateMachine(self.identity, config, model, Schedule(), registry, {})
        self.sites: dict[str, ClientStateMachine] = {}
        self._seed = seed
        self._message_queue: deque[OutgoingMessage] = deque()
        self._training: dict[str, StartTraining] = {}
        self._result: RoundResult | None = None
        for index, (name, count) in enumerate(sample_counts.items()):
            site_seed = (seed * len(sample_counts) + index) * _SEEDS_PER_SITE
            site = ClientStateMachine(name, Identity.generate(), self.invite, seed=site_seed)
            self.sites[name] = site
            site.set_status(DatasetInfo("data", count), "", self.now_s)
            self._run_site_effects(name, site.on_connected(self.now_s))
        self._deliver_messages()

    @property
    def weights(self) -> Vector:
        return self.coordinator.model.weights

    def get_tasks(self) -> dict[str, Task]:
        """Return each site's training task for the open round."""
        if self.coordinator.round is None:
            self._advance_clock(self.coordinator.config.join_delay_s)
        return {name: effect.task for name, effect in sorted(self._training.items())}

    def finish_round(self, updates: Mapping[str, Vector]) -> RoundResult | None:
        """Submit `updates`; other sites are absent. Without a quorum, return None and keep the round open."""
        self._result = None
        for name, update in updates.items():
            sealed = self.sites[name].seal_update(self._training.pop(name), update)
            self._run_site_effects(name, self.sites[name].on_update_stored(sealed, self.now_s))
        self._deliver_messages()
        self._advance_clock(0)
        if self._result is None:
            self._advance_clock(self.coordinator.config.deadline_s, self.sites)
        return self._result

    def _advance_clock(self, seconds: float, ticked_sites: Collection[str] = ()) -> None:
        self.now_s += seconds
        for name in ticked_sites:
            self._run_site_effects(name, self.sites[name].on_tick(self.now_s))
        self._deliver_messages()
        self._run_coordinator_effects(self.coordinator.on_tick(self.now_s))
        self._deliver_messages()

    def _deliver_messages(self) -> None:
        while self._message_queue:
            message = self._message_queue.popleft()
            self.wire_bytes += len(message.topic) + len(message.payload)
            *_, direction, name = message.topic.split("/")
            arguments = message.topic, message.payload, self.now_s
            if direction == "up":
                self._run_coordinator_effects(self.coordinator.receive_message(*arguments))
            else:
                self._run_site_effects(name, self.sites[name].receive_message(*arguments))

    def _run_site_effects(self, name: str, effects: list[SiteEffect]) -> None:
        for effect in effects:
            match effect:
                case OutgoingMessage():
                    self._message_queue.append(effect)
                case GlobalModel():
                    self._run_site_effects(name, self.sites[name].on_model_stored(effect, self.now_s))
                case StartTraining():
                    self._training[name] = effect

    def _run_coordinator_effects(self, effects: list[Effect]) -> None:
        coordinator = self.coordinator
        for effect in effects:
            match effect:
                case OutgoingMessage():
                    self._message_queue.append(effect)
                case EnrolSite(site, key):
                    registry, model = coordinator.registry.with_member(site, key), coordinator.model
                    self._run_coordinator_effects(
                        coordinator.apply_external_changes(registry, model, self.now_s)
                    )
                case AggregateRound():
                    model = self._aggregate_round(effect)
                    self._run_coordinator_effects(coordinator.on_round_stored(effect, model, self.now_s))

    def _aggregate_round(self, request: AggregateRound) -> SignedModel:
        model = self.coordinator.model
        seed = self._seed * _SEEDS_PER_SITE + request.round.number
        self._result = result = self.aggregator(request.round, model.weights, self.aggregator_state, seed)
        self.aggregator_state = result.aggregator_state
        self._training.clear()
        if result.weights is None:
            return model
        version = Version(model.version.epoch, model.version.counter + 1)
        return SignedModel.sign(self.identity, version, self.aggregator.network, result.weights)
