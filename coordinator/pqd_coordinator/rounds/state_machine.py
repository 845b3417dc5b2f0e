"""The coordinator's side of the protocol, without I/O. Each method takes an input and returns effects.

The driver runs a storage effect, then calls `apply_external_changes` or `on_round_stored`. If storage fails
it calls neither, and the effect is requested again. It must not call `on_tick` during an aggregation.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from pqd_coordinator.models import SignedModel
from pqd_coordinator.rounds import sessions
from pqd_coordinator.rounds.authentication import UnauthorizedSiteError, authenticate_message, parse_site_name
from pqd_coordinator.rounds.effects import AggregateRound, BeginEpoch, Effect, EnrolSite, StoreEvents
from pqd_coordinator.rounds.messages import MessageBuilder
from pqd_coordinator.rounds.registry import Member, Registry
from pqd_coordinator.rounds.round import Round
from pqd_coordinator.rounds.schedule import Schedule
from pqd_coordinator.rounds.sessions import SessionTable, SiteSession, SiteStatus
from pqd_coordinator.states import CoordinatorState
from pqd_shared.learning.task import Recipe
from pqd_shared.protocol import frames, messages
from pqd_shared.protocol.frames import InvalidMessageError, OutgoingMessage, RejectedMessage
from pqd_shared.protocol.keys import Identity, derive_federation_id
from pqd_shared.protocol.messages import Assignment, Heartbeat, HeartbeatRequest, Release, UpdateChunk
from pqd_shared.protocol.summaries import unseal_summaries
from pqd_shared.protocol.transfer import build_sealing_context, count_chunks, estimate_transfer_s
from pqd_shared.protocol.versions import Version

_LATE_UPDATE = "Its update had not arrived when the round closed."


@dataclass(frozen=True)
class RoundConfig:
    min_sites: int = 3
    deadline_s: float = 300
    interval_s: float = 3600  # The minimum time between the starts of training runs on new data.
    rounds: int | None = None  # The total number of rounds, run without idling. None runs indefinitely.
    join_delay_s: float = 2  # The delay after a new site's first heartbeat, so that sites start together.
    recipe: Recipe = "field"
    from_scratch: bool = False


class ServerStateMachine:
    def __init__(
        self,
        identity: Identity,
        config: RoundConfig,
        model: SignedModel,
        schedule: Schedule,
        registry: Registry,
        statuses: Mapping[str, SiteStatus],
    ) -> None:
        self.federation = derive_federation_id(identity.signing_key)
        self.config, self.model, self.schedule, self.registry = config, model, schedule, registry
        if config.rounds:
            self.schedule = replace(schedule, first=1, last=config.rounds, is_initial_run=True)
        self.sites = SessionTable({site: SiteSession(status) for site, status in statuses.items()})
        self.round: Round | None = None
        self._identity, self._builder = identity, MessageBuilder(identity)
        self._unknown_version = Version(0, 0)  # The newest that a site holds and the store lacks.
        self._last_arrival_s = self._last_run_start_s = -math.inf
        self._exit_deadline_s = math.inf

    @property
    def state(self) -> CoordinatorState:
        if self.round:
            return CoordinatorState.STALLED if self.round.stalled else CoordinatorState.TRAINING
        if self.schedule.is_over:
            return CoordinatorState.FINISHED if self.config.rounds else CoordinatorState.IDLE
        return CoordinatorState.WAITING

    @property
    def next_run_allowed_s(self) -> float:
        return self._last_run_start_s + self.config.interval_s

    def is_done(self, now_s: float) -> bool:
        """Return whether `config.rounds` are stored, and online sites hold the model or had time to."""
        return self.state is CoordinatorState.FINISHED and (
            now_s >= self._exit_deadline_s or self.sites.is_version_distributed(self.model.version, now_s)
        )

    def can_publish(self, closed_round: Round) -> bool:
        """Return whether the snapshot `closed_round` still has the current base and participants."""
        if not self.round or self._is_state_outdated():
            return False
        return closed_round.participants.keys() <= self.round.participants.keys()

    def on_connected(self) -> list[OutgoingMessage]:
        return [self._request_heartbeat(site) for site in sorted(self.registry.get_expected_sites())]

    def receive_message(self, topic: str, payload: bytes, now_s: float) -> list[Effect]:
        if (site := parse_site_name(self.federation, topic)) is None:
            return [RejectedMessage("an unauthenticated sender", "its topic names no site")]
        try:
            signer, message = authenticate_message(self.registry, site, topic, payload, now_s)
            match message:
                case messages.Join(signing_key=key):
                    is_new = self.registry.members.get(site) != Member(key)
                    uses_invite = signer == self.registry.get_unused_invite_key(site)
                    return [EnrolSite(site, key)] if is_new or uses_invite else []
                case Heartbeat():
                    return self._on_heartbeat(site, topic, message, now_s)
                case messages.Disconnected():
                    return self._on_disconnected(site, now_s)
                case UpdateChunk():
                    return self._on_update(site, topic, message, now_s)
            raise InvalidMessageError(f"sites do not send a {message.kind}")
        except UnauthorizedSiteError as error:
            return [RejectedMessage(site, str(error)), *self._reject_sender(site, payload, now_s)]
        except frames.ProtocolVersionError as error:
            return [RejectedMessage(site, str(error)), *self._on_protocol_mismatch(site, now_s)]
        except InvalidMessageError as error:
            return [RejectedMessage(site, str(error))]

    def on_tick(self, now_s: float) -> list[Effect]:
        if self._is_state_outdated():
            return [BeginEpoch(self._unknown_version.epoch)]
        if self.round:
            return self._close_round_if_due(self.round, now_s)
        if self.state is CoordinatorState.FINISHED:
            self._exit_deadline_s = min(self._exit_deadline_s, now_s + self.config.deadline_s)
        elif self.state is CoordinatorState.IDLE and self._should_start_run(now_s):
            self.schedule, self._last_run_start_s = self.schedule.start_next_run(), now_s
        return self._broadcast_manifests(now_s) if self._open_round_if_due(now_s) else []

    def on_round_stored(
        self, request: AggregateRound, model: SignedModel, now_s: float, exclusions: Mapping[str, str] = {}
    ) -> list[Effect]:
        """Advance to `model`. `exclusions` has a reason for each site whose update is not in it."""
        for name in request.round.participants:
            if request.round.has_responded(name):
                self.sites[name].record_round(request.round.number, exclusions.get(name))
            elif self.sites[name].is_online(now_s):
                self.sites[name].record_round(request.round.number, _LATE_UPDATE)
        self.model, self.schedule, self.round = model, request.schedule, None
        self._open_round_if_due(now_s)
        return self._broadcast_manifests(now_s)

    def apply_external_changes(self, registry: Registry, model: SignedModel, now_s: float) -> list[Effect]:
        """Adopt `registry` and `model` after an enrolment, revocation, rollback or new epoch."""
        previous_registry, self.registry = self.registry, registry
        effects: list[Effect] = []
        for site in registry.list_changed_sites(previous_registry):
            if not registry.is_active(site):
                effects.append(self._request_heartbeat(site))  # Its heartbeat then gets a rejection.
            self.sites.pop(site, None)
            if self.round:
                self.round.drop_site(site)
        if model.version != self.model.version:
            self.model, self.round = model, None
            if not (model.release.trained or self.config.rounds):  # A rollback to random weights.
                self.schedule = self.schedule.start_initial_run(from_scratch=True)
            effects += self._broadcast_manifests(now_s)
        return effects

    def _is_state_outdated(self) -> bool:
        return self._unknown_version >= self.model.version

    def _reject_sender(self, site: str, payload: bytes, now_s: float) -> list[Effect]:
        if not self._builder.rejection_limit.try_consume(now_s):
            return []
        reason = self.registry.get_rejection_reason(site, now_s)
        return [self._builder.build_rejection(site, payload, reason)]

    def _on_heartbeat(self, name: str, topic: str, heartbeat: Heartbeat, now_s: float) -> list[Effect]:
        site = self.sites[name]
        if heartbeat.counter <= site.status.acked_sequence:
            # A site that was restored from a backup learns its counter from the request.
            is_behind = heartbeat.counter < site.status.acked_sequence
            requests = self._try_request_heartbeat(name, now_s) if is_behind else []
            return [RejectedMessage(name, "it repeats an earlier heartbeat"), *requests]
        if not site.heartbeat_limit.try_consume(now_s):
            raise InvalidMessageError("the site exceeds the rate limit for heartbeats")
        if site.last_seen_s == -math.inf:
            self._last_arrival_s = now_s
        compatible = messages.truncate_fingerprint(self.model.release.fingerprint) in heartbeat.fingerprints
        version = self._verify_release(heartbeat.holds) if heartbeat.holds else None
        site.status = SiteStatus(
            acked_sequence=heartbeat.counter,
            dataset_revision=heartbeat.offer,
            compatible=compatible,
            model_version=version,
            note=heartbeat.note,
            shares_events=heartbeat.shares_events,
            in_use=heartbeat.in_use,
            has_left=heartbeat.goodbye == messages.LEFT,
            exclusion=site.status.exclusion,
        )
        if self.round and not (site.can_train or self.round.has_responded(name)):
            self.round.drop_site(name)
        if heartbeat.goodbye:
            site.record_goodbye(now_s)
            return []
        site.record_heartbeat(now_s, self._get_heartbeat_interval(name))
        site.sealing_key = heartbeat.sealing_key
        if version == self.model.version:
            site.download_until_s = -math.inf
        if self._is_state_outdated():
            return self.on_tick(now_s)
        chunks = self._build_model_chunks(name, heartbeat.wants, now_s)
        manifest = self._build_manifest(name, now_s)
        return [*chunks, manifest, *self._unseal_events(name, topic, heartbeat.events)]

    def _on_disconnected(self, name: str, now_s: float) -> list[Effect]:
        """Handle a last will. A connected site answers the request, so a replay leaves it online."""
        if requests := self._try_request_heartbeat(name, now_s):
            self.sites[name].record_disconnection(now_s)
        return requests

    def _verify_release(self, release: Release) -> Version | None:
        """Return the version of a site's `release`, or None if it claims a new one with a bad signature."""
        is_current = release.signed_payload == self.model.release.signed_payload
        if release.model_version >= self.model.version and not is_current:  # An older one triggers nothing.
            if not release.is_signed_by(self._identity.signing_key):
                return None
            self._unknown_version = max(self._unknown_version, release.model_version)
        return release.model_version

    def _unseal_events(self, site: str, topic: str, sealed: bytes) -> list[Effect]:
        if not sealed:
            return []
        try:
            summaries = unseal_summaries(self._identity, topic, sealed)
        except InvalidMessageError as error:
            return [RejectedMessage(site, str(error))]
        receipt = messages.EventReceipt(digest=messages.compute_digest(sealed))
        return [StoreEvents(site, summaries, self._builder.build_message(site, receipt))]

    def _on_update(self, site: str, topic: str, chunk: UpdateChunk, now_s: float) -> list[Effect]:
        if self.round is None:
            raise InvalidMessageError(f"it is for round {chunk.round}; no round is open")
        context = build_sealing_context(topic, self.round.number, self.round.base)
        self.round.add_chunk(site, chunk, lambda sealed: self._identity.unseal(sealed, context))
        # A chunk counts as a heartbeat, because heartbeats queue behind chunks on a slow link.
        self.sites[site].record_heartbeat(now_s, self._get_heartbeat_interval(site))
        self.sites[site].download_until_s = -math.inf
        return [self._build_manifest(site, now_s)] if self.round.has_responded(site) else []

    def _on_protocol_mismatch(self, name: str, now_s: float) -> list[Effect]:
        # From a site that is online, this is a replay from before its upgrade.
        if not self.registry.is_active(name) or self.sites[name].is_online(now_s):
            return []
        self.sites[name].status = replace(self.sites[name].status, compatible=False)
        return self._try_request_heartbeat(name, now_s)  # The site then detects the mismatch too.

    def _should_start_run(self, now_s: float) -> bool:
        is_allowed = now_s >= self.next_run_allowed_s
        return is_allowed and self.schedule.has_new_data(self.sites.get_online_participants(now_s))

    def _open_round_if_due(self, now_s: float) -> bool:
        has_recent_arrival = now_s - self._last_arrival_s < self.config.join_delay_s
        if self.state is not CoordinatorState.WAITING or has_recent_arrival:
            return False
        if len(self.sites.get_online_participants(now_s)) < self.config.min_sites:
            return False
        number, deadline_s = self.schedule.completed_rounds + 1, now_s + self.config.deadline_s
        size_bytes, participants = len(self.model.content), self.sites.get_participants()
        self.round = Round(number, self.model.version, size_bytes, now_s, deadline_s, participants)
        return True

    def _close_round_if_due(self, open_round: Round, now_s: float) -> list[Effect]:
        if len(open_round.participants) < self.config.min_sites:
            self.round = None
            return self._broadcast_manifests(now_s)
        is_overdue = now_s >= open_round.deadline_s
        pending_sites = (
            self.sites[site] for site in open_round.participants if not open_round.has_responded(site)
        )
        if open_round.has_quorum and (is_overdue or not any(site.is_online(now_s) for site in pending_sites)):
            # An online site's data counts as trained on even without an update, or runs would never end.
            revisions = {
                site: revision
                for site, revision in open_round.participants.items()
                if open_round.has_responded(site) or self.sites[site].is_online(now_s)
            }
            return [AggregateRound(open_round.create_snapshot(), self.schedule.complete_round(revisions))]
        if is_overdue:
            open_round.extend_deadline(self.sites.get_participants(), now_s + self.config.deadline_s)
            return self._broadcast_manifests(now_s)
        if open_round.should_request_heartbeats(now_s):  # An idle site may have missed the round's manifest.
            silent = (
                site for site in open_round.participants if self.sites[site].last_seen_s < open_round.opened_s
            )
            return [self._request_heartbeat(site) for site in silent]
        return []

    def _broadcast_manifests(self, now_s: float) -> list[Effect]:
        effects: list[Effect] = []
        for name, site in self.sites.items():
            site.heartbeat_limit.refill()
            site.download_limit.refill()
            if site.is_online(now_s):
                site.set_heartbeat_interval(now_s, self._get_heartbeat_interval(name))
                effects.append(self._build_manifest(name, now_s))
            elif self.round and name in self.round.participants:
                effects.append(self._request_heartbeat(name))
        return effects

    def _get_heartbeat_interval(self, site: str) -> float:
        is_awaited = self.round and not self.round.stalled and site in self.round.participants
        is_busy = is_awaited or self.state is CoordinatorState.FINISHED
        return sessions.BUSY_HEARTBEAT_S if is_busy else sessions.IDLE_HEARTBEAT_S

    def _build_manifest(self, site: str, now_s: float) -> OutgoingMessage:
        assignment = None
        if self.round and site in self.round.participants:
            assignment = Assignment(
                round=self.round.number,
                roster_size=len(self.round.participants),
                recipe=self.config.recipe,
                from_scratch=self.config.from_scratch and self.schedule.is_initial_run,
                progress=self.schedule.progress,
                deadline_s=max(self.round.deadline_s - now_s, 0.0),
                missing=self.round.get_missing_chunks(site),
            )
        return self._builder.build_manifest(
            site,
            self.sites[site],
            state=self.state.value,
            hello_every_s=self._get_heartbeat_interval(site),
            release=self.model.release,
            assignment=assignment,
            unused_invite=self.registry.get_unused_invite_key(site),
        )

    def _build_model_chunks(self, site: str, chunk_indexes: tuple[int, ...], now_s: float) -> list[Effect]:
        if not chunk_indexes:
            return []
        model_fraction = min(len(chunk_indexes) / count_chunks(len(self.model.content)), 1)
        if not self.sites[site].download_limit.try_consume(now_s, model_fraction):
            return [RejectedMessage(site, "the site is asking for the model too often")]
        chunks = self._builder.build_model_chunks(site, self.model, chunk_indexes)
        self.sites[site].download_until_s = now_s + estimate_transfer_s(len(chunks))
        return [*chunks]

    def _try_request_heartbeat(self, site: str, now_s: float) -> list[Effect]:
        is_allowed = self.sites[site].replay_reply_limit.try_consume(now_s)
        return [self._request_heartbeat(site)] if is_allowed else []

    def _request_heartbeat(self, site: str) -> OutgoingMessage:
        acked_sequence = self.sites[site].status.acked_sequence if site in self.sites else 0
        return self._builder.build_message(site, HeartbeatRequest(heard=acked_sequence))
