"""Coordinates the training data, trainer process, model selection and session of a running site."""

import logging
import math
import time
from functools import cache, partial

from pqd_agent.federation import membership
from pqd_agent.federation.quota import DataQuota
from pqd_agent.federation.session import ClientSession
from pqd_agent.federation.state_machine import DatasetInfo, GlobalModel, StartTraining
from pqd_agent.federation.status import ClientStatus, FederationState
from pqd_agent.federation.trainer_process import JobResult, TrainerProcess
from pqd_agent.learning.model_selection import ModelSelector
from pqd_agent.learning.training_data import DataSources
from pqd_agent.storage.monitor_database import MonitorDatabase
from pqd_agent.storage.site_store import SiteStore
from pqd_shared.arrays import Vector
from pqd_shared.errors import PqdError
from pqd_shared.learning.backends import get_missing_backend_message
from pqd_shared.learning.task import Trainer
from pqd_shared.mqtt.inbox import Inbox
from pqd_shared.protocol.keys import Identity
from pqd_shared.protocol.rate_limits import Backoff
from pqd_shared.storage.database import translate_errors

log = logging.getLogger(__name__)

_HOUSEKEEPING_INTERVAL_S = 0.25
_DATA_RELOAD_INTERVAL_S = 5.0
_STORAGE_RETRY_S = 5.0
_TRAINER_IDLE_TIMEOUT_S = 120.0  # The trainer process holds 70 MB.
# Part of every dataset revision. Increment it when a release changes the generated training windows: the
# coordinator then detects new data at each upgraded site, and starts one training run.
GENERATOR_REVISION = 2


class _FineTuningKey:
    """The job key of a fine-tuning job."""


