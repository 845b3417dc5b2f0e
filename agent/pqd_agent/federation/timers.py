"""Heartbeat and retransmission timers. Links are metered, so retries back off exponentially."""

import math

from pqd_shared.protocol.rate_limits import FIRST_RETRY_S, Backoff


class HeartbeatTimer:
    def __init__(self) -> None:
        self.unanswered_count = 0
        self._backoff = Backoff()
        self._sent_s, self._due_s, self._requested_s = -math.inf, math.inf, math.inf

    def is_due(self, now_s: float) -> bool:
        return now_s >= min(self._due_s, self._requested_s)

    def record_sent(self, now_s: float) -> None:
        self._backoff.record_attempt(now_s)
        self._sent_s, self._due_s, self._requested_s = now_s, self._backoff.until_s, math.inf
        self.unanswered_count += 1

    def record_response(self, interval_s: float) -> None:
        self.unanswered_count, self._due_s = 0, self._sent_s + interval_s
        self.reset_backoff()

    def reset_backoff(self) -> None:
        self._backoff.reset()

    def request_heartbeat(self, now_s: float) -> None:
        """Schedule a heartbeat for a changed status. `record_response` does not cancel it."""
        self._requested_s = max(now_s, self._sent_s + FIRST_RETRY_S)

    def set_deadline(self, due_s: float) -> None:
        self._due_s = min(self._due_s, due_s)


class RetransmitTimer:
    """Schedules the retransmission of the chunks of one model or update."""

    def __init__(self) -> None:
        self._backoff = Backoff()
        self._min_acked_counter = 0  # A reply to an earlier heartbeat cannot distinguish loss from delay.
        self._missing: tuple[int, ...] = ()

    @property
    def retry_at_s(self) -> float:
        return self._backoff.until_s

    def is_due(self, acked_counter: int, now_s: float) -> bool:
        return acked_counter >= self._min_acked_counter and now_s >= self.retry_at_s

    def record_attempt(self, missing: tuple[int, ...], next_counter: int, now_s: float) -> None:
        if missing != self._missing:
            self._backoff.reset()
        self._backoff.record_attempt(now_s)
        self._missing, self._min_acked_counter = missing, next_counter
