"""A token bucket for peers' requests, and exponential backoff for retries."""

import math

FIRST_RETRY_S = 2.0
LONGEST_RETRY_S = 600.0  # Links are metered, and a restarted coordinator requests heartbeats.


class TokenBucket:
    def __init__(self, burst: float, per_s: float) -> None:
        self._burst, self._per_s = burst, per_s
        self._tokens, self._updated_s = burst, -math.inf

    def try_consume(self, now_s: float, amount: float = 1) -> bool:
        self._tokens = min(self._burst, self._tokens + (now_s - self._updated_s) * self._per_s)
        self._updated_s = now_s
        if self._tokens < amount:
            return False
        self._tokens -= amount
        return True

    def refill(self) -> None:
        self._tokens = self._burst


class Backoff:
    """Each consecutive attempt doubles the delay before the next."""

    def __init__(self) -> None:
        self.until_s = -math.inf
        self._delay_s = FIRST_RETRY_S

    def record_attempt(self, now_s: float) -> None:
        self.until_s, self._delay_s = now_s + self._delay_s, min(2 * self._delay_s, LONGEST_RETRY_S)

    def reset(self) -> None:
        self.until_s, self._delay_s = -math.inf, FIRST_RETRY_S
