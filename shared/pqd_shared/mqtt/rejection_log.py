"""Logs rejected messages, with a rate limit so that a flood cannot fill the disk."""

import logging
import time

from pqd_shared.protocol.frames import RejectedMessage

log = logging.getLogger(__name__)

_WINDOW_S = 60
_LINES_PER_WINDOW = 100


class RateLimitedLog:
    def __init__(self) -> None:
        self.total = 0
        self._logged: set[RejectedMessage] = set()
        self._suppressed_count = 0
        self._window_start_s = time.monotonic()

    def add(self, rejection: RejectedMessage) -> None:
        self.total += 1
        if time.monotonic() - self._window_start_s > _WINDOW_S:
            if self._suppressed_count:
                log.warning("Refused %d more messages like those above.", self._suppressed_count)
            self._logged, self._suppressed_count, self._window_start_s = set(), 0, time.monotonic()
        if rejection in self._logged or len(self._logged) >= _LINES_PER_WINDOW:
            self._suppressed_count += 1
        else:
            self._logged.add(rejection)
            log.warning("Refused a message from %s: %s.", rejection.sender, rejection.reason.rstrip("."))
