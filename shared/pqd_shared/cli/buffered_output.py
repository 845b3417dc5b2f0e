"""Standard output and standard error for a service: writing never blocks and never raises."""

import atexit
import io
import logging
import os
import select
import sys
import threading
import time
from collections import deque
from typing import TextIO

log = logging.getLogger(__name__)

MAX_BUFFERED_BYTES = 16_000_000  # About 30,000 event lines.
_RETRY_INTERVAL_S = 1.0
# At exit, how long a reader may accept nothing before the remaining lines are dropped.
_DRAIN_TIMEOUT_S = 30.0
_SHUTDOWN_TIMEOUT_S = 1.0  # The total wait, once a signal has asked the process to stop.
_POLL_INTERVAL_S = 0.005


class BufferedOutput(io.TextIOBase):
    """Queues whole lines for a daemon thread, which writes them to the file descriptor of `stream`."""

    def __init__(self, stream: TextIO, name: str, max_bytes: int = MAX_BUFFERED_BYTES) -> None:
        self._stream, self._name, self._max_bytes = stream, name, max_bytes
        self._descriptor = stream.fileno()
        self._condition = threading.Condition()
        self._partial_line = ""
        self._chunks: deque[bytes] = deque()
        self._buffered_bytes = 0
        self._dropped_line_count = 0
        self._has_failed = False
        self._last_write_s = 0.0
        threading.Thread(target=self._write_chunks, name=name, daemon=True).start()

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, text: str) -> int:
        with self._condition:
            lines, newline, self._partial_line = (self._partial_line + text).rpartition("\n")
            chunk = (lines + newline).encode(self._stream.encoding, "backslashreplace")
            if self._buffered_bytes + len(chunk) > self._max_bytes:
                self._dropped_line_count += chunk.count(b"\n")
            elif chunk:
                self._chunks.append(chunk)
                self._buffered_bytes += len(chunk)
                self._condition.notify()
        return len(text)

    def drain_buffer(self, shutdown: threading.Event) -> None:
        """Wait until the queued lines are written, writing fails, or a timeout expires."""
        start_s = last_running_s = time.monotonic()
        while self._chunks and not self._has_failed:
            now_s = time.monotonic()
            if not shutdown.is_set():
                last_running_s = now_s
            is_stalled = now_s - max(start_s, self._last_write_s) > _DRAIN_TIMEOUT_S
            if is_stalled or now_s - last_running_s > _SHUTDOWN_TIMEOUT_S:
                break
            time.sleep(_POLL_INTERVAL_S)
        with self._condition:
            self._dropped_line_count += sum(chunk.count(b"\n") for chunk in self._chunks)
        self._log_dropped_lines()

    def _write_chunks(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._chunks)
            self._write_chunk(self._chunks[0])
            with self._condition:
                self._buffered_bytes -= len(self._chunks.popleft())
            if not self._chunks:
                self._log_dropped_lines()

    def _write_chunk(self, chunk: bytes) -> None:
        """Retry until all of `chunk` is written, so that a disk that was full gets no partial line."""
        while chunk:
            try:
                chunk = chunk[os.write(self._descriptor, chunk) :]
                self._has_failed, self._last_write_s = False, time.monotonic()
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError as error:
                if not self._has_failed:
                    log.warning("Cannot write to %s: %s. The service continues.", self._name, error.strerror)
                self._has_failed = True
                time.sleep(_RETRY_INTERVAL_S)

    def _log_dropped_lines(self) -> None:
        with self._condition:
            line_count, self._dropped_line_count = self._dropped_line_count, 0
        if line_count:
            log.warning("%d lines could not be written to %s, and were dropped.", line_count, self._name)


def buffer_standard_streams(shutdown: threading.Event) -> None:
    """Replace `sys.stdout` and `sys.stderr` until exit. `shutdown` shortens the wait for them at exit."""
    # Exit handlers run in reverse order, so standard error can still report on standard output.
    for attribute, name in ("stderr", "standard error"), ("stdout", "standard output"):
        stream = getattr(sys, attribute)
        if stream is None:  # The descriptor was closed before the process started.
            setattr(sys, attribute, open(os.devnull, "w"))  # noqa: PTH123, SIM115
        elif stream is getattr(sys, f"__{attribute}__"):
            output = BufferedOutput(stream, name)
            setattr(sys, attribute, output)
            atexit.register(output.drain_buffer, shutdown)
            for handler in logging.root.handlers:
                if isinstance(handler, logging.StreamHandler) and handler.stream is stream:
                    handler.setStream(output)
