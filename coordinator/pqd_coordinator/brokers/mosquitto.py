"""Mosquitto with mutual TLS: its files, the coordinator's access to it, and its revocation list."""

import logging
import os
import pwd
import re
import shutil
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from pqd_coordinator.storage.schema import DATABASE
from pqd_shared.addresses import LOOPBACK, Address
from pqd_shared.errors import InputError
from pqd_shared.files import open_atomic
from pqd_shared.limits import MAX_MESSAGE_BYTES, MAX_SITES, OUTBOX_MESSAGES
from pqd_shared.mqtt.certificates import create_authority, create_server_certificate
from pqd_shared.protocol.frames import build_topic
from pqd_shared.protocol.invites import AUTHORITY, BrokerConfig
from pqd_shared.protocol.keys import Identity, derive_federation_id
from pqd_shared.storage.authority import CertificateAuthority
from pqd_shared.storage.paths import COORDINATOR

log = logging.getLogger(__name__)

CONFIG = "mosquitto.conf"
RESTART = "Restart Mosquitto to close the old connection and refuse its certificate."
_TLS_PORT = 8883
_CRL_FILE = "revoked.crl"
_ACL_FILE = "acl"
START_SCRIPT = "start.sh"
_FIRST_LINE = "# Written by `pqd-coordinator broker-config`"
_HOST_NAME = re.compile(r"(?=.{1,253}$)([a-z0-9_-]{1,63}\.)*[a-z0-9_-]*[a-z][a-z0-9_-]*")
# Mosquitto requires that its own account owns the rules, which a coordinator under another account cannot
# arrange. Whether they are loaded by option or by plugin depends on the version where the broker runs.
_START_SCRIPT = f"""\
#!/bin/sh
{_FIRST_LINE}. Starts Mosquitto on a private copy of the topic rules.
set -eu
PATH="$PATH:/usr/local/sbin:/usr/sbin"
source_directory=$(dirname "$0")
runtime_directory=${{RUNTIME_DIRECTORY:-$(mktemp -d)}}
umask 077
cat "$source_directory/{_ACL_FILE}" >"$runtime_directory/{_ACL_FILE}"
prefix=$(dirname "$(command -v mosquitto)")/..
# 2.1 adds this plugin, and 3.0 removes the acl_file option.
loader=acl_file
{{
    grep -v '^acl_file ' "$source_directory/{CONFIG}"
    for plugin in "$prefix"/lib*/mosquitto_acl_file.so "$prefix"/lib*/*/mosquitto_acl_file.so; do
        if [ -e "$plugin" ]; then
            echo "plugin $plugin"
            loader=plugin_opt_acl_file
            break
        fi
    done
    echo "$loader $runtime_directory/{_ACL_FILE}"
}} >"$runtime_directory/{CONFIG}"
if [ "$(id -u)" = 0 ] && ! grep -qx 'user root' "$source_directory/{CONFIG}"; then
    chown -R mosquitto: "$runtime_directory"
fi
exec mosquitto -c "$runtime_directory/{CONFIG}"
"""


def write_config(
    state_directory: Path, federation: str, directory: Path, hosts: Sequence[str], port: int | None
) -> BrokerConfig:
    """Write Mosquitto's files. A rerun keeps the CA, earlier hosts and the port, so invites stay valid."""
    with CertificateAuthority(state_directory) as authority, authority.transaction():
        if not authority.get("pair"):
            authority.put(pair=create_authority(f"pqd {federation}").pem)
            authority.put(own=authority.issue_certificate(COORDINATOR))
        names = list(dict.fromkeys([*hosts, *authority.get("hosts", [])]))
        port = port or authority.get("port", _TLS_PORT)
        authority.put(hosts=names, port=port, directory=str(directory))
        server = create_server_certificate(authority.pair, [*names, "localhost", LOOPBACK])
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        needs_root = _set_group_access(directory)
        for name, content in {
            "ca.crt": authority.pair.certificate_pem,
            "broker.crt": server.certificate_pem,
            "broker.key": server.key_pem,
            _CRL_FILE: authority.build_revocation_list(_read_if_exists(directory / _CRL_FILE)),
            _ACL_FILE: _format_acl(federation),
            CONFIG: _format_config(directory, hosts, port, needs_root),
            START_SCRIPT: _START_SCRIPT,
        }.items():
            _write_file(directory / name, content)
        if os.geteuid() == 0:  # For `mosquitto -c`, which checks the owner after it has changed account.
            with suppress(LookupError):
                account = "root" if needs_root else "mosquitto"
                shutil.chown(directory / _ACL_FILE, account, account)
        return authority.get_broker_address()


