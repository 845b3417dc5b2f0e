"""Disk space that a service allocates in advance, as a file that shrinks when the disk is full.

Only what a write needs is released, since whatever filled the disk may take the rest.
"""

import os
from contextlib import suppress
from pathlib import Path

from pqd_shared.files import get_file_size
from pqd_shared.storage.paths import has_lock

RESERVE_FILE = "reserve"
RESERVE_BYTES = 4_000_000  # About 10,000 events.
MIN_FREE_BYTES = 2_000_000  # Less may not hold a write-ahead log of 1 MB and its checkpoint.
_BLOCK_BYTES = 8_192  # Space is freed and allocated in whole blocks.


def get_free_bytes(directory: Path) -> int:
    usage = os.statvfs(directory)
    return (usage.f_bavail if os.geteuid() else usage.f_bfree) * usage.f_frsize


def get_spare_bytes(directory: Path) -> int:
    """Return the free space beyond a complete reserve. It is negative on a full disk."""
    return get_free_bytes(directory) + get_file_size(directory / RESERVE_FILE) - RESERVE_BYTES


def release_reserve(directory: Path, required_bytes: int, floor_bytes: int = 0) -> None:
    """Shrink the reserve, to no less than `floor_bytes`, until the disk has `required_bytes` free."""
    with suppress(OSError):  # The write that follows reports a failing disk.
        missing_bytes = required_bytes - get_free_bytes(directory)
        if missing_bytes > 0 and (reserved_bytes := get_file_size(directory / RESERVE_FILE)) > floor_bytes:
            target_bytes = max(reserved_bytes - missing_bytes - _BLOCK_BYTES, floor_bytes)
            os.truncate(directory / RESERVE_FILE, target_bytes)


def refill_reserve(directory: Path, min_free_bytes: int = MIN_FREE_BYTES) -> None:
    """Grow the reserve as far as leaves `min_free_bytes`, if this process is the service of `directory`."""
    with suppress(OSError):
        reserved_bytes = get_file_size(directory / RESERVE_FILE)
        target_bytes = RESERVE_BYTES + min(get_spare_bytes(directory) - min_free_bytes, 0)
        if target_bytes > reserved_bytes and has_lock(directory):
            (directory / RESERVE_FILE).touch(0o600)
            allocate_file(directory / RESERVE_FILE, target_bytes)


def allocate_file(path: Path, size_bytes: int) -> None:
    """Extend the file at `path` to at least `size_bytes` of allocated space, keeping its content."""
    with path.open("r+b") as file:
        os.posix_fallocate(file.fileno(), 0, size_bytes)
