"""The certificate authority that `broker-config` creates, and the certificates that it has issued."""

from pathlib import Path

from pqd_shared.mqtt.certificates import (
    KeyPair,
    build_revocation_list,
    create_client_certificate,
    parse_revoked_serials,
)
from pqd_shared.protocol.invites import AUTHORITY, BrokerConfig
from pqd_shared.storage.database import Store

_MIGRATIONS = (
    Store.STATE_TABLE
    + """
    CREATE TABLE certificates (
        serial TEXT NOT NULL UNIQUE,
        name TEXT NOT NULL,
        invite_key BLOB,  -- of the invite that carries it
        revoked INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX certificates_by_name ON certificates (name)
    """,
)


class CertificateAuthority(Store):
    """Its state holds `pair` (PEM), the broker's `hosts` and `port`, and the `directory` of its files."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory / AUTHORITY, _MIGRATIONS)

    @property
    def pair(self) -> KeyPair:
        return KeyPair.from_pem(self.get("pair"))

    def get_broker_address(self) -> BrokerConfig:
        """Return the broker's address and CA certificate, without a client credential."""
        ca = self.pair.certificate_pem
        return BrokerConfig(host=self.get("hosts")[0], port=self.get("port"), tls=True, ca=ca)

    def is_issuer_of(self, broker: BrokerConfig) -> bool:
        return bool(self.get("pair")) and broker.ca == self.pair.certificate_pem

    def issue_certificate(self, name: str, invite_key: bytes | None = None) -> str:
        """Return a client certificate for `name` and its key, as PEM. Call inside a transaction."""
        key_pair = create_client_certificate(self.pair, name)
        row = (str(key_pair.certificate.serial_number), name, invite_key)
        self.db.execute("INSERT INTO certificates (serial, name, invite_key) VALUES (?, ?, ?)", row)
        return key_pair.pem

    def list_serials(self, name: str, before: bytes | None = None) -> list[str]:
        """Return the valid serials of `name`: all, or those issued before the invite with key `before`."""
        query = """
            SELECT serial FROM certificates WHERE name = ?1 AND NOT revoked
            AND (?2 IS NULL OR rowid < (SELECT rowid FROM certificates WHERE name = ?1 AND invite_key = ?2))
        """
        return [serial for (serial,) in self.db.execute(query, (name, before))]

    def get_invite_serials(self, name: str, invite_key: bytes) -> list[str]:
        query = "SELECT serial FROM certificates WHERE name = ? AND invite_key = ? AND NOT revoked"
        return [serial for (serial,) in self.db.execute(query, (name, invite_key))]

    def revoke_serials(self, serials: list[str]) -> None:
        """Call inside a transaction."""
        self.db.executemany("UPDATE certificates SET revoked = 1 WHERE serial = ?", zip(serials))

    def build_revocation_list(self, previous_crl: bytes) -> str:
        """Return a CRL that also has the serials of `previous_crl`, which a restored database may lack."""
        rows = self.db.execute("SELECT serial FROM certificates WHERE revoked")
        revoked = {int(serial) for (serial,) in rows} | parse_revoked_serials(self.pair, previous_crl)
        return build_revocation_list(self.pair, sorted(revoked))
