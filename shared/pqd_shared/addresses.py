"""TCP addresses and listening sockets."""

import ipaddress
import socket
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from pqd_shared.errors import InputError, PqdError
from pqd_shared.files import write_atomically

LOOPBACK = "127.0.0.1"


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `HOST:PORT`, or `PORT` for the loopback address."""
        with suppress(ValueError):
            parts = urlsplit(f"//{text}" if ":" in text else f"//:{text}")
            if parts.port is not None and not parts.path:
                return cls(parts.hostname or LOOPBACK, parts.port)
        raise InputError(f"{text!r} is not an address. Write HOST:PORT, such as {LOOPBACK}:8700.")

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """The parsed `host`, or None if it is a host name."""
        with suppress(ValueError):
            return ipaddress.ip_address(LOOPBACK if self.host == "localhost" else self.host)
        return None


def listen(address: Address | None, option: str, port_path: Path) -> socket.socket:
    """Bind `address`. If it is None, bind loopback at the port in `port_path`, or store a free one there."""
    if address:
        try:
            return _bind_socket(address)
        except OSError as error:
            cause = (error.strerror or "").partition(" (")[0].lower()
            raise PqdError(f"Cannot listen on {address}: {cause}. Choose another with {option}.") from None
    with suppress(OSError, ValueError):
        return _bind_socket(Address(LOOPBACK, int(port_path.read_text())))
    listener = _bind_socket(Address(LOOPBACK, 0))
    write_atomically(port_path, b"%d\n" % listener.getsockname()[1])
    return listener


def _bind_socket(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    listener = socket.create_server(address, family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener
