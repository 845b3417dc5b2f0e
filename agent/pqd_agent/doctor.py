"""`pqd-agent doctor`: diagnostic checks of a site. Each failure comes with its remedy."""

import ctypes
import logging
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import StrEnum, auto
from functools import cached_property
from typing import Any

from cryptography import x509
from cryptography.x509.oid import NameOID

from pqd_agent.federation.membership import read_invite, resolve_broker
from pqd_agent.federation.status import FederationState
from pqd_agent.settings import StartSettings
from pqd_agent.sources.registry import open_source
from pqd_agent.status import AgentStatus
from pqd_agent.storage.membership import has_left_with, load_broker_override, load_invite
from pqd_agent.storage.site_store import DATABASE, SiteStore
from pqd_shared.errors import InputError, PqdError
from pqd_shared.mqtt.client import ConnectionState, MqttClient
from pqd_shared.mqtt.inbox import Inbox
from pqd_shared.protocol.invites import BrokerConfig, Invite
from pqd_shared.protocol.keys import Identity
from pqd_shared.settings import SETTINGS_FILE, load_settings
from pqd_shared.storage.paths import LOCK, get_site_directory, is_locked

_PROBE_TIMEOUT_S = 8.0  # Longer than paho's connection timeout of 5 s.
_EARLIEST_TIME = datetime(2026, 1, 1, tzinfo=UTC)  # Before any release.
_MAX_CLOCK_STEP_S = 60.0  # More than any correction that NTP applies to a running clock.
_TIME_ERROR = 5  # The result of Linux's adjtimex for an unsynchronised clock.
_MIN_FREE_BYTES = 50_000_000
_RENEWAL_PERIOD = timedelta(days=30)


class CheckStatus(StrEnum):
    OK = auto()
    WARNING = auto()
    FAILED = auto()


OK, WARNING, FAILED = CheckStatus
type _Diagnosis = tuple[CheckStatus, str]


@dataclass(frozen=True)
class CheckResult:
    check: str
    state: CheckStatus
    advice: str

    def to_json(self) -> dict[str, object]:
        return {"check": self.check, "state": self.state.value, "advice": self.advice}


def run_checks(site: str, options: Mapping[str, Any] | None = None) -> Iterator[CheckResult]:
    """Check `site`, which may be new, stopped or running. `options` are those of `start`."""
    checker = _SiteChecker(site, options or {})
    checks = {
        "source": checker.check_source,
        "clock": checker.check_clock,
        "disk": checker.check_disk,
        "broker": checker.check_broker,
        "certificate": checker.check_certificate,
        "enrolment": checker.check_enrolment,
        "alarms": checker.check_alarms,
    }
    for name, check in checks.items():
        try:
            yield CheckResult(name, *check())
        except PqdError as error:
            yield CheckResult(name, FAILED, str(error))
        except OSError as error:
            advice = f"{error.filename}: {error.strerror}. Check the path and its owner."
            yield CheckResult(name, FAILED, advice)


