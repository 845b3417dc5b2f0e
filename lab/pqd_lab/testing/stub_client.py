"""A site that runs the real protocol with a stub trainer, so that many fit in one process."""

import time
import zlib
from collections.abc import Callable

import numpy as np

from pqd_agent.federation.state_machine import (
    ClientStateMachine,
    DatasetInfo,
    Effect,
    GlobalModel,
    StartTraining,
)
from pqd_shared.arrays import Dataset, Vector
from pqd_shared.learning.task import Task
from pqd_shared.protocol.frames import OutgoingMessage, RejectedMessage
from pqd_shared.protocol.invites import Invite
from pqd_shared.protocol.keys import Identity
from pqd_shared.protocol.transfer import SealedUpdate

_UPDATE_SCALE = 1e-4  # Small enough that 1,000 rounds of such noise do not degrade the model.


def generate_stub_update(task: Task) -> Vector:
    """Return noise, half of whose variance is common to the round, as honest updates are correlated."""
    rngs = np.random.default_rng(task.round), np.random.default_rng(task.seed)
    common, independent = (rng.standard_normal(len(task.base), np.float32) for rng in rngs)
    return np.float32(_UPDATE_SCALE) * (common + independent)


class StubClient:
    """`restart` keeps the state that a real site persists. If `train` returns None, no update is sent."""

    def __init__(self, name: str, invite: Invite, send: Callable[[OutgoingMessage], None]) -> None:
        self.name, self.invite, self.identity = name, invite, Identity.generate()
        self.train: Callable[[Task], Vector | None] = generate_stub_update
        self.dataset_info = DatasetInfo("data", 100)
        self.last_rejection: RejectedMessage | None = None
        self.trainings = 0
        self.send = send
        self._update: SealedUpdate | None = None
        self.state_machine = self._create_state_machine(None, 0)

    def restart(self, counter: int | None = None) -> None:
        counter = self.state_machine.counter if counter is None else counter
        self.state_machine = self._create_state_machine(self.state_machine.global_model, counter)

    def on_connected(self, now_s: float) -> None:
        self.state_machine.set_status(self.dataset_info, "", now_s)
        self._apply_effects(self.state_machine.on_connected(now_s), now_s)

    def receive_message(self, topic: str, payload: bytes, now_s: float) -> None:
        self._apply_effects(self.state_machine.receive_message(topic, payload, now_s), now_s)

    def on_tick(self, now_s: float) -> None:
        self.state_machine.set_status(self.dataset_info, "", now_s)
        self._apply_effects(self.state_machine.on_tick(now_s), now_s)

    def _create_state_machine(self, model: GlobalModel | None, counter: int) -> ClientStateMachine:
        seed = zlib.crc32(self.name.encode()) << 20
        return ClientStateMachine(self.name, self.identity, self.invite, model, self._update, counter, seed)

    def _apply_effects(self, effects: list[Effect], now_s: float) -> None:
        for effect in effects:
            match effect:
                case OutgoingMessage():
                    self.send(effect)
                case RejectedMessage():
                    self.last_rejection = effect
                case GlobalModel():
                    self._apply_effects(self.state_machine.on_model_stored(effect, now_s), now_s)
                case StartTraining():
                    self.trainings += 1
                    if (update := self.train(effect.task)) is not None:
                        self._update = self.state_machine.seal_update(effect, update)
                        self._apply_effects(self.state_machine.on_update_stored(self._update, now_s), now_s)


def run_stub_training(seconds: float, task: Task, _: Dataset) -> Vector:
    """Replace a real agent's trainer: sleep for `seconds`, then return a stub update."""
    time.sleep(seconds)
    return generate_stub_update(task)