class FederatedClient:
    def __init__(
        self,
        name: str,
        identity: Identity,
        store: SiteStore,
        data: DataSources,
        trainer: Trainer,
        budget_bytes: float,
        uploads_events: bool = False,
    ) -> None:
        self._name, self._identity, self._store = name, identity, store
        self._data, self._trainer, self._uploads_events = data, trainer, uploads_events
        self.model_selector = ModelSelector(store)
        self._get_missing_backend_message = cache(get_missing_backend_message)  # It searches the import path.
        self.quota = DataQuota(budget_bytes, store.get("bytes_by_month", {}))
        self.status: ClientStatus | None = None  # None before the first `run_once`. Other threads read it.
        self.session: ClientSession | None = None
        self._inbox = Inbox()
        self._trainer_process = TrainerProcess(self._inbox.put)
        self._validated_model: GlobalModel | None = None
        self._pending_weights: Vector | None = None
        self._tuning_failed, self._tuning_backoff = False, Backoff()
        self._storage_error: str | None = None
        self._training_error: str | None = None
        self._housekeeping_s = self._last_job_s = time.monotonic()
        self._reload_at_s = self._retry_at_s = 0.0

    def run_once(self, database: MonitorDatabase, timeout_s: float = _HOUSEKEEPING_INTERVAL_S) -> None:
        """Wait up to `timeout_s` for one message or job result, process it, and run due housekeeping."""
        item = self._inbox.get(timeout_s if self.status else 0)
        now_s = time.monotonic()
        is_due = not self.status or now_s - self._housekeeping_s >= _HOUSEKEEPING_INTERVAL_S
        try:
            with translate_errors(self._store.directory):  # Reads outside a transaction can fail too.
                if isinstance(item, JobResult):
                    self._on_job_result(item, now_s)
                elif self.session:
                    self.session.handle_item(item)
                if now_s >= self._retry_at_s and (is_due or self._get_unvalidated_model()):
                    self._sync_storage(database, now_s)
        except (OSError, PqdError) as error:  # `StorageUnavailableError` is a `PqdError`.
            if not self._storage_error:
                log.error("Learning is paused, and monitoring goes on: %s", error)
            self._storage_error, self._retry_at_s, is_due = str(error), now_s + _STORAGE_RETRY_S, True
        if is_due:
            self._run_housekeeping(now_s)

    def save_counters(self) -> None:
        """Store the data usage and the heartbeat counter. Call it inside a transaction."""
        self._store.put(bytes_by_month=self.quota.to_json())
        if self.session:
            self._store.put(counter=self.session.state_machine.counter)

    def close(self) -> None:
        if self.session:
            self.session.close()
        self._trainer_process.close()

    def _sync_storage(self, database: MonitorDatabase, now_s: float) -> None:
        """Do all disk I/O. After a failure, the next call resumes without repeating any computation."""
        self._data.reload_labels(self._store)
        if now_s >= self._reload_at_s:
            self._reload_at_s = now_s + _DATA_RELOAD_INTERVAL_S
            self._data.reload_windows(database)
        self._sync_session()
        if self.session:
            self.session.flush_pending_writes()
        self._update_model(now_s)
        self._storage_error = None
        if self.session and not self.quota.is_exhausted:
            self.session.upload_events(database)

    def _sync_session(self) -> None:
        invite = membership.get_current_invite(self._store)
        if self.session and self.session.invite != invite:
            self.session.close(is_leaving=invite is None)
            self.session = None
            self._trainer_process.cancel_job(StartTraining)
        if invite and not self.session:
            self.session = ClientSession(
                self._name,
                self._identity,
                invite,
                self._store,
                self._inbox,
                self.quota,
                self._on_task,
                self._uploads_events,
            )
            self._update_heartbeat(time.monotonic())

    def _get_unvalidated_model(self) -> GlobalModel | None:
        """Also covers a model that the previous process stored, but exited before validating."""
        model = self.session.state_machine.global_model if self.session else None
        return None if model is self._validated_model else model

    def _update_model(self, now_s: float) -> None:
        if self._pending_weights is not None:
            self.model_selector.on_fine_tuned(self._pending_weights)
            self._pending_weights = None
        if (model := self._get_unvalidated_model()) and (stored := self._store.list_models()):
            self.model_selector.validate_candidate(stored[0], model.release.trained, self._data.current)
            self._validated_model = model
        if self._tuning_failed and now_s >= self._tuning_backoff.until_s:
            self._tuning_failed = False
            self.model_selector.retry_fine_tuning()
        if job := self.model_selector.select_model(self._data.current):
            self._trainer_process.submit_job(_FineTuningKey(), job)

    def _on_task(self, request: StartTraining) -> None:
        data, task = self._data.current, request.task
        is_labelled_only = task.recipe == "paper" and len(data.labelled)
        windows = data.labelled if is_labelled_only else data.sample_training_set(task.seed)
        self._last_job_s = math.inf  # The idle timeout does not run during a job.
        self._trainer_process.submit_job(request, partial(self._trainer, task, windows))

    def _on_job_result(self, job: JobResult, now_s: float) -> None:
        if not self._trainer_process.is_current(job.job_key):
            return
        self._last_job_s, self._training_error = now_s, job.error
        if job.error:
            log.error("Training failed, and will be tried again: %s.", job.error)
        if isinstance(job.job_key, StartTraining) and self.session:
            if job.result is None:
                self.session.state_machine.on_training_failed(now_s)
            else:
                self.session.submit_update(job.job_key, job.result)
        elif job.result is None:
            self._tuning_failed = True
            self._tuning_backoff.record_attempt(now_s)
        else:
            self._pending_weights = job.result
            self._tuning_backoff.reset()

    def _run_housekeeping(self, now_s: float) -> None:
        elapsed_s, self._housekeeping_s = now_s - self._housekeeping_s, now_s
        self._update_heartbeat(now_s)
        if self.session and not self.session.mqtt_client.connection_error:
            self.quota.count_keepalives(elapsed_s)
        manifest = self.session and self.session.state_machine.manifest
        is_idle = now_s - self._last_job_s > _TRAINER_IDLE_TIMEOUT_S
        if manifest and manifest.state == "waiting" and len(self._data.current) and not is_idle:
            self._trainer_process.start_process()  # Its start-up overlaps the wait for the round to open.
        elif is_idle or not (manifest and manifest.assignment):
            self._trainer_process.stop_process()
        previous_state, self.status = self.status and self.status.state, self._build_status()
        if self.status.state not in (previous_state, FederationState.NO_BROKER):  # `MqttClient` logs that.
            log.info("Federation: %s.", self.status.summary.rstrip("."))

    def _update_heartbeat(self, now_s: float) -> None:
        if not self.session:
            return
        machine, version = self.session.state_machine, self.model_selector.in_use.model.version
        is_newest = machine.global_model and version == str(machine.global_model.release.model_version)
        if is_newest or not (self._store.get_model_by_role("pinned") or self.model_selector.status_message):
            version = ""
        machine.set_status(self._get_dataset_info(), self._get_note(), now_s, not self._is_paused(), version)

    def _is_paused(self) -> bool:
        """A paused site reports no dataset, so that rounds do not wait for it until their deadline."""
        return self.quota.is_exhausted or self._storage_error is not None

    def _check_backend(self) -> str:
        """Return what to install in order to train the federation's network. Empty if nothing is missing."""
        machine = self.session.state_machine if self.session else None
        if machine is None or machine.manifest is None or machine.error:
            return ""
        return self._get_missing_backend_message(machine.manifest.release.network)

    def _get_dataset_info(self) -> DatasetInfo:
        data = self._data.current
        if not data.revision or self._check_backend() or self._is_paused():
            return DatasetInfo()
        return DatasetInfo(f"{data.revision}.{GENERATOR_REVISION}", len(data))

    def _get_note(self) -> str:
        if self._storage_error:
            return "Its disk is full or failing, and it skips rounds until that is repaired."
        if self.quota.is_exhausted:
            return "It has used this month's data budget, and skips rounds until the next."
        if self._training_error:
            return "Its last training failed. Its log says why."
        if pinned := self._store.get_model_by_role("pinned"):
            return f"It is pinned to model {pinned}."
        return self._check_backend() or self.model_selector.status_message

    def _build_status(self) -> ClientStatus:
        if self.session:
            state, detail = self.session.get_state()
        elif self._store.get("left"):
            state, detail = FederationState.LEFT, "to come back, start with --join FILE"
        else:
            state = FederationState.STANDALONE
            detail = "start `pqd-coordinator serve` on this machine, or give --join FILE"
        return ClientStatus(
            state=state,
            detail=detail,
            note=self._get_note(),
            exclusion=self.session.describe_exclusion() if self.session else None,
            error=self._storage_error or self._training_error,
            labelled_window_count=len(self._data.current.labelled),
            corrected_window_count=len(self._data.current.corrections),
            can_train=bool(self._get_dataset_info().revision),
            uploads_events=self._uploads_events,
        )
