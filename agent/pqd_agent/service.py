"""`pqd-agent start`: runs the monitor, alarm and web threads, and the federated client on the main one."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from pqd_agent.alarms.publisher import AlarmPublisher, disable_alarms
from pqd_agent.alarms.status import AlarmStatus
from pqd_agent.allocator import configure_malloc
from pqd_agent.federation.client import FederatedClient
from pqd_agent.federation.membership import join_federation, read_invite
from pqd_agent.learning.training_data import DataSources
from pqd_agent.liveness import LivenessMonitor
from pqd_agent.monitor.events import Event
from pqd_agent.runner import MonitorStatus, monitor_source
from pqd_agent.settings import StartSettings
from pqd_agent.sources.registry import open_source
from pqd_agent.status import AgentStatus, MonitorSummary
from pqd_agent.storage.membership import save_broker_override
from pqd_agent.storage.monitor_database import MonitorDatabase
from pqd_agent.storage.monitor_writer import MonitorWriter
from pqd_agent.storage.site_store import DATABASE, SiteStore
from pqd_agent.web.api import build_routes
from pqd_shared.addresses import Address
from pqd_shared.learning.local import run_local_training
from pqd_shared.learning.task import Trainer
from pqd_shared.protocol.keys import Identity
from pqd_shared.storage.database import StorageUnavailableError
from pqd_shared.storage.paths import get_site_directory, lock_state_directory
from pqd_shared.watchdog import Watchdog
from pqd_shared.web.server import run_http_server

log = logging.getLogger(__name__)

_SAVE_INTERVAL_S = 900.0  # For an unchanged status. Frequent writes wear out flash cards.


def run_agent(
    site: str,
    settings: StartSettings,
    stop: threading.Event,
    on_listening: Callable[[str], None],
    on_event: Callable[[Event], None],
    trainer: Trainer = run_local_training,
) -> None:
    """Run site `site` until `stop` is set or the source ends. `on_listening` gets the page's URL."""
    configure_malloc()
    # Options and files are validated before any state is created.
    directory = get_site_directory(site)
    http = Address.parse(settings.http) if settings.http else None
    invite = read_invite(settings.join, site) if settings.join else None
    broker, alarm_broker = settings.to_broker_config(), settings.get_alarm_broker()
    data = DataSources(settings.data)
    source = open_source(settings.source, settings) if settings.source else None

    with ExitStack() as stack:
        stack.enter_context(lock_state_directory(directory))
        identity = Identity.load_or_create(directory, directory / DATABASE)
        store = stack.enter_context(SiteStore(directory))
        if invite:
            join_federation(store, invite)
        save_broker_override(store, broker)
        budget_bytes = settings.monthly_mb * 1e6
        client = FederatedClient(site, identity, store, data, trainer, budget_bytes, settings.share_events)
        monitor = MonitorStatus(source.name if source else "", thresholds=settings.thresholds)
        reporter = StatusReporter(store, client, monitor)
        routes = build_routes(directory, client.model_selector, monitor, reporter.get_status)
        url = stack.enter_context(run_http_server(routes, http, directory))
        store.try_put(url=url, activity=None)
        alarms = AlarmPublisher(directory, alarm_broker, settings.alarm_topic or "") if alarm_broker else None
        on_listening(url)
        _log_setup_hints(settings, url)

        def report_event(event: Event) -> None:
            if alarms:
                alarms.publish_event(event)
            on_event(event)

        if alarms:  # Its thread stops after the monitor's, so that it publishes the final events.
            stop_alarms = threading.Event()
            stack.enter_context(_run_in_thread("alarms", partial(alarms.run, stop_alarms), stop_alarms, stop))
        else:
            disable_alarms(directory)
        liveness, watchdog = LivenessMonitor(), Watchdog()
        if source:
            run_monitor = partial(
                monitor_source,
                liveness.wrap_source(source),
                client.model_selector.get_classifier,
                stack.enter_context(MonitorWriter(directory, round(settings.capture_mb * 1e6))),
                liveness.wrap_callback(report_event),
            )
            target = partial(run_monitor, stop, settings.thresholds, monitor)
            stack.enter_context(_run_in_thread("monitor", target, stop, stop))

        watchdog.notify_ready()
        database = stack.enter_context(MonitorDatabase(directory))
        stack.callback(reporter.save_status)
        stack.callback(client.close)
        while not stop.is_set():
            client.run_once(database)
            reporter.update_status(alarms.get_status() if alarms else None)
            if liveness.is_alive:  # A hang in this loop or in the monitor thread makes systemd restart us.
                watchdog.notify_alive()


class StatusReporter:
    """Assembles the `AgentStatus`, and stores it when it changes."""

    def __init__(self, store: SiteStore, client: FederatedClient, monitor: MonitorStatus) -> None:
        self._store, self._client, self._monitor = store, client, monitor
        self._status = self._saved_status = AgentStatus()
        self._saved_s = time.monotonic()

    def get_status(self) -> AgentStatus:
        """Safe to call from any thread."""
        return self._status

    def update_status(self, alarms: AlarmStatus | None) -> None:
        if self._client.status is self._status.client:  # Updates follow the client's housekeeping interval.
            return
        live = self._monitor
        summary = MonitorSummary(live.source, live.state, live.triggered, live.storing, live.notices)
        parts = (summary, alarms) if live.source else (None, None)
        self._status = AgentStatus(self._client.status, *parts)
        if self._status != self._saved_status or time.monotonic() - self._saved_s > _SAVE_INTERVAL_S:
            self.save_status()

    def save_status(self) -> None:
        with suppress(StorageUnavailableError):  # The next `update_status` retries.
            with self._store.transaction():
                self._store.put(activity=self._status.to_json())
                self._client.save_counters()
            self._saved_status, self._saved_s = self._status, time.monotonic()


@contextmanager
def _run_in_thread(
    name: str, target: Callable[[], None], stop_target: threading.Event, stop_agent: threading.Event
) -> Iterator[None]:
    """Run `target` in a thread. Set `stop_agent` when it returns or raises, and `stop_target` on exit."""
    with ThreadPoolExecutor(1, name) as executor:
        future = executor.submit(target)
        future.add_done_callback(lambda _: stop_agent.set())
        try:
            yield
        finally:
            stop_target.set()
            future.result()  # Re-raises an exception from `target`.


def _log_setup_hints(settings: StartSettings, url: str) -> None:
    if not settings.source:
        endpoint = url.partition("?")[0] + "v1/classify"
        log.info("There is no signal to monitor. Give --source (try demo), or POST windows to %s.", endpoint)
    if not settings.data:
        log.info("There are no labelled windows to train on. Give --data DIR (`pqd-lab generate` makes one).")
