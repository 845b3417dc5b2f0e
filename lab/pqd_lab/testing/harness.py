"""The real coordinator service and store, with stub sites, a message queue and a simulated clock."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any, Protocol, Self, cast

from pqd_coordinator.aggregation.aggregator import RoundAggregator, RoundResult
from pqd_coordinator.bootstrap import load_or_initialize_model
from pqd_coordinator.defenses import load_defense
from pqd_coordinator.operations import create_local_invite
from pqd_coordinator.rounds.state_machine import RoundConfig, ServerStateMachine
from pqd_coordinator.service import CoordinatorService
from pqd_coordinator.storage.store import CoordinatorStore
from pqd_lab.testing.stub_client import StubClient
from pqd_shared.mqtt.client import MqttClient
from pqd_shared.mqtt.inbox import Connected, Inbox, Received
from pqd_shared.protocol.frames import OutgoingMessage
from pqd_shared.protocol.invites import BrokerConfig, Invite
from pqd_shared.protocol.keys import Identity


class Endpoint(Protocol):
    def receive_message(self, topic: str, payload: bytes, now_s: float) -> None: ...

    def on_tick(self, now_s: float) -> None: ...


class InlineExecutor(Executor):
    """Runs each job in the caller's thread, so that the harness is deterministic."""

    def submit[T](self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(function(*arguments, **options))
        return future


class FederationHarness:
    """It also stands in for the MQTT client: messages wait in `message_queue` until they are delivered."""

    broker = BrokerConfig(host="harness.invalid", port=1)
    connection_error = None

    def __init__(
        self,
        directory: Path,
        names: Iterable[str],
        config: RoundConfig,
        defense: str = "median",
        gated: bool = False,
    ) -> None:
        self.directory, self.config, self._defense, self._gated = directory, config, defense, gated
        self.now_s = 0.0
        self.message_queue: deque[OutgoingMessage] = deque()
        self.message_filter: Callable[[OutgoingMessage], bool] = lambda _: True  # False drops the message.
        self.delays_results = False  # While set, an aggregation's result stays in the service's inbox.
        self.online: dict[str, Endpoint] = {}
        self.sites: dict[str, StubClient] = {}
        self.rounds: list[RoundResult] = []
        directory.mkdir(parents=True, exist_ok=True)
        self.start_coordinator()
        for name in names:
            self.add_site(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_coordinator()

    @property
    def coordinator(self) -> ServerStateMachine:
        return self.service.state_machine

    def start_coordinator(self) -> None:
        self.store = CoordinatorStore(self.directory)
        self.invite = create_local_invite(self.store, self.broker)
        network = load_or_initialize_model(self.store, None, False)
        self.inbox = Inbox()
        self.service = CoordinatorService(
            self.store,
            self.config,
            RoundAggregator(network, load_defense(self._defense), self._gated),
            self._defense,
            Identity(self.invite.secret).signing_key,
            cast(MqttClient, self),
            self.inbox,
            InlineExecutor(),
            on_round=lambda result, _: self.rounds.append(result),
            clock=lambda: self.now_s,
        )
        self.is_serving = True
        self._dispatch_item(Connected())

    def stop_coordinator(self) -> None:
        """Simulate a crash: close the database without a final write."""
        self.is_serving = False
        self.store.db.close()

    def add_site(self, name: str, invite: Invite | None = None) -> StubClient:
        self.sites[name] = StubClient(name, invite or self.invite, self.publish_if_connected)
        self.start_site(name)
        return self.sites[name]

    def start_site(self, name: str, counter: int | None = None) -> None:
        site = self.online[name] = self.sites[name]
        site.restart(counter)
        site.on_connected(self.now_s)

    def stop_site(self, name: str) -> None:
        self.online.pop(name, None)

    def publish_if_connected(self, message: OutgoingMessage) -> None:
        self.message_queue.append(message)

    def deliver(self, message: OutgoingMessage) -> None:
        *_, direction, name = message.topic.split("/")
        if direction == "up" and self.is_serving:
            self._dispatch_item(Received(message.topic, message.payload))
        elif direction == "down" and name in self.online:
            self.online[name].receive_message(message.topic, message.payload, self.now_s)

    def _dispatch_item(self, item: object) -> None:
        self.service.handle_item(item)
        while not self.delays_results and (future := self.inbox.get(0)):
            self.service.handle_item(future)

    def advance_clock(self, seconds: float) -> None:
        self.now_s += seconds
        for site in self.online.values():
            site.on_tick(self.now_s)
        if self.is_serving:
            self._dispatch_item(None)

    def run_until(self, condition: Callable[[], object], within_s: float = 100, step_s: float = 1) -> bool:
        """Deliver messages and advance the clock until `condition` holds. Return False after `within_s`."""
        end_s = self.now_s + within_s
        while not condition():
            if self.message_queue:
                if self.message_filter(message := self.message_queue.popleft()):
                    self.deliver(message)
                continue
            if self.is_serving:
                self.service.save_status()
            if self.now_s >= end_s:
                return False
            self.advance_clock(step_s)
        return True

    def run(self, seconds: float, step_s: float = 1) -> None:
        self.run_until(lambda: False, seconds, step_s)

    def run_next_round(self, within_s: float = 100) -> RoundResult | None:
        """Return the result of the next round that is stored, or None after `within_s`."""
        round_count = len(self.rounds)
        return self.rounds[-1] if self.run_until(lambda: len(self.rounds) > round_count, within_s) else None
