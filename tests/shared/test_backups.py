import io
import os
import sqlite3
import tarfile
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pqd_shared.errors import InputError, PqdError
from pqd_shared.protocol.keys import Identity
from pqd_shared.secret_files import read_secret
from pqd_shared.storage import encryption
from pqd_shared.storage.backups import restore_backup, write_backup
from pqd_shared.storage.database import Store
from pqd_shared.storage.paths import get_site_directory, lock_state_directory

PASSPHRASE = "très secret indeed"


@pytest.fixture(autouse=True, scope="module")
def low_scrypt_cost():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encryption, "_SCRYPT_COST", 16)
        yield


@pytest.fixture
def directory():
    with lock_state_directory(directory := get_site_directory("mg3")):
        Identity.load_or_create(directory, directory / "site.db")
    (directory / "models").mkdir()
    (directory / "models" / "a.weights").write_bytes(os.urandom(2_500_000))
    (directory / "settings.toml").write_text("nominal = 6350")
    return directory


@pytest.fixture
def backup(directory, tmp_path):
    write_backup(directory, tmp_path / "mg3.backup", PASSPHRASE)
    return tmp_path / "mg3.backup"


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def test_backup_restores_every_file_in_another_home(directory, backup, monkeypatch, tmp_path):
    monkeypatch.setenv("PQD_HOME", str(tmp_path / "other"))

    assert restore_backup(get_site_directory("mg3"), backup, PASSPHRASE.replace("è", "e\u0300")) is None

    assert read_files(get_site_directory("mg3")) == read_files(directory)
    assert not any(path.stat().st_mode & 0o077 for path in (backup, *get_site_directory("mg3").rglob("*")))
    assert b"nominal" not in backup.read_bytes()


def test_backup_during_transaction_contains_only_committed_data(directory, tmp_path):
    with lock_state_directory(directory), Store(directory / "site.db", [Store.STATE_TABLE]) as store:
        store.try_put(committed=1)
        with store.transaction():
            store.put(unfinished=1)
            write_backup(directory, tmp_path / "b", PASSPHRASE)

    restore_backup(directory, tmp_path / "b", PASSPHRASE, replace=True)

    with closing(sqlite3.connect(directory / "site.db")) as restored:
        assert restored.execute("SELECT name FROM state").fetchall() == [("committed",)]


def test_existing_state_requires_replace_and_is_preserved(directory, backup):
    (directory / "newer").write_text("since the backup")
    original_files = read_files(directory)

    with pytest.raises(InputError, match="--replace"):
        restore_backup(directory, backup, PASSPHRASE)
    with lock_state_directory(directory), pytest.raises(PqdError, match="Another process is running"):
        restore_backup(directory, backup, PASSPHRASE, replace=True)

    assert read_files(restore_backup(directory, backup, PASSPHRASE, replace=True)) == original_files
    assert not (directory / "newer").exists()


@pytest.mark.parametrize(
    ("corrupt", "passphrase", "message"),
    [
        (bytes, "another one", "passphrase does not open"),
        (lambda content: content[:-1000], PASSPHRASE, "truncated or damaged"),
        (lambda content: content[:99] + bytes([content[99] ^ 1]) + content[100:], PASSPHRASE, "damaged"),
        (lambda content: b"", PASSPHRASE, "not a backup"),
    ],
)
def test_invalid_backup_changes_nothing(directory, backup, corrupt, passphrase, message):
    original_files = read_files(directory)
    backup.write_bytes(corrupt(backup.read_bytes()))

    with pytest.raises(InputError, match=message):
        restore_backup(directory, backup, passphrase, replace=True)

    assert read_files(directory) == original_files


def test_backup_of_another_site_is_rejected_and_leaves_no_directory(backup):
    with pytest.raises(InputError, match="backup of site mg3"):
        restore_backup(get_site_directory("mg4"), backup, PASSPHRASE)

    assert not get_site_directory("mg4").exists()


def test_restore_rejects_path_traversal(directory, backup):
    with backup.open("wb") as file, closing(encryption.EncryptedWriter(file, PASSPHRASE)) as writer:  # noqa: SIM117
        with tarfile.open(fileobj=writer, mode="w|") as archive:
            archive.addfile(tarfile.TarInfo("mg3/../../escaped"))

    with pytest.raises(InputError, match="which no backup does"):
        restore_backup(directory, backup, PASSPHRASE, replace=True)

    assert not (directory.parent / "escaped").exists()


@pytest.mark.parametrize("file_name", ["identity.key", "site.db"])
def test_corrupt_state_does_not_overwrite_valid_backup(directory, backup, file_name):
    original_content = backup.read_bytes()
    (directory / file_name).write_bytes(b"damage" * 999)

    with pytest.raises(PqdError, match=file_name):
        write_backup(directory, backup, PASSPHRASE)

    assert backup.read_bytes() == original_content


def test_output_pipe_or_symlink_is_not_replaced(directory, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to(tmp_path / "target")

    with pytest.raises(InputError, match="not a regular file"):
        write_backup(directory, tmp_path / "pipe", PASSPHRASE)
    write_backup(directory, tmp_path / "link", PASSPHRASE)

    assert (tmp_path / "link").is_symlink() and (tmp_path / "target").is_file()


@given(chunks=st.lists(st.binary()), passphrase=st.text())
def test_encryption_round_trips(tmp_path_factory, chunks, passphrase):
    path, plaintext = tmp_path_factory.getbasetemp() / "encrypted", io.BytesIO()
    with path.open("wb") as file, closing(encryption.EncryptedWriter(file, passphrase)) as writer:
        for chunk in chunks:
            writer.write(chunk)

    encryption.decrypt_file(path, passphrase, plaintext)

    assert plaintext.getvalue() == b"".join(chunks)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n\r\n"])
def test_secret_is_independent_of_encoding_and_line_ending(tmp_path, encoding, ending):
    (tmp_path / "secret").write_bytes((PASSPHRASE + ending).encode(encoding))

    assert read_secret(tmp_path / "secret") == PASSPHRASE


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_secret_file_of_ambiguous_encoding_is_refused(tmp_path, encoding):
    (tmp_path / "secret").write_bytes("pässwörd123".encode(encoding))

    with pytest.raises(InputError, match="not UTF-8"):
        read_secret(tmp_path / "secret")
