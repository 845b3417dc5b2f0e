"""Readiness and watchdog notifications for systemd (sd_notify)."""

import os
import socket
import time
from contextlib import suppress

_NOTIFICATIONS_PER_TIMEOUT = 4


class Watchdog:
    """A no-op without systemd. Call `notify_alive` from the main loop, so that a hang causes a restart."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._interval_s = int(os.environ.get("WATCHDOG_USEC") or 0) / 1e6 / _NOTIFICATIONS_PER_TIMEOUT
        self._next_s = 0.0

    def notify_ready(self) -> None:
        self._send_state(b"READY=1")

    def notify_alive(self) -> None:
        if self._interval_s and (now_s := time.monotonic()) >= self._next_s:
            self._next_s = now_s + self._interval_s
            self._send_state(b"WATCHDOG=1")

    def _send_state(self, state: bytes) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notifier:
                notifier.sendto(state, socket.MSG_DONTWAIT, self._address)
