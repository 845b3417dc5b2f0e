"""Detects a hung monitor thread. A source with no data is not a hang: a restart would not help."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from threading import Event

from pqd_agent.sources.items import SampleBatch, SourceItem
from pqd_agent.sources.registry import ConfiguredSource

_HANG_TIMEOUT_S = 300.0  # Longer than a small board takes to analyse a long recording.


class LivenessMonitor:
    def __init__(self, stuck_s: float = _HANG_TIMEOUT_S) -> None:
        self._timeout_s = stuck_s
        self._due_s: float | None = None  # The deadline for the monitor thread's next progress.
        self._callback_due_s: float | None = None

    @property
    def is_alive(self) -> bool:
        return all(due_s is None or time.monotonic() < due_s for due_s in (self._due_s, self._callback_due_s))

    def wrap_callback[T](self, callback: Callable[[T], None]) -> Callable[[T], None]:
        """Return `callback`, which the writer's thread calls, under the same timeout."""

        def run_callback(argument: T) -> None:
            self._callback_due_s = time.monotonic() + self._timeout_s
            callback(argument)
            self._callback_due_s = None

        return run_callback

    def wrap_source(self, source: ConfiguredSource) -> ConfiguredSource:
        def read_items(stop: Event) -> Iterator[SourceItem]:
            for item in source.read_items(stop):
                self._due_s = time.monotonic() + self._timeout_s
                yield item
                # A `SampleBatch` is always followed by another, or by a `SourceTimeout`.
                overdue_s = time.monotonic() + source.options.stall_seconds + self._timeout_s
                self._due_s = overdue_s if isinstance(item, SampleBatch) else None

        return replace(source, read_items=read_items)
