"""The --broker options: the URL of an operator's own broker, and its credentials."""

import os
from pathlib import Path
from urllib.parse import unquote, urlsplit

from pydantic import BaseModel, ConfigDict, Field

from pqd_shared.errors import InputError
from pqd_shared.mqtt.client import create_tls_context
from pqd_shared.protocol.invites import BrokerConfig
from pqd_shared.secret_files import read_secret
from pqd_shared.tables.text import decode_text

PASSWORD_VARIABLE = "PQD_BROKER_PASSWORD"
_USES_TLS = {"mqtt": False, "tcp": False, "mqtts": True, "ssl": True}


class BrokerOptions(BaseModel):
    model_config = ConfigDict(frozen=True)

    broker: str | None = Field(default=None, repr=False)  # It may hold a password.
    broker_ca: Path | None = None
    broker_certificate: Path | None = None
    broker_key: Path | None = None
    broker_password_file: Path | None = None

    def to_broker_config(
        self, password_variable: str | None = PASSWORD_VARIABLE, name: str = "broker"
    ) -> BrokerConfig | None:
        """Return None if `broker` is unset. `name` is the option's name in error messages."""
        files = self.broker_ca, self.broker_certificate, self.broker_key
        if not self.broker:
            if any(files) or self.broker_password_file:
                raise InputError(f"The --{name}-... options belong to a broker. Give --{name} URL as well.")
            return None
        config = _parse_broker_url(self.broker, name)
        if any(files) and not config.tls:
            raise InputError(f"Certificates are for TLS, and {config} has none. Write mqtts:// in --{name}.")
        if self.broker_password_file and not config.username:
            raise InputError(f"A password needs a user. Write --{name} as {config.scheme}://USER@HOST:PORT.")
        password = config.password or (password_variable and os.environ.get(password_variable)) or None
        if self.broker_password_file:
            password = read_secret(self.broker_password_file)
        ca, certificate, key = (path and decode_text(path.read_bytes()).strip() + "\n" for path in files)
        credentials = {
            "password": password if config.username else None,
            "ca": ca and _extract_certificates(ca),
            "certificate": (certificate or "") + (key or "") or None,
        }
        config = config.model_copy(update=credentials)
        if config.tls:
            create_tls_context(config)  # Validates the PEM files.
        return config


def _parse_broker_url(url: str, name: str) -> BrokerConfig:
    try:
        parts = urlsplit(url if "//" in url else f"mqtt://{url}")
        tls = _USES_TLS[parts.scheme]
        if not parts.hostname or parts.path.strip("/") or parts.query or parts.fragment:
            raise ValueError(url)
        parts.hostname.encode("idna")  # Raises for an empty or overlong DNS label.
        return BrokerConfig(
            host=parts.hostname,
            port=parts.port or (8883 if tls else 1883),
            tls=tls,
            username=unquote(parts.username or "") or None,
            password=unquote(parts.password or "") or None,
        )
    except KeyError, ValueError:
        # The URL is not repeated, because it may hold a password.
        raise InputError(
            f"--{name} is not a broker's URL. Write mqtt://HOST:PORT or mqtts://USER@HOST:PORT."
        ) from None


def _extract_certificates(pem: str) -> str:
    """Strip comments and private keys from the bundle `pem`, because the result goes into invites."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    try:
        certificates = x509.load_pem_x509_certificates(pem.encode())
    except ValueError:
        raise InputError("The broker's CA file holds no certificate. Give it in PEM form.") from None
    return "".join(certificate.public_bytes(Encoding.PEM).decode() for certificate in certificates)
