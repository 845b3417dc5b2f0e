"""The queue of a service's main loop. When full it drops messages, which the protocol requests again."""

import queue
import threading
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass

from pqd_shared.limits import INBOX_BYTES, INBOX_BYTES_PER_SENDER

_BYTES_PER_ITEM = 400  # The memory overhead of one queued message.


@dataclass(frozen=True)
class Received:
    topic: str
    payload: bytes


@dataclass(frozen=True)
class Connected:
    """The client has connected or reconnected, and subscribed. Earlier messages may have been lost."""


class Inbox:
    """Each of `senders` has its own byte quota. All unknown senders share one quota."""

    def __init__(self) -> None:
        self.senders: Container[str] = ()  # Matched against the last level of the topic.
        self._queue: queue.SimpleQueue[tuple[object, str | None, int]] = queue.SimpleQueue()
        self._bytes_by_sender: Counter[str | None] = Counter()
        self._total_bytes = 0
        self._lock = threading.Lock()

    def put(self, item: object) -> None:
        sender, size_bytes = None, 0
        if isinstance(item, Received):
            name = item.topic.rpartition("/")[2]
            sender = name if name in self.senders else None
            size_bytes = len(item.topic) + len(item.payload) + _BYTES_PER_ITEM
            with self._lock:
                free_bytes = INBOX_BYTES_PER_SENDER - self._bytes_by_sender[sender]
                if size_bytes > min(free_bytes, INBOX_BYTES - self._total_bytes):
                    return
                self._count_bytes(sender, size_bytes)
        self._queue.put((item, sender, size_bytes))

    def get(self, timeout_s: float) -> object | None:
        try:
            item, sender, size_bytes = self._queue.get(timeout=timeout_s)
        except queue.Empty:
            return None
        with self._lock:
            self._count_bytes(sender, -size_bytes)
        return item

    def _count_bytes(self, sender: str | None, size_bytes: int) -> None:
        self._total_bytes += size_bytes
        self._bytes_by_sender[sender] += size_bytes
