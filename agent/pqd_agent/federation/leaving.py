"""Notifies the coordinator that a site leaves, whether or not its agent is running."""

import math
import time
from pathlib import Path

from pqd_agent.federation.membership import resolve_broker
from pqd_agent.federation.quota import DataQuota
from pqd_agent.federation.session import ClientSession
from pqd_agent.federation.state_machine import DatasetInfo
from pqd_agent.federation.status import FederationState
from pqd_agent.storage.membership import load_broker_override, load_invite
from pqd_agent.storage.site_store import SiteStore
from pqd_shared.mqtt.client import ConnectionState
from pqd_shared.mqtt.inbox import Inbox
from pqd_shared.protocol.invites import Invite
from pqd_shared.protocol.keys import Identity
from pqd_shared.storage.paths import is_locked

_REPLY_TIMEOUT_S = 10.0
_POLL_INTERVAL_S = 0.1


def notify_coordinator(site_directory: Path) -> bool:
    """Return False if the site has a coordinator that will not learn that it leaves."""
    with SiteStore(site_directory) as store:
        if (invite := load_invite(store)) is None:
            return True
        if is_locked(site_directory):  # The running agent sends the goodbye over its own connection.
            state = (store.get("activity") or {}).get("federation")
            return state not in (FederationState.NO_BROKER, FederationState.NO_COORDINATOR)
        return _send_goodbye(store, invite)


def _send_goodbye(store: SiteStore, invite: Invite) -> bool:
    """Return whether the coordinator answered within `_REPLY_TIMEOUT_S`."""
    invite, inbox = resolve_broker(invite, load_broker_override(store)), Inbox()
    identity, quota = Identity.load(store.directory), DataQuota(math.inf, {})
    session = ClientSession(
        store.directory.name, identity, invite, store, inbox, quota, lambda _: None, False
    )
    machine, deadline_s = session.state_machine, time.monotonic() + _REPLY_TIMEOUT_S
    try:
        machine.set_status(DatasetInfo(), "", time.monotonic(), can_download=False)
        while not (machine.manifest or machine.is_rejected):
            if session.mqtt_client.state == ConnectionState.FAILED or time.monotonic() > deadline_s:
                return False
            session.handle_item(inbox.get(_POLL_INTERVAL_S))
        return True
    finally:
        session.close(is_leaving=True)
