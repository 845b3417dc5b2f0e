"""Streaming encryption of a file with a passphrase: scrypt, then AES-256-GCM.

Layout: magic string, salt, key check (distinguishes a wrong passphrase from corruption), ciphertext, GCM tag.
"""

import secrets
import unicodedata
from pathlib import Path
from typing import BinaryIO

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from pqd_shared.errors import InputError

_MAGIC = b"pqd backup 1\n"
_FIELD_BYTES = 16  # Of the salt, the check and the tag.
_HEADER_BYTES = len(_MAGIC) + 2 * _FIELD_BYTES
_SCRYPT_COST = 2**17  # 128 MB for each guess, which the smallest board that runs an agent can spare.
_CHUNK_BYTES = 1 << 20


class EncryptedWriter:
    def __init__(self, file: BinaryIO, passphrase: str) -> None:
        salt = secrets.token_bytes(_FIELD_BYTES)
        cipher, key_check = _derive_cipher(passphrase, salt)
        self._file, self._encryptor = file, cipher.encryptor()
        file.write(_MAGIC + salt + key_check)

    def write(self, content: bytes) -> int:
        return self._file.write(self._encryptor.update(content))

    def close(self) -> None:
        self._file.write(self._encryptor.finalize() + self._encryptor.tag)


def decrypt_file(path: Path, passphrase: str, output: BinaryIO) -> None:
    """Decrypt `path` to `output`. The plaintext is authenticated only once this function returns."""
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
        ciphertext_bytes = path.stat().st_size - _HEADER_BYTES - _FIELD_BYTES
        if not header.startswith(_MAGIC) or ciphertext_bytes < 0:
            raise InputError(f"{path} is not a backup. Give a file that the `backup` command wrote.")
        cipher, key_check = _derive_cipher(passphrase, header[len(_MAGIC) : -_FIELD_BYTES])
        if not secrets.compare_digest(key_check, header[-_FIELD_BYTES:]):
            raise InputError(f"The passphrase does not open {path}. Give the one that it was made with.")
        decryptor = cipher.decryptor()
        for start in range(0, ciphertext_bytes, _CHUNK_BYTES):
            output.write(decryptor.update(file.read(min(_CHUNK_BYTES, ciphertext_bytes - start))))
        try:
            decryptor.finalize_with_tag(file.read(_FIELD_BYTES))
        except InvalidTag, ValueError:
            raise InputError(f"{path} is truncated or damaged. Copy it again, or use another.") from None


def is_passphrase_of(path: Path, passphrase: str) -> bool:
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    _, key_check = _derive_cipher(passphrase, header[len(_MAGIC) : -_FIELD_BYTES])
    return secrets.compare_digest(key_check, header[-_FIELD_BYTES:])


def _derive_cipher(passphrase: str, salt: bytes) -> tuple[Cipher[modes.GCM], bytes]:
    """Return the cipher and the key check. NFKC makes composed and decomposed accents equivalent."""
    normalized = unicodedata.normalize("NFKC", passphrase).encode(errors="surrogateescape")
    derived = Scrypt(salt, 44 + _FIELD_BYTES, _SCRYPT_COST, r=8, p=1).derive(normalized)
    return Cipher(algorithms.AES(derived[:32]), modes.GCM(derived[32:44])), derived[44:]
