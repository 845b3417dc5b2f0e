"""The coordinator's message loop: runs the state machine's effects against the broker, store and clock."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from copy import deepcopy

from pqd_coordinator.aggregation import validation
from pqd_coordinator.aggregation.aggregator import AggregatorState, RoundAggregator, RoundResult
from pqd_coordinator.models import SignedModel
from pqd_coordinator.rounds.effects import AggregateRound, BeginEpoch, Effect, EnrolSite, StoreEvents
from pqd_coordinator.rounds.registry import Registry
from pqd_coordinator.rounds.sessions import SiteStatus
from pqd_coordinator.rounds.state_machine import RoundConfig, ServerStateMachine
from pqd_coordinator.states import CoordinatorState
from pqd_coordinator.status import describe_activity
from pqd_coordinator.storage.origins import ModelOrigin, OriginKind
from pqd_coordinator.storage.store import CoordinatorStore
from pqd_shared.formatting import format_iso_time
from pqd_shared.mqtt.client import MqttClient
from pqd_shared.mqtt.inbox import Connected, Inbox, Received
from pqd_shared.mqtt.rejection_log import RateLimitedLog
from pqd_shared.protocol.frames import OutgoingMessage, RejectedMessage
from pqd_shared.storage.database import StorageUnavailableError, translate_errors

log = logging.getLogger(__name__)

RoundListener = Callable[[RoundResult, float], None]  # The second argument is the round's duration_s.

_TICK_S = 0.05
_PERIODIC_TASKS_S = 0.5
_STORAGE_RETRY_S = 5.0


class CoordinatorService:
    """Only `aggregator` runs on `executor`. Its future returns through `inbox` to the loop's thread."""

    def __init__(
        self,
        store: CoordinatorStore,
        config: RoundConfig,
        aggregator: RoundAggregator,
        defense_name: str,
        local_key: bytes,
        client: MqttClient,
        inbox: Inbox,
        executor: Executor,
        on_round: RoundListener,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._store, self._client, self._inbox, self._clock = store, client, inbox, clock
        self._aggregator, self._defense_name, self._executor = aggregator, defense_name, executor
        self._local_key, self._on_round = local_key, on_round
        model, schedule, registry = store.load_model(), store.load_schedule(), self._load_registry()
        statuses = store.load_site_statuses()
        self.state_machine = ServerStateMachine(store.identity, config, model, schedule, registry, statuses)
        inbox.senders = registry.members
        self.rejection_log = RateLimitedLog()
        self._saved_sites: dict[str, tuple[SiteStatus, bool, float]] = {}
        self._saved_activity: dict[str, object] = {}
        self._storage_errors: dict[str, str] = {}  # By operation, until that operation succeeds.
        self._next_tick_s = self._paused_until_s = 0.0
        self._aggregation: tuple[AggregateRound, AggregatorState] | None = None  # The running job's inputs.
        self._needs_reload = False  # The database may hold changes that the state machine lacks.

    @property
    def storage_error(self) -> str | None:
        return next(iter(self._storage_errors.copy().values()), None)  # HTTP threads read this too.

    @property
    def is_aggregating(self) -> bool:
        return self._aggregation is not None

    def run(self, stop: threading.Event, run_periodic_tasks: Callable[[], None]) -> None:
        """Handle the inbox until `stop` is set or `config.rounds` are complete."""
        next_periodic_s = 0.0
        while not stop.is_set():
            self.handle_item(self._inbox.get(_TICK_S))
            if self._clock() >= next_periodic_s:
                next_periodic_s = self._clock() + _PERIODIC_TASKS_S
                run_periodic_tasks()
                self.save_status()
                if self.state_machine.is_done(self._clock()):
                    return

    def handle_item(self, item: object) -> None:
        """Handle one inbox item, or None after a timeout, then tick the state machine if a tick is due."""
        machine = self.state_machine
        if isinstance(item, Received):
            self._reload_external_changes()
            self._run_effects(machine.receive_message(item.topic, item.payload, self._clock()))
        elif isinstance(item, Connected):
            for session in machine.sites.values():  # Last-will messages were lost while disconnected.
                session.record_disconnection(self._clock())
            self._run_effects(machine.on_connected())
        elif isinstance(item, Future):
            self._finish_aggregation(item)
        now_s = self._clock()
        is_tick_due = now_s >= self._next_tick_s or (machine.round and machine.round.is_complete)
        if is_tick_due and now_s >= self._paused_until_s:
            self._next_tick_s = now_s + _TICK_S
            self._reload_external_changes()
            if not (self._aggregation or self._needs_reload):
                self._run_effects(machine.on_tick(now_s))

    def save_status(self) -> None:
        """Store the activity and the site statuses that have changed, for `status` and the pages."""
        machine, open_round, now_s = self.state_machine, self.state_machine.round, self._clock()
        participants = machine.sites.get_online_participants(now_s)
        wait_s = machine.next_run_allowed_s - now_s
        awaits_interval = machine.state is CoordinatorState.IDLE and wait_s > 0
        activity: dict[str, object] = {
            "state": machine.state,
            "ready": len(participants),
            "min_sites": machine.config.min_sites,
            "round": open_round and open_round.number,
            "answered": open_round and len(open_round.updates),
            "roster": open_round and len(open_round.participants),
            "quorum": open_round and open_round.quorum,
            "next_run_at": format_iso_time(time.time() + wait_s) if awaits_interval else None,
            "has_new_data": awaits_interval and machine.schedule.has_new_data(participants),
            "defense": self._defense_name,
            "broker": str(self._client.broker),
            "broker_problem": self._client.connection_error,
            "disk_problem": self.storage_error,
        }
        sites = {name: (s.status, s.is_online(now_s), s.last_seen_s) for name, s in machine.sites.items()}
        changed = {name: state for name, state in sites.items() if self._saved_sites.get(name) != state}
        if not changed and activity == self._saved_activity:
            return
        with suppress(OSError, StorageUnavailableError):  # The next call retries.
            with self._store.transaction():
                self._store.save_sites(changed, now_s)
                self._store.put(activity=activity)
            if machine.state not in (self._saved_activity.get("state"), CoordinatorState.TRAINING):
                log.info("%s", describe_activity(activity))
            self._saved_sites, self._saved_activity = sites, activity

    @contextmanager
    def _handle_storage_errors(self, operation: str, pause_s: float = 0) -> Iterator[None]:
        """Report a disk error of the block in `storage_error`, and suspend ticks for `pause_s`."""
        try:
            with translate_errors(self._store.path):
                yield
        except (OSError, StorageUnavailableError) as error:
            if not self._storage_errors:
                message = "Rounds are paused: %s is unavailable (%s). Free some space, or check the disk."
                log.error(message, self._store.directory, error)
            self._storage_errors[operation] = str(error)
            self._paused_until_s = max(self._paused_until_s, self._clock() + pause_s)
        else:
            self._storage_errors.pop(operation, None)

    def _load_registry(self) -> Registry:
        return self._store.load_registry(self._local_key, self._clock())

    def _reload_external_changes(self) -> None:
        """Apply the invites, revocations and rollbacks that other connections have committed."""
        with self._handle_storage_errors("reload"):
            needed_reload, self._needs_reload = self._needs_reload, True  # It stays set if a read fails.
            if self._store.has_external_changes() or needed_reload:
                model = self.state_machine.model
                if self._store.get_newest_version() != model.version:
                    model = self._store.load_model()
                self._apply_changes(self._load_registry(), model)
            self._needs_reload = False

    def _apply_changes(self, registry: Registry, model: SignedModel) -> None:
        self._inbox.senders = registry.members
        self._run_effects(self.state_machine.apply_external_changes(registry, model, self._clock()))

    def _run_effects(self, effects: Sequence[Effect]) -> None:
        for effect in effects:
            match effect:
                case OutgoingMessage():
                    self._client.publish_if_connected(effect)
                case RejectedMessage():
                    self.rejection_log.add(effect)
                case EnrolSite():
                    with self._handle_storage_errors("write"):
                        self._enrol_site(effect)
                case StoreEvents():
                    with self._handle_storage_errors("write"):
                        with self._store.transaction():
                            self._store.add_events(effect.site, effect.summaries)
                        self._client.publish_if_connected(effect.receipt)
                case BeginEpoch():
                    with self._handle_storage_errors("write", _STORAGE_RETRY_S):
                        self._begin_epoch(effect)
                case AggregateRound():
                    with self._handle_storage_errors("start aggregation", _STORAGE_RETRY_S):
                        self._start_aggregation(effect)

    def _enrol_site(self, request: EnrolSite) -> None:
        with self._store.transaction():
            self._needs_reload |= self._store.has_external_changes()
            if self._needs_reload:  # The invite may have been withdrawn. The site repeats its join.
                return
            self._store.enrol_site(request.site, request.signing_key)
        log.info("Enrolled %s.", request.site)
        registry = self.state_machine.registry.with_member(request.site, request.signing_key)
        self._apply_changes(registry, self.state_machine.model)

    def _begin_epoch(self, request: BeginEpoch) -> None:
        with self._store.transaction():
            version = self._store.begin_epoch(request.after_epoch, ModelOrigin(OriginKind.OUTDATED_STATE))
            registry, model = self._load_registry(), self._store.load_model()
        log.warning("A site holds a later model, so this state is an old copy. Going on as %s.", version)
        self._apply_changes(registry, model)

    def _start_aggregation(self, request: AggregateRound) -> None:
        if self._aggregator.gated:
            self._update_validation_baseline()
        state = self._store.load_aggregator_state(self._defense_name)
        self._aggregation = request, deepcopy(state)  # A defense may modify its memory in place.
        arguments = request.round, self.state_machine.model.weights, state, secrets.randbits(62)
        self._executor.submit(self._aggregator, *arguments).add_done_callback(self._inbox.put)

    def _update_validation_baseline(self) -> None:
        """Discard the scores of another validation set, and store the starting model's accuracy once."""
        store, model, digest = self._store, self.state_machine.model, validation.compute_validation_digest()
        if store.get("validation_digest") != digest:
            with store.transaction():
                store.put(validation_digest=digest, best=None, start=None)
        if store.get("start"):
            return
        if metrics := validation.evaluate_model(self._aggregator.network, model.weights):
            store.try_put(start={"version": str(model.version), "accuracy": metrics.accuracy})

    def _finish_aggregation(self, future: Future[RoundResult]) -> None:
        """Store and publish the result. If it is stale or cannot be stored, a later tick starts again."""
        assert self._aggregation
        (request, state), self._aggregation = self._aggregation, None
        store, duration_s, stored_result = self._store, self._clock() - request.round.opened_s, None
        with self._handle_storage_errors("write", _STORAGE_RETRY_S):
            result = future.result()
            with store.transaction():
                if self._is_aggregation_stale(request, state):
                    return
                store.add_round(request, result, self._aggregator.network, self._defense_name, duration_s)
                model = store.load_model()  # Before the commit, so that a read error stores nothing.
            stored_result, reasons = result, result.get_exclusion_reasons()
            self._run_effects(self.state_machine.on_round_stored(request, model, self._clock(), reasons))
            with store.transaction():
                store.prune_history(result.round, len(model.content))
        if stored_result:  # Outside the block: the listener's OSError is no storage error.
            self._on_round(stored_result, duration_s)

    def _is_aggregation_stale(self, request: AggregateRound, state: AggregatorState) -> bool:
        """Return whether a rollback, new epoch, revocation or enrolment has changed the job's inputs."""
        changed_sites = self._load_registry().list_changed_sites(self.state_machine.registry)
        return (
            not self.state_machine.can_publish(request.round)
            or self._store.get_newest_version() != request.round.base
            or not request.round.participants.keys().isdisjoint(changed_sites)
            or self._store.load_aggregator_state(self._defense_name) != state
        )
