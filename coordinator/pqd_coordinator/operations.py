"""Operator commands. Each commits to the database, from which a running `serve` reloads."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from pqd_coordinator.brokers import mosquitto
from pqd_coordinator.models import SignedModel
from pqd_coordinator.storage.origins import ModelOrigin, OriginKind
from pqd_coordinator.storage.schema import DATABASE
from pqd_coordinator.storage.store import CoordinatorStore
from pqd_shared.errors import InputError
from pqd_shared.model.registry import Network, load_network
from pqd_shared.protocol.invites import LOCAL_INVITE, BrokerConfig, Invite
from pqd_shared.protocol.keys import Identity, derive_federation_id
from pqd_shared.protocol.messages import Release
from pqd_shared.protocol.versions import Version
from pqd_shared.storage.paths import COORDINATOR, LOCK, check_site_name, lock_state_directory

INVITE_HOURS = 72.0


def build_invite(
    coordinator: Identity,
    key: Identity,
    broker: BrokerConfig,
    site: str | None = None,
    expires: datetime | None = None,
) -> Invite:
    return Invite(
        site=site,
        expires=expires,
        broker=broker,
        signing_key=coordinator.signing_key,
        sealing_key=coordinator.sealing_key,
        secret=key.secret,
    )


def create_local_invite(store: CoordinatorStore, broker: BrokerConfig) -> Invite:
    """Write the invite for sites under the same $PQD_HOME. Every other invite copies its `broker`."""
    path = store.directory / LOCAL_INVITE
    previous_invite = Invite.read(path) if path.exists() else None
    key = Identity(previous_invite.secret) if previous_invite else Identity.generate()
    invite = build_invite(store.identity, key, broker)
    if invite != previous_invite:
        invite.write(path)
    return invite


def write_broker_config(
    state_directory: Path, directory: Path, hosts: Sequence[str], port: int | None = None
) -> BrokerConfig:
    """Write Mosquitto's files to `directory`. Invites name the first of `hosts`."""
    directory, hosts = directory.resolve(), mosquitto.validate_hosts(hosts)
    mosquitto.check_directory(directory, state_directory)
    if not (state_directory / LOCK).exists():
        with lock_state_directory(state_directory):  # The ACL needs the federation id, and so the key.
            Identity.load_or_create(state_directory, state_directory / DATABASE)
    with CoordinatorStore(state_directory) as store:
        federation = derive_federation_id(store.identity.signing_key)
        address = mosquitto.write_config(state_directory, federation, directory, hosts, port)
        create_local_invite(store, address)
    return address


def create_invite(
    directory: Path, site: str, hours: float = INVITE_HOURS, broker: BrokerConfig | None = None
) -> Invite:
    """Replace any earlier invite for `site`. The device that uses it replaces an enrolled one.

    `broker` overrides the address or account with which this site connects.
    """
    check_site_name(site)
    key, expires = Identity.generate(), datetime.now(UTC).replace(microsecond=0) + timedelta(hours=hours)
    local_broker = Invite.read(directory / LOCAL_INVITE).broker
    default_broker = mosquitto.issue_site_broker(directory, local_broker, site, key.signing_key)
    broker = broker.merge_defaults(default_broker) if broker else default_broker
    with CoordinatorStore(directory) as store, store.transaction():
        store.add_invite(site, key.signing_key, expires.timestamp())
        return build_invite(store.identity, key, broker, site, expires)


def revoke_site(directory: Path, site: str) -> bool:
    """Revoke `site`, and drop its update from the open round. Return whether it had a certificate."""
    with CoordinatorStore(directory) as store, store.transaction():
        is_known = store.revoke_site(site)
    had_certificate = site != COORDINATOR and mosquitto.revoke_certificates(directory, site)
    if not (is_known or had_certificate):
        raise InputError(f"No site named {site!r} is enrolled or invited. See `pqd-coordinator status`.")
    return had_certificate


def withdraw_invite(directory: Path, site: str) -> bool:
    """Void the unused invite for `site`. A device that is enrolled under the name is not affected.

    Return True if the invite's certificate for the broker was revoked too.
    """
    with CoordinatorStore(directory) as store, store.transaction():
        invite_key = store.delete_unused_invite(site)
    if invite_key is None:
        raise InputError(f"There is no unused invite for {site!r}. To shut out an enrolled site, revoke it.")
    return mosquitto.revoke_certificates(directory, site, invite_key)


def rollback_model(directory: Path, version: str) -> Version:
    """Publish an earlier model again, under a new version."""
    with CoordinatorStore(directory) as store, store.transaction():
        model = _load_version(store, version)
        store.put(best=None)  # Validation compares later candidates with this model.
        if not model.release.trained:
            store.put(schedule=store.load_schedule().start_initial_run(from_scratch=True).to_json())
        origin = ModelOrigin(OriginKind.ROLLBACK, str(model.version))
        network = _load_release_network(model.release)
        return store.publish_model(network, model.weights, origin, model.release.trained)


def export_model(directory: Path, output_path: Path, version: str | None = None) -> Version:
    with CoordinatorStore(directory) as store:
        model = _load_version(store, version) if version else store.load_model()
    _load_release_network(model.release).export_to(output_path, model.weights)
    return model.version


def _load_version(store: CoordinatorStore, version: str) -> SignedModel:
    """Load `version` without reading the newest model's file, which may be damaged."""
    newest = store.get_newest_version()
    return store.load_model(Version.parse(version, newest.epoch if newest else 1))


def _load_release_network(release: Release) -> Network:
    network = load_network(release.network)
    if network.fingerprint != release.fingerprint:
        raise InputError(
            f"Model {release.model_version} is for an earlier {network.name}. Choose a later version."
        )
    return network
