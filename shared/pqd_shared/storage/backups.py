"""Backup and restore of a state directory, as one encrypted tar archive."""

import shutil
import sqlite3
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from pqd_shared.errors import InputError, PqdError
from pqd_shared.files import fsync_directory, get_file_size, open_atomic
from pqd_shared.limits import MIN_PASSPHRASE_CHARACTERS
from pqd_shared.protocol.keys import Identity
from pqd_shared.storage.database import connect_database
from pqd_shared.storage.encryption import EncryptedWriter, decrypt_file
from pqd_shared.storage.paths import COORDINATOR, LOCK, lock_state_directory
from pqd_shared.storage.reserve import MIN_FREE_BYTES, RESERVE_FILE, get_spare_bytes

_DATABASE_SUFFIXES = (".db", ".db-wal", ".db-shm", ".db-journal")


def write_backup(directory: Path, output_path: Path, passphrase: str) -> None:
    """Write an encrypted archive of `directory` to `output_path`. The service may be running."""
    if len(passphrase) < MIN_PASSPHRASE_CHARACTERS:
        raise InputError(
            f"The passphrase is too short. Choose one of {MIN_PASSPHRASE_CHARACTERS} characters or more."
        )
    if output_path.resolve().is_relative_to(directory.resolve()):
        raise InputError(f"{output_path} is inside the directory to back up. Write it somewhere else.")
    Identity.load(directory)  # A backup without the key must not overwrite a valid one.
    with (
        _open_snapshot_directory(directory, output_path) as work_directory,
        open_atomic(output_path) as file,
        closing(EncryptedWriter(file, passphrase)) as writer,
        tarfile.open(fileobj=writer, mode="w|", dereference=True) as archive,  # type: ignore[call-overload]
    ):
        archived_paths: set[Path] = set()
        _add_files(archive, directory, archived_paths)
        for database in sorted(directory.glob("*.db")):
            _copy_database(database, work_directory / database.name)
            _add_files(archive, directory, archived_paths)  # The copy may refer to a newly written model.
            archive.add(work_directory / database.name, f"{directory.name}/{database.name}")


def restore_backup(
    directory: Path,
    backup: Path,
    passphrase: str,
    replace: bool = False,
    prepare: Callable[[Path], None] | None = None,
) -> Path | None:
    """Restore `backup` into `directory`. Return the path to which existing state was moved, or None.

    `prepare` may modify the extracted copy before it replaces `directory`.
    """
    with lock_state_directory(directory), _open_work_directory(directory, "restore") as work_directory:
        has_state = any(path.name != LOCK for path in directory.iterdir())
        try:
            if has_state and not replace:
                raise InputError(f"{directory} is not empty. Give --replace to move it aside and restore.")
            unpacked = _extract_backup(backup, passphrase, work_directory, directory.name)
            if prepare:
                prepare(unpacked)
        except BaseException:
            if not has_state:  # Its lock file would make other commands treat it as a state directory.
                shutil.rmtree(directory)
            raise
        with lock_state_directory(unpacked):  # The lock moves with the directory.
            replaced_directory = _find_unused_path(directory) if has_state else work_directory / "empty"
            directory.rename(replaced_directory)
            unpacked.rename(directory)
            fsync_directory(directory.parent)
        return replaced_directory if has_state else None


def _add_files(archive: tarfile.TarFile, directory: Path, archived_paths: set[Path]) -> None:
    for path in sorted(set(directory.rglob("*")) - archived_paths):
        archived_paths.add(path)
        is_excluded = path.name in (LOCK, RESERVE_FILE) or path.suffix in (".part", *_DATABASE_SUFFIXES)
        if path.is_file() and not is_excluded:
            # The service may prune or replace a file at any moment, so its size is taken once it is open.
            with suppress(FileNotFoundError), path.open("rb") as file:
                name = str(path.relative_to(directory.parent))
                archive.addfile(archive.gettarinfo(arcname=name, fileobj=file), file)


def _copy_database(database: Path, copy_path: Path) -> None:
    try:
        with closing(connect_database(database)) as source, closing(sqlite3.connect(copy_path)) as target:
            source.backup(target)
            result = target.execute("PRAGMA quick_check(1)").fetchone()[0]
    except sqlite3.DatabaseError as error:
        result = str(error)
    if result != "ok":
        raise PqdError(f"{database} cannot be copied: {result}. Check the disk, and keep the last backup.")


def _extract_backup(backup: Path, passphrase: str, work_directory: Path, name: str) -> Path:
    with tempfile.TemporaryFile(dir=work_directory) as plaintext:
        decrypt_file(backup, passphrase, plaintext)
        plaintext.seek(0)
        with tarfile.open(fileobj=plaintext) as archive:
            for member in archive:
                parts = Path(member.name).parts
                if parts[0] != name:
                    owner, command = f"site {parts[0]}", f"pqd-agent restore --site {parts[0]}"
                    if parts[0] == COORDINATOR:
                        owner, command = "the coordinator", "pqd-coordinator restore"
                    raise InputError(f"{backup} is a backup of {owner}. Use `{command}`.")
                if ".." in parts or not (content := member.isfile() and archive.extractfile(member)):
                    raise InputError(f"{backup} holds {member.name!r}, which no backup does. Use another.")
                path = work_directory.joinpath(*parts)
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with open_atomic(path) as file:
                    shutil.copyfileobj(content, file)
    Identity.load(work_directory / name)
    return work_directory / name


@contextmanager
def _open_snapshot_directory(directory: Path, output_path: Path) -> Iterator[Path]:
    """Yield a private directory for unencrypted copies of the databases, on the first disk with the space.

    That is the state's own disk, then that of temporary files, then that of `output_path`.
    """
    required_bytes = MIN_FREE_BYTES + sum(map(get_file_size, directory.glob("*.db*")))
    if get_spare_bytes(directory) > required_bytes:
        with _open_work_directory(directory, "backup") as work_directory:
            yield work_directory
        return
    parent = output_path.parent
    with suppress(FileNotFoundError):  # `gettempdir` finds no directory that it can write to.
        if get_spare_bytes(Path(tempfile.gettempdir())) > required_bytes:
            parent = Path(tempfile.gettempdir())
    with tempfile.TemporaryDirectory(prefix=".pqd-backup-", dir=parent) as name:
        yield Path(name)


@contextmanager
def _open_work_directory(directory: Path, purpose: str) -> Iterator[Path]:
    """Yield an empty private sibling of `directory`, deleting any that a killed command left."""
    work_directory = directory.with_name(f".{directory.name}.{purpose}")
    with FileLock(f"{work_directory}.lock", mode=0o600):
        shutil.rmtree(work_directory, ignore_errors=True)
        work_directory.mkdir(mode=0o700)
        try:
            yield work_directory
        finally:
            shutil.rmtree(work_directory)


def _find_unused_path(directory: Path) -> Path:
    path = directory.with_name(f"{directory.name}.replaced-{time.strftime('%Y%m%d-%H%M%S')}")
    while path.exists():
        path = path.with_name(path.name + "+")
    return path