class _SiteChecker:
    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        directory = get_site_directory(name)
        self._name, self._directory = name, directory
        self._is_running = (directory / LOCK).exists() and is_locked(directory)
        self._has_database = (directory / DATABASE).exists()
        self._settings = load_settings(StartSettings, directory, options)
        if not (directory.exists() or any(options.values())):
            raise InputError(
                f"There is no site {name} in {directory}. Give --source or --join, or set PQD_HOME."
            )
        overrides = [option for option, value in options.items() if value is not None]
        if overrides and self._is_running:
            raise InputError(f"Site {name} is running, so --{overrides[0]} cannot be tried. Stop it first.")

    @cached_property
    def _status(self) -> AgentStatus:
        if not (self._is_running and self._has_database):
            return AgentStatus()
        with SiteStore(self._directory) as store:
            return AgentStatus.from_json(store.get("activity"))

    @cached_property
    def _invite(self) -> Invite | None:
        """The invite that the running agent uses, or that the next start would use."""
        invite = read_invite(self._settings.join, self._name) if self._settings.join else None
        stored_invite = stored_broker = None
        if self._has_database:
            with SiteStore(self._directory) as store:
                invite = None if invite and has_left_with(store, invite) else invite
                stored_invite, stored_broker = load_invite(store), load_broker_override(store)
        invite = stored_invite if self._is_running else invite or stored_invite
        return invite and resolve_broker(invite, self._settings.to_broker_config() or stored_broker)

    def check_source(self) -> _Diagnosis:
        if monitor := self._status.monitor:
            source = monitor.source
            if monitor.is_triggered and monitor.state == "silent":
                return FAILED, f"{source} is missing or unreadable. Restore or mount the directory."
            if monitor.state in ("waiting", "silent"):
                return FAILED, f"{source} gives no samples. Check the device, its cable and its driver."
            if monitor.warnings:
                return WARNING, f"{source}: {monitor.warnings[-1]}"
            return OK, f"{source}: {monitor.state}."
        if self._is_running or not self._settings.source:
            path = self._directory / SETTINGS_FILE
            return WARNING, f"Nothing is monitored. Give --source, or set it in {path}."
        open_source(self._settings.source, self._settings)
        return OK, f"{self._settings.source} can be used. Run this beside the started site to see it deliver."

    def check_clock(self) -> _Diagnosis:
        now = datetime.now(UTC)
        timestamp = f"{now:%Y-%m-%d %H:%M} UTC"
        remedy = "Turn on NTP with `timedatectl set-ntp true`, or fit a hardware clock."
        modified_s = max((path.stat().st_mtime for path in self._directory.glob("*.db")), default=0)
        if now < _EARLIEST_TIME or now.timestamp() < modified_s - _MAX_CLOCK_STEP_S:
            return FAILED, f"It is in the past, at {timestamp}, so events get wrong times. {remedy}"
        if not _is_synchronised():
            return WARNING, f"It is not synchronised, so events' times will drift. {remedy}"
        return OK, f"{timestamp}, and synchronised."

    def check_disk(self) -> _Diagnosis:
        directory = next(path for path in (self._directory, *self._directory.parents) if path.exists())
        if not os.access(directory, os.W_OK):
            remedy = "Run this as the service's user, and check the mount."
            return FAILED, f"{directory} is not writable. {remedy}"
        free_bytes, capture_mb = shutil.disk_usage(directory).free, self._settings.capture_mb
        message = f"{free_bytes / 1e6:,.0f} MB are free in {directory}"
        if free_bytes < _MIN_FREE_BYTES or (self._status.monitor and not self._status.monitor.is_storing):
            return FAILED, f"{message}, too little to keep events. Free some space."
        if free_bytes < capture_mb * 1e6:
            return WARNING, f"{message}, and waveforms may take {capture_mb:g}. Lower --capture-mb."
        return OK, f"{message}."

    def check_broker(self) -> _Diagnosis:
        if self._invite is None:
            return OK, "None is needed outside a federation."
        if not self._is_running:  # A probe with the site's certificate would evict a running agent.
            return _probe_broker(self._invite.broker)
        if (client := self._status.client) and client.state == FederationState.NO_BROKER:
            return FAILED, _format_message(client.detail)
        return OK, f"Connected to {self._invite.broker}."

    def check_certificate(self) -> _Diagnosis:
        if not (self._invite and self._invite.broker.certificate):
            return OK, "None is in use."
        try:
            certificate = x509.load_pem_x509_certificate(self._invite.broker.certificate.encode())
        except ValueError:
            return FAILED, "It is damaged. Ask for a new invite."
        start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
        end_date = f"{end:%Y-%m-%d}"
        if not start <= (now := datetime.now(UTC)) <= end:
            return FAILED, f"It is valid from {start:%Y-%m-%d} to {end_date}. Check the clock, or renew it."
        if end - now < _RENEWAL_PERIOD:
            return WARNING, f"It expires on {end_date}. Renew it before then."
        names = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
        expiry = "does not expire" if end.year == datetime.max.year else f"expires on {end_date}"
        return OK, f"It names {''.join(str(name.value) for name in names)}, and {expiry}."

    def check_enrolment(self) -> _Diagnosis:
        if self._has_database:
            Identity.load(self._directory)
        if self._invite is None:
            return WARNING, "The site is in no federation. To join one, start it with --join FILE."
        if not self._is_running:
            return self._check_stored_enrolment(self._invite)
        if (client := self._status.client) is None:
            return FAILED, "Starting."
        detail = _format_message(client.detail)
        if client.state == FederationState.NO_BROKER:
            return WARNING, "It cannot be checked until the broker can be used."
        if client.state == FederationState.NO_COORDINATOR:
            return FAILED, f"{detail} Check that `pqd-coordinator serve` runs, on the same broker."
        if client.error:
            return FAILED, f"Learning is paused: {client.error}"
        return (OK, f"Enrolled. {detail}") if client.state == FederationState.JOINED else (FAILED, detail)

    def _check_stored_enrolment(self, invite: Invite) -> _Diagnosis:
        remedy = f"Start the site: `pqd-agent start --site {self._name}`."
        if self._has_database:
            with SiteStore(self._directory) as store:
                if store.list_models():
                    return OK, f"It has been enrolled. Only a running site learns of a revocation. {remedy}"
        if invite.expires and invite.expires < datetime.now(UTC):
            return FAILED, f"The invite expired on {invite.expires:%Y-%m-%d}. Ask for a new one."
        return WARNING, f"It is invited, and has not enrolled yet. {remedy}"

    def check_alarms(self) -> _Diagnosis:
        if not self._is_running and (broker := self._settings.get_alarm_broker()):
            return _probe_broker(broker)
        if (alarms := self._status.alarms) and alarms.error:
            return FAILED, f"{alarms.error} {alarms.queued_count:,} are queued."
        return OK, "Connected." if alarms else "They are off."


def _probe_broker(broker: BrokerConfig) -> _Diagnosis:
    logging.getLogger(MqttClient.__module__).setLevel(logging.ERROR)  # Its warning would repeat the result.
    deadline_s = time.monotonic() + _PROBE_TIMEOUT_S
    with closing(MqttClient(broker, f"pqd-{secrets.token_hex(8)}", None, Inbox())) as client:
        while client.state == ConnectionState.CONNECTING and time.monotonic() < deadline_s:
            time.sleep(0.02)
        error = client.connection_error
    return (FAILED, f"The broker at {broker} {error}.") if error else (OK, f"{broker} accepts the site.")


def _is_synchronised() -> bool:
    """Query adjtimex; a zeroed `timex` changes nothing. Other systems synchronise by default."""
    if sys.platform != "linux":
        return True
    return int(ctypes.CDLL(None).adjtimex(ctypes.create_string_buffer(512))) != _TIME_ERROR


def _format_message(text: str) -> str:
    return text[:1].upper() + text[1:].rstrip(".") + "."
