"""Resolves the invite and broker that a site uses, and loads and stores its global model."""

import os
from contextlib import suppress
from pathlib import Path

import msgpack

from pqd_agent.federation.state_machine import GlobalModel
from pqd_agent.models import is_compatible, load_weights
from pqd_agent.storage.membership import has_left_with, load_broker_override, load_invite
from pqd_agent.storage.site_store import SiteStore
from pqd_shared.errors import InputError, PqdError
from pqd_shared.protocol.invites import AUTHORITY, LOCAL_ACCOUNT, LOCAL_INVITE, BrokerConfig, Invite
from pqd_shared.protocol.messages import Release
from pqd_shared.protocol.transfer import to_bytes
from pqd_shared.storage.paths import get_coordinator_directory


def read_invite(path: Path, site: str) -> Invite:
    invite = Invite.read(path)
    if invite.site not in (None, site):
        raise InputError(
            f"{path} invites site {invite.site!r}, not {site!r}. Ask for an invite in this name."
        )
    return invite


def join_federation(store: SiteStore, invite: Invite) -> None:
    """Store `invite`, unless the site left with it: it may still be in the settings file."""
    previous = load_invite(store)
    if invite != previous and not has_left_with(store, invite):
        with store.transaction():
            if previous is None or previous.federation != invite.federation:
                store.clear_federation_state()
            store.put(invite=invite.model_dump_json(), left=False)


def get_current_invite(store: SiteStore) -> Invite | None:
    """Return the invite to connect with. An uninvited site joins the coordinator on its own host."""
    invite, directory = load_invite(store), get_coordinator_directory()
    if (
        not (invite and invite.site)
        and not store.get("left")
        and os.access(directory / LOCAL_INVITE, os.R_OK)
    ):
        with suppress(InputError):  # Only the coordinator can repair a damaged local invite.
            join_federation(store, invite := _read_local_invite(directory, store.directory.name, invite))
    return invite and resolve_broker(invite, load_broker_override(store))


def resolve_broker(invite: Invite, override: BrokerConfig | None) -> Invite:
    """Apply `override` to `invite`. A local invite uses the coordinator's account, which is never stored."""
    broker = override.merge_defaults(invite.broker) if override else invite.broker
    if invite.site is None and not override and not broker.has_account:
        with suppress(OSError, ValueError):
            account = BrokerConfig.model_validate_json(
                (get_coordinator_directory() / LOCAL_ACCOUNT).read_bytes()
            )
            broker = account if account.with_account(None) == broker else broker
    return invite.with_broker(broker)


def _read_local_invite(directory: Path, site: str, previous: Invite | None) -> Invite:
    """Read the coordinator's invite in `directory`. For a `broker-config` broker, certify `site` once."""
    invite = Invite.read(directory / LOCAL_INVITE)
    if not (invite.broker.ca and (directory / AUTHORITY).exists()):
        return invite
    if previous and previous.broker.certificate and previous.broker.ca == invite.broker.ca:
        return invite.with_broker(invite.broker.with_account(previous.broker))
    from pqd_shared.storage.authority import CertificateAuthority

    with CertificateAuthority(directory) as authority, authority.transaction():
        certificate = authority.issue_certificate(site) if authority.is_issuer_of(invite.broker) else None
    return invite.with_broker(invite.broker.model_copy(update={"certificate": certificate}))


def load_global_model(store: SiteStore) -> GlobalModel | None:
    """Return the newest global model, or None if it is missing, damaged or incompatible."""
    packed = store.get_newest_release()
    if packed is None or not is_compatible(model := store.list_models()[0]):
        return None
    release = Release.model_validate(msgpack.unpackb(packed, use_list=False))
    try:
        return GlobalModel(release, load_weights(model, store))
    except PqdError:
        return None


def save_global_model(store: SiteStore, model: GlobalModel) -> None:
    release, content = model.release, to_bytes(model.weights)
    packed = msgpack.packb(release.model_dump())
    with store.transaction():
        store.add_model(str(release.model_version), release.network, release.fingerprint, packed, content)