def validate_hosts(hosts: Sequence[str]) -> list[str]:
    names = [host.strip().strip("[]").rstrip(".").lower() for host in hosts]
    for name in names:
        ip = Address(name, 0).ip
        if ip.is_unspecified if ip else not _HOST_NAME.fullmatch(name):
            raise InputError(f"--host {name!r} cannot be the broker's name. Give only a DNS name or IP.")
    return names


def check_directory(directory: Path, state_directory: Path) -> None:
    if not str(directory).isprintable() or directory.is_relative_to(state_directory.resolve()):
        raise InputError(f"Mosquitto cannot read its files from {str(directory)!r}. Give another directory.")
    has_files = directory.exists() and any(not path.name.startswith(".") for path in directory.iterdir())
    if has_files and not _read_if_exists(directory / CONFIG).startswith(_FIRST_LINE.encode()):
        raise InputError(f"{directory} holds other files, which must not be replaced. Give a new directory.")
    rules = _read_if_exists(directory / _ACL_FILE)
    if rules and not _is_acl_of_federation(state_directory, rules):
        raise InputError(
            f"{directory} serves another federation than that in {state_directory}, whose files would lock "
            "its sites out. Set PQD_HOME, restore the coordinator first, or empty the directory."
        )


def _is_acl_of_federation(directory: Path, rules: bytes) -> bool:
    has_state = (directory / DATABASE).exists()
    return has_state and derive_federation_id(Identity.load(directory).signing_key).encode() in rules


def get_coordinator_broker(directory: Path, configured: BrokerConfig | None) -> BrokerConfig | None:
    """Add the local CA's credentials to `configured`, if it is None or an mqtts:// URL with no account."""
    has_own_settings = configured and (not configured.tls or configured.has_account)
    if has_own_settings or not (directory / AUTHORITY).exists():
        return configured
    with CertificateAuthority(directory) as authority:
        has_other_ca = configured and configured.ca and not authority.is_issuer_of(configured)
        if has_other_ca or not authority.get("pair"):
            return configured
        address = authority.get_broker_address()
        credentials = {"ca": address.ca, "certificate": authority.get("own")}
        return (configured or address).model_copy(update=credentials)


def issue_site_broker(directory: Path, broker: BrokerConfig, site: str, invite_key: bytes) -> BrokerConfig:
    """Return `broker`, or if it uses the local CA, its public address with a new certificate for `site`."""
    if (directory / AUTHORITY).exists():
        with CertificateAuthority(directory) as authority, authority.transaction():
            if authority.is_issuer_of(broker):
                certificate = authority.issue_certificate(site, invite_key)
                return authority.get_broker_address().model_copy(update={"certificate": certificate})
    return broker


def revoke_certificates(directory: Path, site: str, invite_key: bytes | None = None) -> bool:
    """Revoke the certificates of `site`, or only that of one invite. Return whether there were any."""
    if not (directory / AUTHORITY).exists():
        return False
    with CertificateAuthority(directory) as authority, authority.transaction():
        serials = (
            authority.get_invite_serials(site, invite_key) if invite_key else authority.list_serials(site)
        )
        if serials:
            _revoke_serials(authority, serials)
    return bool(serials)


