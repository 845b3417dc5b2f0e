"""X.509 for the broker: one authority, which signs the broker's certificate and each client's."""

import ipaddress
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

# Validity is unbounded: a board with no real-time clock boots in 1970, a site cannot renew through a broker
# that rejects it, and an expired revocation list locks out every client. Revocation replaces expiry.
_NOT_BEFORE = datetime(1970, 1, 1, tzinfo=UTC)
_NOT_AFTER = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)  # RFC 5280's "no well-defined expiration".


@dataclass(frozen=True)
class KeyPair:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey

    @classmethod
    def from_pem(cls, pem: str) -> Self:
        key = load_pem_private_key(pem.encode(), None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        return cls(x509.load_pem_x509_certificate(pem.encode()), key)

    @property
    def certificate_pem(self) -> str:
        return self.certificate.public_bytes(Encoding.PEM).decode()

    @property
    def key_pem(self) -> str:
        return self.key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()

    @property
    def pem(self) -> str:
        return self.certificate_pem + self.key_pem


def create_authority(name: str) -> KeyPair:
    return _issue_certificate(None, name, [])


def create_client_certificate(authority: KeyPair, name: str) -> KeyPair:
    return _issue_certificate(authority, name, [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])])


def create_server_certificate(authority: KeyPair, hosts: Sequence[str]) -> KeyPair:
    """Issue a certificate for `hosts`. Its extended key usage prevents its use by a client."""
    names = x509.SubjectAlternativeName(map(_parse_host_name, dict.fromkeys(hosts)))
    return _issue_certificate(
        authority, "pqd broker", [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), names]
    )


def build_revocation_list(authority: KeyPair, serials: Iterable[int]) -> str:
    revoked = [x509.RevokedCertificateBuilder(serial, _NOT_BEFORE).build() for serial in serials]
    issuer = authority.certificate.subject
    builder = x509.CertificateRevocationListBuilder(issuer, _NOT_BEFORE, _NOT_AFTER, [], revoked)
    return builder.sign(authority.key, hashes.SHA256()).public_bytes(Encoding.PEM).decode()


def parse_revoked_serials(authority: KeyPair, pem: bytes) -> set[int]:
    """Return the serials in `pem`, or none unless it is a revocation list that `authority` signed."""
    try:
        revocation_list = x509.load_pem_x509_crl(pem)
    except ValueError:
        return set()
    is_trusted = revocation_list.is_signature_valid(authority.key.public_key())
    return {entry.serial_number for entry in revocation_list if is_trusted}


def _issue_certificate(authority: KeyPair | None, name: str, extensions: list[x509.ExtensionType]) -> KeyPair:
    key, is_authority = ec.generate_private_key(ec.SECP256R1()), authority is None
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    issuer, signer = (authority.certificate.subject, authority.key) if authority else (subject, key)
    usage = x509.KeyUsage(True, False, False, False, False, is_authority, is_authority, False, False)
    public_key, serial = key.public_key(), x509.random_serial_number()
    builder = x509.CertificateBuilder(issuer, subject, public_key, serial, _NOT_BEFORE, _NOT_AFTER)
    constraints = x509.BasicConstraints(is_authority, 0 if is_authority else None)
    builder = builder.add_extension(constraints, critical=True).add_extension(usage, critical=True)
    subject_id = x509.SubjectKeyIdentifier.from_public_key(public_key)
    issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    for extension in (subject_id, issuer_id, *extensions):
        builder = builder.add_extension(extension, critical=False)
    return KeyPair(builder.sign(signer, hashes.SHA256()), key)


def _parse_host_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
