"""Writes the monitor's output on a separate thread, so that the monitor does not wait for the disk."""

import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from pqd_agent.monitor.captures import Capture
from pqd_agent.monitor.records import BaselineWindow, EventProgress, MonitorOutput, UnfinishedTrend

log = logging.getLogger(__name__)

_MAX_PENDING_OUTPUTS = 200  # Each usually has one capture at most, of about 200 kB.
_WRITE_TIMEOUT_S = 1.0  # With a full queue, a write that takes longer means that the disk is blocked.
_BLOCKED_TIMEOUT_S = 30.0


class OutputWriter:
    """Calls `write_output` for each submitted output, in order. Its exceptions reach the submitter."""

    def __init__(self, write_output: Callable[[MonitorOutput], None]) -> None:
        self._write_output = write_output
        self._executor = ThreadPoolExecutor(1, "writer")
        self._pending: deque[Future[None]] = deque()
        self._write_start_s: float | None = None
        self._is_shedding = False

    @property
    def is_blocked(self) -> bool:
        start_s = self._write_start_s
        return start_s is not None and time.monotonic() - start_s > _BLOCKED_TIMEOUT_S

    def submit_output(self, output: MonitorOutput) -> None:
        """Queue `output`. While the disk is blocked, only its events, trends and coverage are queued."""
        while self._pending and self._pending[0].done():
            self._pending.popleft().result()
        if len(self._pending) < _MAX_PENDING_OUTPUTS:
            self._is_shedding = False
        # The wait is backpressure on input that is faster than real time.
        elif not self._is_shedding and wait([self._pending[0]], _WRITE_TIMEOUT_S).not_done:
            self._is_shedding = True
            log.warning("The disk does not respond. Events wait in memory, without their waveforms.")
        if self._is_shedding:
            output = output.exclude_records(Capture, BaselineWindow, EventProgress, UnfinishedTrend)
        if output:
            self._pending.append(self._executor.submit(self._run_write, output))

    def call_in_order[T](self, function: Callable[[], T]) -> T:
        """Run `function` after the queued writes and wait for it, since the store is not thread-safe."""
        return self._executor.submit(function).result()

    def close(self) -> None:
        self._executor.shutdown()
        while self._pending:
            self._pending.popleft().result()

    def _run_write(self, output: MonitorOutput) -> None:
        self._write_start_s = time.monotonic()
        try:
            self._write_output(output)
        finally:
            self._write_start_s = None
