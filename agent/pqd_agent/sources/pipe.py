"""`--source -` or a named pipe: an ADC's interleaved little-endian samples."""

import fcntl
import logging
import os
import re
import select
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from threading import Event

import numpy as np

from pqd_agent.samples import count_clipped, count_flat_tops, split_valid_segments
from pqd_agent.signal_options import SignalOptions
from pqd_agent.signals import CircuitInfo, SampleBlock
from pqd_agent.sources.framing import FrameDecoder
from pqd_agent.sources.items import POLL_S, SampleBatch, Source, SourceItem, SourceTimeout, SourceWarning
from pqd_agent.sources.loss_detection import Arrival, Chunk, LossDetector, StartupBacklog
from pqd_agent.time_base import MAX_JITTER_S, SYSTEM_CLOCKS, Clocks, TimeBase
from pqd_shared.errors import InputError
from pqd_shared.limits import MAX_VOLTS

log = logging.getLogger(__name__)

REALIGNED_WARNING = (
    "The pipe lost part of a sample frame, and was realigned to the waveform. "
    "Check that the writer sends whole frames, and that the phases are still in order."
)
DELAY_WARNING = (
    "Samples arrive over a second late, which delays alarms. Event times follow the sample count. "
    "Check --rate, and the link to the ADC."
)
_MAX_DELAY_S = 1.0
# Linux's unprivileged maximum. The default of 64 kB holds under a second, less than a slow fsync.
_PIPE_BYTES = 1 << 20
_BATCH_INTERVAL_S = 0.01  # Batching small writes saves CPU, within the 60 ms budget for an alarm.
_RECONNECT_TIMEOUT_S = 3.0  # A named pipe with no writer for this long has ended.
_TEXT_OR_FILE = re.compile(
    rb"RIFF....WAVE|\x93NUMPY|[ -~\t\r\n]{0,200}(\d[,;\s]+-?\d[-\d.eE,;\s]*){8}", re.DOTALL
)


class StreamDecoder:
    """Converts a pipe's bytes and their arrival times to source items. It does no I/O."""

    def __init__(self, name: str, options: SignalOptions, clocks: Clocks = SYSTEM_CLOCKS) -> None:
        rate_hz, nominal_v = options.rate, options.nominal
        assert rate_hz and nominal_v
        self._name, self._options, self._rate_hz, self._nominal_v = name, options, rate_hz, nominal_v
        self._phase_count = options.phases or 1
        self._sample_type = np.dtype(options.sample_type).newbyteorder("<")
        self._time_base = TimeBase(options.get_zone(), clocks)
        nominal_rms = nominal_v / abs(options.scale)
        self._frame_decoder = FrameDecoder(self._sample_type, self._phase_count, rate_hz, nominal_rms)
        self.bytes_per_s = rate_hz * self._frame_decoder.frame_bytes
        self._loss_detector = LossDetector(self._time_base, self.bytes_per_s, options.stall_seconds)
        self._backlog = StartupBacklog(self._time_base, self.bytes_per_s)
        self._is_delayed = False
        self._frame_count = 0  # Including lost frames.
        self._has_sent_info = False

    def decode_bytes(self, content: bytes, *, is_new_writer: bool = False) -> Iterator[SourceItem]:
        """Yield the items that `content`, which has just arrived, completes."""
        arrival_s = self._time_base.clocks.get_monotonic_s()
        if is_new_writer:
            self._frame_decoder.mark_gap(is_new_stream=True)
            yield from self._decode_chunks(self._loss_detector.add_first_chunk(content, arrival_s))
        else:
            yield from self._decode_arrivals(self._backlog.add_chunk(content, arrival_s))

    def flush_backlog(self, *, is_live: bool) -> Iterator[SourceItem]:
        """Yield the start-up backlog. `is_live` means that the writer is connected but idle."""
        return self._decode_arrivals(self._backlog.flush_arrivals(is_live=is_live))

    def flush_items(self) -> Iterator[SourceItem]:
        """Yield the buffered samples, because the input has stalled or ended."""
        yield from self.flush_backlog(is_live=False)
        yield from self._decode_chunks(self._loss_detector.flush_chunks())
        yield from self._decode_frames(b"", is_final=True)

    def _decode_arrivals(self, arrivals: list[Arrival]) -> Iterator[SourceItem]:
        for arrival in arrivals:
            is_full = len(arrival.content) > _PIPE_BYTES / 2
            chunks = self._loss_detector.add_chunk(arrival.content, arrival.arrival_s, is_buffer_full=is_full)
            yield from self._decode_chunks(chunks)
        if arrivals:
            was_delayed = self._is_delayed
            self._is_delayed = self._time_base.get_delay_s() > (MAX_JITTER_S if was_delayed else _MAX_DELAY_S)
            if self._is_delayed and not was_delayed:
                yield SourceWarning(DELAY_WARNING)

    def _decode_chunks(self, chunks: list[Chunk]) -> Iterator[SourceItem]:
        for chunk in chunks:
            if chunk.lost_s:
                yield from self._decode_frames(b"", is_final=True)
                self._frame_decoder.mark_gap(is_new_stream=False)
                self._frame_count += max(1, round(chunk.lost_s * self._rate_hz))
            yield from self._decode_frames(chunk.content)

    def _decode_frames(self, content: bytes, *, is_final: bool = False) -> Iterator[SourceItem]:
        for frames in self._frame_decoder.decode_bytes(content, is_final=is_final):
            volts = frames.values * self._options.scale
            if not self._has_sent_info:
                self._has_sent_info = True
                if (np.isfinite(volts) & (np.abs(volts) > MAX_VOLTS)).any():
                    log.warning("Some samples are out of range, and give gaps. Check --sample-type.")
                fields = tuple("ABC"[: self._phase_count]), self._options.frequency, self._nominal_v
                origin = self._time_base.get_origin()
                yield CircuitInfo(*fields, origin, key="pipe", name=self._name, time_base=self._time_base)
            if frames.skipped_count:
                yield SourceWarning(REALIGNED_WARNING)
            start_index = self._frame_count + frames.skipped_count
            self._frame_count = start_index + len(volts)
            yield from self._check_samples(SampleBlock(volts, self._rate_hz, start_index / self._rate_hz))

    def _check_samples(self, block: SampleBlock) -> Iterator[SampleBatch | SourceTimeout]:
        blocks = list(split_valid_segments(block))
        if not blocks:  # Input that is all NaN counts as a timeout.
            yield SourceTimeout(0)
        for segment in blocks:
            clipped_count = count_flat_tops(segment, self._nominal_v / 2)
            if self._sample_type.kind == "i":
                full_scale_v = np.iinfo(self._sample_type).max * abs(self._options.scale)
                clipped_count = max(clipped_count, count_clipped(segment.values, full_scale_v))
            yield SampleBatch(0, segment, clipped_count)


