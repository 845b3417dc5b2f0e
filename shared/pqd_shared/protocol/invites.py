"""The invite file: the broker, the coordinator's public keys, and a single-use enrolment key."""

import json
from datetime import datetime
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field

from pqd_shared.errors import InputError
from pqd_shared.files import write_atomically
from pqd_shared.limits import MAX_INVITE_BYTES
from pqd_shared.protocol.keys import KEY_BYTES, derive_federation_id

# In the coordinator's state directory, for sites on the same host.
LOCAL_INVITE = "local-invite.json"
LOCAL_ACCOUNT = "broker-account.json"  # The coordinator's, on an operator's own broker. It is in no invite.
AUTHORITY = "authority.db"  # Signs certificates for the broker that `broker-config` sets up.

Key = Annotated[bytes, Field(min_length=KEY_BYTES, max_length=KEY_BYTES)]


class BrokerConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    host: str
    port: Annotated[int, Field(ge=1, le=65535)]
    tls: bool = False
    username: str | None = None
    password: str | None = Field(default=None, repr=False)
    ca: str | None = Field(default=None, repr=False)  # PEM. Without it, TLS trusts the system's authorities.
    certificate: str | None = Field(default=None, repr=False)  # PEM, with its private key.

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"

    @property
    def scheme(self) -> str:
        return "mqtts" if self.tls else "mqtt"

    @property
    def has_account(self) -> bool:
        return bool(self.username or self.certificate)

    def with_account(self, other: BrokerConfig | None) -> Self:
        """Return a copy with the credentials of `other`, or with none."""
        fields = "username", "password", "certificate"
        return self.model_copy(update={name: other and getattr(other, name) for name in fields})

    def merge_defaults(self, other: BrokerConfig) -> Self:
        """Return a copy that takes a missing CA or account from `other`."""
        merged = self.model_copy(update={"ca": self.ca or other.ca})
        return merged if self.has_account else merged.with_account(other)


class Invite(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="hex", val_json_bytes="hex")

    site: str | None  # None in the local invite, which is valid for any name.
    expires: datetime | None  # Informational: the coordinator enforces its stored expiry.
    broker: BrokerConfig
    signing_key: Key  # The coordinator's.
    sealing_key: Key
    secret: Annotated[bytes, Field(min_length=2 * KEY_BYTES, max_length=2 * KEY_BYTES, repr=False)]

    @property
    def federation(self) -> str:
        return derive_federation_id(self.signing_key)

    def with_broker(self, broker: BrokerConfig) -> Self:
        return self.model_copy(update={"broker": broker})

    def to_bytes(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"

    def write(self, path: Path) -> None:
        write_atomically(path, self.to_bytes())

    @classmethod
    def read(cls, path: Path) -> Self:
        with path.open("rb") as file:
            content = file.read(MAX_INVITE_BYTES)
        try:
            return cls.model_validate(json.loads(content))  # Accepts the UTF-16 of a PowerShell redirection.
        except ValueError, RecursionError:
            raise InputError(
                f"{path} is not an invite, or is damaged. "
                "Make one with `pqd-coordinator invite SITE --out FILE`."
            ) from None
