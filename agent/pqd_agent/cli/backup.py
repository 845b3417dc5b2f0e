"""`pqd-agent backup` and `restore`."""

from pathlib import Path
from typing import Annotated

import typer

from pqd_agent.cli.site import SiteOption
from pqd_shared.cli.passphrases import PassphraseFile, ReplaceFlag, find_backup_passphrase, read_passphrase
from pqd_shared.cli.terminal import JsonFlag, print_result
from pqd_shared.storage.paths import get_site_directory, require_site_directory

FileArgument = Annotated[Path, typer.Argument(metavar="FILE")]


def backup(
    out: FileArgument, site: SiteOption, passphrase_file: PassphraseFile = None, as_json: JsonFlag = False
) -> None:
    """Write a site's keys, settings, events, labels and models to one encrypted file.

    \b
    Example: pqd-agent backup mg3.backup --site mg3
    """
    from pqd_shared.storage.backups import write_backup

    write_backup(require_site_directory(site), out, read_passphrase(passphrase_file, new=True))
    print_result(as_json, "backup", {"path": str(out)}, f"Wrote {out}. Only its passphrase opens it.")


def restore(
    file: FileArgument,
    site: SiteOption,
    replace: ReplaceFlag = False,
    passphrase_file: PassphraseFile = None,
    as_json: JsonFlag = False,
) -> None:
    """Restore a site from a backup. Stop the site first.

    \b
    Example: pqd-agent restore mg3.backup --site mg3
    """
    from pqd_shared.storage.backups import restore_backup

    directory = get_site_directory(site)
    replaced = restore_backup(directory, file, find_backup_passphrase(file, passphrase_file), replace)
    message = f"Restored {directory}." + (f" The previous state is in {replaced}." if replaced else "")
    fields = {"folder": str(directory), "replaced": replaced and str(replaced)}
    print_result(as_json, "restore", fields, message)