def revoke_replaced_devices(directory: Path, used_invites: Iterable[tuple[str, bytes]]) -> None:
    """For each (site, invite key) in `used_invites`, revoke the site's earlier certificates."""
    if not (directory / AUTHORITY).exists():
        return
    with CertificateAuthority(directory) as authority:
        for site, invite_key in used_invites:
            if serials := authority.list_serials(site, before=invite_key):
                with authority.transaction():
                    _revoke_serials(authority, serials)
                log.info("The earlier certificate of %s is revoked. %s", site, RESTART)


def _revoke_serials(authority: CertificateAuthority, serials: list[str]) -> None:
    authority.revoke_serials(serials)
    path = Path(authority.get("directory")) / _CRL_FILE
    try:
        _write_file(path, authority.build_revocation_list(_read_if_exists(path)))
    except OSError as error:  # The coordinator rejects the site's messages regardless.
        log.warning("%s cannot be written: %s. Run `broker-config` again.", error.filename, error.strerror)


def _format_acl(federation: str) -> str:
    return (
        f"pattern write {build_topic(federation, 'up', '%u')}\n"
        f"pattern read {build_topic(federation, 'down', '%u')}\n\n"
        f"user {COORDINATOR}\n"
        f"topic read {build_topic(federation, 'up', '+')}\n"
        f"topic write {build_topic(federation, 'down', '+')}\n"
    )


def _format_config(directory: Path, hosts: Sequence[str], port: int, needs_root: bool) -> str:
    addresses = [Address(host, port).ip for host in hosts]
    is_local = all(ip and ip.is_loopback for ip in addresses)
    user = "user root\n" * needs_root
    listener = f"{port} {addresses[0]}" if is_local else port
    connections = 2 * MAX_SITES  # After an outage, a site's stale connection may coexist with its new one.
    packet_bytes = MAX_MESSAGE_BYTES + 200  # With the topic and MQTT's header.
    return f"""\
{_FIRST_LINE}, which replaces these files when it is run again.
{user}listener {listener}
cafile {directory}/ca.crt
certfile {directory}/broker.crt
keyfile {directory}/broker.key
crlfile {directory}/{_CRL_FILE}
acl_file {directory}/{_ACL_FILE}
allow_anonymous false
require_certificate true
use_identity_as_username true
# Otherwise a site could disconnect the coordinator by taking its client id.
use_username_as_clientid true

max_connections {connections}
max_packet_size {packet_bytes}
# The default of 1,000 would drop updates that arrive while the coordinator is busy.
max_queued_messages {OUTBOX_MESSAGES}
max_inflight_messages 100
set_tcp_nodelay true
# The protocol repeats whatever is lost, so the broker keeps nothing.
persistence false
retain_available false
"""


def _set_group_access(directory: Path) -> bool:
    """As root, give the `mosquitto` group access to `directory`. Return whether a parent denies it."""
    if os.geteuid() != 0:
        return False
    with suppress(KeyError):
        os.chown(directory, -1, pwd.getpwnam("mosquitto").pw_gid)
        directory.chmod(stat.S_ISGID | 0o750)
    for parent in directory.parents:
        if not parent.stat().st_mode & stat.S_IXOTH:
            log.warning("Only root can enter %s, so Mosquitto will stay root. Prefer another path.", parent)
            return True
    return False


def _read_if_exists(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _write_file(path: Path, content: str) -> None:
    """Write atomically. The key and the ACL are group-readable only in a setgid directory."""
    is_setgid = path.parent.stat().st_mode & stat.S_ISGID
    is_private = path.suffix == ".key" or path.name == _ACL_FILE
    with open_atomic(path) as file:  # The broker restarts as soon as the CRL is renamed into position.
        os.fchmod(file.fileno(), (0o640 if is_setgid else 0o600) if is_private else 0o644)
        file.write(content.encode())
