"""`pqd-coordinator backup` and `restore`."""

from pathlib import Path
from typing import Annotated

import typer

from pqd_shared.cli.passphrases import PassphraseFile, ReplaceFlag, find_backup_passphrase, read_passphrase
from pqd_shared.cli.terminal import JsonFlag, print_result
from pqd_shared.storage.paths import get_coordinator_directory, require_coordinator_directory

FileArgument = Annotated[Path, typer.Argument(metavar="FILE")]


def backup(out: FileArgument, passphrase_file: PassphraseFile = None, as_json: JsonFlag = False) -> None:
    """Write keys, certificates, settings, sites and models to one encrypted file.

    \b
    Example: pqd-coordinator backup coordinator.backup
    """
    from pqd_shared.storage.backups import write_backup

    write_backup(require_coordinator_directory(), out, read_passphrase(passphrase_file, new=True))
    print_result(as_json, "backup", {"path": str(out)}, f"Wrote {out}. Only its passphrase opens it.")


def restore(
    file: FileArgument,
    replace: ReplaceFlag = False,
    passphrase_file: PassphraseFile = None,
    as_json: JsonFlag = False,
) -> None:
    """Restore a backup. Stop the coordinator first.

    \b
    Example: pqd-coordinator restore coordinator.backup --replace
    """
    from pqd_coordinator.storage import backups

    directory = get_coordinator_directory()
    passphrase = find_backup_passphrase(file, passphrase_file)
    replaced = backups.restore_coordinator(directory, file, passphrase, replace)
    message = f"Restored {directory}. Unused invites are void."
    message += f" The state that was there is in {replaced}." if replaced else ""
    fields = {"folder": str(directory), "replaced": replaced and str(replaced)}
    print_result(as_json, "restore", fields, message)
