"""The default MQTT broker of `serve`. It has no topic ACL, so it listens only on loopback."""

import logging
from pathlib import Path

from iotcore import Broker

from pqd_shared.addresses import Address, listen
from pqd_shared.errors import InputError, PqdError
from pqd_shared.files import load_or_create_secret, write_if_changed
from pqd_shared.limits import MAX_SITES
from pqd_shared.protocol.invites import BrokerConfig

log = logging.getLogger(__name__)
logging.getLogger("iotcore").setLevel(logging.WARNING)

_USER = "pqd"
# The broker keeps a log for each subscription. Small segments bound its memory.
_CONFIG = """\
id = 0

[router]
id = 0
max_connections = {connections}
max_outgoing_packet_count = 200
max_segment_size = 1048576
max_segment_count = 4

[router.custom_segment."pqd/+/up/+"]
max_segment_size = 8388608
max_segment_count = 4

[v4.1]
name = "pqd"
listen = "{address}"
next_connection_delay_ms = 1

[v4.1.connections]
connection_timeout_ms = 10000
max_payload_size = 131072
max_inflight_count = 100
auth = {{ {user} = "{password}" }}
"""


def check_loopback(address: Address) -> None:
    if not (address.ip and address.ip.is_loopback):
        raise InputError(
            f"The embedded broker listens on loopback only, not on {address.host}. "
            "For sites on other machines, set up Mosquitto with `pqd-coordinator broker-config`."
        )


class EmbeddedBroker:
    """Its port and password persist in `directory`, so that invites stay valid across restarts."""

    def __init__(self, directory: Path, address: Address | None) -> None:
        if address:
            check_loopback(address)
        with listen(address, "--listen", directory / "broker-port") as probe:  # iotcore rejects port 0.
            bound = Address(*probe.getsockname()[:2])
        password = load_or_create_secret(directory / "broker-password")
        self.config = BrokerConfig(host=bound.host, port=bound.port, username=_USER, password=password)
        config = _CONFIG.format(connections=MAX_SITES + 10, address=bound, user=_USER, password=password)
        write_if_changed(directory / "broker.toml", config.encode())
        self._broker = Broker(config_path=str(directory / "broker.toml"))
        self._start_broker()

    def restart_if_exited(self) -> None:
        if not self._broker.is_running:
            log.warning("The embedded broker stopped. Starting it again.")
            self._start_broker()

    def close(self) -> None:
        self._broker.stop()

    def _start_broker(self) -> None:
        try:
            self._broker.start()
        except (OSError, RuntimeError) as error:
            raise PqdError(f"The embedded broker did not start on {self.config}: {error}.") from None
