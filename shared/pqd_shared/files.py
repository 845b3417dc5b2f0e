"""Atomic file writes: after a power loss, a file has either its old content or its new content."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from pqd_shared.errors import InputError


def write_atomically(path: Path, content: bytes, mode: int = 0o600) -> None:
    with open_atomic(path, mode) as file:
        file.write(content)


def write_if_changed(path: Path, content: bytes) -> None:
    """Skip the write if `path` already has `content`, so that a service can start on a full disk."""
    if not path.exists() or path.read_bytes() != content:
        write_atomically(path, content)


@contextmanager
def open_atomic(path: Path, mode: int = 0o600) -> Iterator[BinaryIO]:
    """Yield a temporary file that is synced and renamed to `path` on success."""
    if path.exists() and not path.is_file():  # The rename would replace a device or a pipe.
        raise InputError(f"{path} is not a regular file. Give the name of a file to write.")
    path = path.resolve() if path.is_symlink() else path
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.filename not in (None, str(temporary_path)):
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)
    fsync_directory(path.parent)


def get_file_size(path: Path) -> int:
    """Return the size of `path` in bytes, or 0 if there is no such file."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def fsync_directory(path: Path) -> None:
    """Make the directory entries of `path` durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def load_or_create_secret(path: Path) -> str:
    """Return the secret in `path`, first writing a random one with mode 0600 if there is none."""
    if not (path.exists() and path.read_text().strip()):
        write_atomically(path, secrets.token_hex(24).encode())
    return path.read_text().strip()
