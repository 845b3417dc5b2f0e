"""The state directories under $PQD_HOME, one for the coordinator and one for each site, and their locks."""

import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pqd_shared.errors import InputError, PqdError

COORDINATOR = "coordinator"
LOCK = "lock"
SITE_NAME = re.compile(r"[a-z0-9_-]{1,32}")

_locked_directories: set[Path] = set()  # Locked by `lock_state_directory` in this process.


def check_site_name(name: str) -> str:
    if name == COORDINATOR or not SITE_NAME.fullmatch(name):
        raise InputError(
            f"{name!r} cannot name a site: use 1 to 32 of a-z, 0-9, _ and -, and not {COORDINATOR!r}."
        )
    return name


def get_home_directory() -> Path:
    if home := os.environ.get("PQD_HOME"):
        return Path(home).expanduser().absolute()
    from platformdirs import user_data_path

    return user_data_path("pqd")


def get_coordinator_directory() -> Path:
    return get_home_directory() / COORDINATOR


def get_site_directory(site: str) -> Path:
    return get_home_directory() / "sites" / check_site_name(site)


def require_coordinator_directory() -> Path:
    return _require_directory(get_coordinator_directory(), "coordinator", "pqd-coordinator serve")


def require_site_directory(site: str) -> Path:
    return _require_directory(get_site_directory(site), f"site {site}", f"pqd-agent start --site {site}")


def _require_directory(directory: Path, owner: str, command: str) -> Path:
    if not (directory / LOCK).exists():
        raise InputError(f"There is no {owner} in {directory}. Run `{command}` first, or set PQD_HOME.")
    return directory


@contextmanager
def lock_state_directory(directory: Path) -> Iterator[None]:
    """Create the state `directory`, and hold its exclusive lock. Raise `PqdError` if a service has it."""
    from filelock import FileLock, Timeout

    get_home_directory().mkdir(mode=0o700, parents=True, exist_ok=True)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory.chmod(0o700)  # An operator may have created it, for the settings file.
    try:
        # The timeout outlasts a concurrent `is_locked` in another command.
        lock = FileLock(directory / LOCK, timeout=0.5, mode=0o600).acquire()
    except Timeout:
        message = f"Another process is running on {directory}. Stop it, or use another PQD_HOME."
        raise PqdError(message) from None
    with lock:
        _locked_directories.add(resolved := directory.resolve())
        try:
            yield
        finally:
            _locked_directories.discard(resolved)


def has_lock(directory: Path) -> bool:
    """Return whether this process holds the service's lock on `directory`."""
    return directory.resolve() in _locked_directories


@contextmanager
def try_lock_directory(directory: Path) -> Iterator[bool]:
    """Hold the service's lock on `directory`, and yield True. Yield False if another process holds it."""
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        is_acquired = has_lock(directory)
        if not is_acquired:
            with suppress(Timeout):
                stack.enter_context(FileLock(directory / LOCK, timeout=0, mode=0o600))
                is_acquired = True
        yield is_acquired


def is_locked(directory: Path) -> bool:
    """Return whether a service is running on `directory`."""
    with try_lock_directory(directory) as is_acquired:
        return has_lock(directory) or not is_acquired