class PipeSource(Source):
    """Reads the named pipe or device at `path`, or standard input if `path` is empty."""

    def __init__(self, path: str, options: SignalOptions) -> None:
        options.require_nominal(spec := path or "-")
        if options.rate is None:
            raise InputError(f"--source {spec} has raw samples. Give their --rate, and --phases if not 1.")
        if options.channels:
            raise InputError(f"--source {spec} has no named channels. Give --phases in place of --channels.")
        if not path and os.isatty(0):
            raise InputError("--source - reads standard input, which is a terminal. Pipe samples into it.")
        self._path, self._options = Path(path).expanduser() if path else None, options
        self.phase_count = options.phases or 1
        self._decoder = StreamDecoder(self._path.name if self._path else "Standard input", options)

    def read_items(self, stop: Event) -> Iterator[SourceItem]:
        pipe, decoder = self._open_pipe(), self._decoder
        last_read_s, closed_s, is_first = time.monotonic(), None, True
        try:
            while not stop.is_set():
                if not select.select([pipe], [], [], POLL_S)[0]:
                    yield from decoder.flush_backlog(is_live=True)
                    if closed_s and time.monotonic() - closed_s > _RECONNECT_TIMEOUT_S:
                        break
                    if not closed_s and time.monotonic() - last_read_s > self._options.stall_seconds:
                        yield from decoder.flush_items()
                        yield SourceTimeout(0)
                elif content := _read_available(pipe):
                    if is_first:
                        self._check_header(content)
                    last_read_s = time.monotonic()
                    yield from decoder.decode_bytes(content, is_new_writer=closed_s is not None)
                    closed_s, is_first = None, False
                    if len(content) < _BATCH_INTERVAL_S * decoder.bytes_per_s:
                        time.sleep(_BATCH_INTERVAL_S / 2)
                elif content is not None:
                    if self._path is None or not self._path.is_fifo():
                        break
                    pipe, closed_pipe = self._open_pipe(), pipe  # Reopen first: a writer always has a reader.
                    os.close(closed_pipe)
                    yield from decoder.flush_items()
                    closed_s = time.monotonic()
            yield from decoder.flush_items()
        finally:
            os.close(pipe)

    def _check_header(self, content: bytes) -> None:
        if _TEXT_OR_FILE.match(content[:1024]):
            raise InputError(
                f"{self._path or 'Standard input'} carries text or a file's header, not raw samples. "
                f"Send raw {self._options.sample_type}, or give the file itself as --source."
            )

    def _open_pipe(self) -> int:
        pipe = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK) if self._path else os.dup(0)
        if sys.platform == "linux":
            with suppress(OSError):  # It may be a device or a file.
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        return pipe


def _read_available(pipe: int) -> bytes | None:
    """Return the available bytes: b"" at the end of input, and None if the read would block."""
    try:
        return os.read(pipe, _PIPE_BYTES)
    except BlockingIOError:
        return None
