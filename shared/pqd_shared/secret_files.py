"""Reads a password or passphrase from the first line of a file."""

import codecs
from pathlib import Path

from pqd_shared.errors import InputError


def read_secret(path: Path) -> str:
    """Return the first line of `path`, which is UTF-8, or UTF-16 with a byte order mark."""
    content = path.read_bytes()
    encoding = "utf_16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf_8"
    secret = decode_first_line(content, encoding)
    if "\ufffd" in secret or "\0" in secret:
        raise InputError(f"{path} is not UTF-8, so its characters are ambiguous. Save it as UTF-8.")
    if not secret:
        raise InputError(f"The first line of {path} is empty. Put the secret there.")
    return secret


def decode_first_line(content: bytes, encoding: str) -> str:
    return next(iter(content.decode(encoding, "replace").removeprefix("\ufeff").splitlines()), "")
