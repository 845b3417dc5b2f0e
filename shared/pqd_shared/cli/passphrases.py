"""Reads passphrases from a file, the environment or a prompt: any local user can read a command line."""

import getpass
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from pqd_shared.errors import InputError
from pqd_shared.secret_files import decode_first_line, read_secret

PASSPHRASE_VARIABLE = "PQD_PASSPHRASE"
# Earlier releases read a passphrase file in any of these, and their backups must still open from that file.
_BACKUP_ENCODINGS = (
    *("utf_8", "cp1252", "cp1251", "cp866", "gb18030", "cp932"),
    *("utf_16", "utf_16_le", "utf_16_be", "utf_32"),
)

PassphraseFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help=f"Holds the passphrase. Default: ${PASSPHRASE_VARIABLE}, or ask."),
]
ReplaceFlag = Annotated[bool, typer.Option("--replace", help="Move the present state aside. It is kept.")]


def find_backup_passphrase(backup_path: Path, passphrase_path: Path | None) -> str:
    """Return the passphrase for `backup_path`: from `passphrase_path`, the environment or a prompt."""
    from pqd_shared.storage.encryption import is_passphrase_of

    content = passphrase_path.read_bytes() if passphrase_path else b""
    if not content.isascii() or b"\0" in content:
        for passphrase in dict.fromkeys(decode_first_line(content, name) for name in _BACKUP_ENCODINGS):
            if is_passphrase_of(backup_path, passphrase):
                return passphrase
    return read_passphrase(passphrase_path, new=False)


def read_passphrase(path: Path | None, new: bool) -> str:
    """Read from `path`, the environment or a prompt, in that order. The prompt repeats if `new`."""
    if path:
        return read_secret(path)
    if passphrase := os.environ.get(PASSPHRASE_VARIABLE):
        return passphrase
    if not sys.stdin.isatty():
        raise InputError(f"A passphrase is needed. Give --passphrase-file, or set {PASSPHRASE_VARIABLE}.")
    passphrase = getpass.getpass("Passphrase: ")
    if new and getpass.getpass("Again: ") != passphrase:
        raise InputError("The two passphrases differ. Run the command again.")
    return passphrase
