"""Restoration of the coordinator from a backup, without reusing a version or reinstating a revoked key."""

import logging
import sqlite3
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from pqd_coordinator.storage.origins import ModelOrigin, OriginKind
from pqd_coordinator.storage.schema import DATABASE
from pqd_coordinator.storage.store import CoordinatorStore
from pqd_shared.errors import PqdError
from pqd_shared.protocol.invites import AUTHORITY
from pqd_shared.protocol.keys import Identity
from pqd_shared.storage.authority import CertificateAuthority
from pqd_shared.storage.backups import restore_backup

log = logging.getLogger(__name__)

_MERGE_MEMBER = """
    INSERT INTO sites (name, signing_key, revoked, enrolled_at) VALUES (?, ?, ?, ?)
    ON CONFLICT (name) DO UPDATE SET
    signing_key = excluded.signing_key, revoked = excluded.revoked, enrolled_at = excluded.enrolled_at
"""
_MERGE_CERTIFICATE = """
    INSERT INTO certificates (serial, name, invite_key, revoked) VALUES (?, ?, ?, ?)
    ON CONFLICT (serial) DO UPDATE SET revoked = max(revoked, excluded.revoked)
"""


def restore_coordinator(directory: Path, backup: Path, passphrase: str, replace: bool = False) -> Path | None:
    """Restore `backup` in a new epoch. Return the directory of the replaced state, if there was one.

    Unused invites are deleted. Members are merged from the replaced state if it is readable.
    """
    return restore_backup(directory, backup, passphrase, replace, partial(_merge_replaced_state, directory))


def _merge_replaced_state(replaced: Path, unpacked: Path) -> None:
    with CoordinatorStore(unpacked) as store, store.transaction():
        members = []
        if _is_same_federation(replaced, store.identity):
            query = "SELECT name, signing_key, revoked, enrolled_at FROM sites"
            members = _read_if_intact(replaced / DATABASE, query)
            _merge_certificates(replaced, unpacked)
        rekeyed = [name for name, key, revoked, _ in members if not (revoked or store.is_enrolled(name, key))]
        store.db.executemany(_MERGE_MEMBER, members)
        for name in rekeyed:
            store.clear_site_evidence(name)
        if not members:
            log.warning(
                "The sites are those of the backup. Revoke again any that was revoked or replaced "
                "after it was made, and invite again any that joined."
            )
        if store.get_newest_version():
            rows = _read_if_intact(replaced / DATABASE, "SELECT DISTINCT epoch FROM models")
            store.begin_epoch(max((epoch for (epoch,) in rows), default=0), ModelOrigin(OriginKind.BACKUP))


def _merge_certificates(replaced: Path, unpacked: Path) -> None:
    """Copy the certificates that were issued or revoked after the backup from `replaced` to `unpacked`."""
    if (unpacked / AUTHORITY).exists():
        query = "SELECT serial, name, invite_key, revoked FROM certificates"
        rows = _read_if_intact(replaced / AUTHORITY, query)
        with CertificateAuthority(unpacked) as authority, authority.transaction():
            authority.db.executemany(_MERGE_CERTIFICATE, rows)


def _is_same_federation(directory: Path, identity: Identity) -> bool:
    try:
        return Identity.load(directory).signing_key == identity.signing_key
    except PqdError:  # A lost key is one of the reasons to restore.
        return True


def _read_if_intact(database: Path, query: str) -> list[Any]:
    """Return the rows of `query`, or none if `database` is missing or damaged."""
    if database.exists():
        with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(database)) as connection:
            return connection.execute(query).fetchall()
    return []
