"""Ed25519 keys for signing, and HPKE over X25519 for sealing."""

import hashlib
import secrets
from pathlib import Path
from typing import Self

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from pqd_shared.errors import PqdError
from pqd_shared.files import write_atomically

KEY_BYTES = 32
SIGNATURE_BYTES = 64
SEAL_OVERHEAD_BYTES = 48  # The ephemeral public key and the AEAD tag.
KEY_FILE = "identity.key"
_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)


class Identity:
    """A signing key and a sealing key, from one secret."""

    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self._signing = Ed25519PrivateKey.from_private_bytes(secret[:KEY_BYTES])
        self._sealing = X25519PrivateKey.from_private_bytes(secret[KEY_BYTES:])
        self.signing_key = self._signing.public_key().public_bytes_raw()
        self.sealing_key = self._sealing.public_key().public_bytes_raw()

    @classmethod
    def generate(cls) -> Self:
        return cls(secrets.token_bytes(2 * KEY_BYTES))

    @classmethod
    def load(cls, directory: Path) -> Self:
        path = directory / KEY_FILE
        try:
            return cls(path.read_bytes())
        except FileNotFoundError, ValueError:
            raise PqdError(
                f"{path} is missing or damaged, and the state beside it needs it. Restore it from a backup."
            ) from None

    @classmethod
    def load_or_create(cls, directory: Path, state_path: Path) -> Self:
        """Create a key only if `state_path` does not exist: a new key would change the identity."""
        if not state_path.exists() and not (directory / KEY_FILE).exists():
            write_atomically(directory / KEY_FILE, cls.generate().secret)
        return cls.load(directory)

    def sign(self, content: bytes) -> bytes:
        return self._signing.sign(content)

    def unseal(self, sealed: bytes, context: bytes) -> bytes | None:
        try:
            return _SUITE.decrypt(sealed, self._sealing, info=context)
        except InvalidTag, ValueError:
            return None


def verify_signature(signing_key: bytes, signature: bytes, content: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(signing_key).verify(signature, content)
    except InvalidSignature:
        return False
    return True


def seal(sealing_key: bytes, content: bytes, context: bytes) -> bytes:
    return _SUITE.encrypt(content, X25519PublicKey.from_public_bytes(sealing_key), info=context)


def derive_federation_id(coordinator_key: bytes) -> str:
    """Return the federation id, a hash of the coordinator's signing key."""
    return hashlib.sha256(coordinator_key).hexdigest()[:16]
