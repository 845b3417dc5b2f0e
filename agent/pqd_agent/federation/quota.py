"""A site's monthly data quota."""

from collections.abc import Mapping
from datetime import UTC, datetime

from pqd_shared.mqtt.client import KEEPALIVE_S

# The overhead of MQTT, its acknowledgements, TLS and TCP/IP, rounded up.
_BYTES_PER_MESSAGE = 260
_PACKET_OVERHEAD = 1.06
_BYTES_PER_KEEPALIVE = 210
_BYTES_PER_CONNECTION = 7_000


class DataQuota:
    def __init__(self, budget_bytes: float, bytes_by_month: Mapping[str, int]) -> None:
        self._budget_bytes = budget_bytes
        self._bytes_by_month: dict[str, float] = dict(bytes_by_month)

    @property
    def used_bytes(self) -> int:
        return round(self._bytes_by_month.get(_get_month(), 0))

    @property
    def is_exhausted(self) -> bool:
        return self.used_bytes >= self._budget_bytes

    def to_json(self) -> dict[str, int]:
        """Return the bytes of the last 12 months, so that a clock step cannot reset a month's count."""
        return {month: round(self._bytes_by_month[month]) for month in list(self._bytes_by_month)[-12:]}

    def count_message(self, topic: str, payload: bytes) -> None:
        self._add_bytes((len(topic) + len(payload)) * _PACKET_OVERHEAD + _BYTES_PER_MESSAGE)

    def count_connection(self) -> None:
        self._add_bytes(_BYTES_PER_CONNECTION)

    def count_keepalives(self, duration_s: float) -> None:
        self._add_bytes(duration_s / KEEPALIVE_S * _BYTES_PER_KEEPALIVE)

    def _add_bytes(self, size_bytes: float) -> None:
        month = _get_month()
        self._bytes_by_month[month] = self._bytes_by_month.get(month, 0) + size_bytes


def _get_month() -> str:
    return datetime.now(UTC).strftime("%Y-%m")
