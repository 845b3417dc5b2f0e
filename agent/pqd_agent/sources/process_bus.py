"""`--source sv:INTERFACE`: live IEC 61850-9-2LE. It only receives, and needs Linux and CAP_NET_RAW."""

import logging
import select
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from queue import Empty, Full, Queue
from threading import Event, Thread

import numpy as np

from pqd_agent.formats.circuits import select_circuit
from pqd_agent.formats.identity import get_stated_phases, identify_circuit
from pqd_agent.formats.pcap.sampled_values import SampledValueDecoder, list_voltage_channels
from pqd_agent.formats.pcap.sv_frames import ETHERTYPE, Frame, StreamId, strip_tags
from pqd_agent.samples import split_valid_segments
from pqd_agent.signal_options import SignalOptions
from pqd_agent.signals import CircuitInfo, SampleBlock
from pqd_agent.sources.items import POLL_S, SampleBatch, Source, SourceItem, SourceTimeout, SourceWarning
from pqd_agent.sources.valid_phases import PhaseSelector
from pqd_agent.time_base import SYSTEM_CLOCKS, Clocks, TimeBase
from pqd_shared.errors import InputError

log = logging.getLogger(__name__)

# Linux constants that the socket module lacks.
_SOL_PACKET, _ADD_MEMBERSHIP, _PROMISCUOUS, _SO_TIMESTAMP = 263, 1, 1, 29
_ETH_P_ALL = 3  # Bound to 0x88BA alone, a socket would miss the frames behind a VLAN tag.
_TIMEVAL = struct.Struct("@ll")
_BUFFER_BYTES = 8 << 20  # Capped by net.core.rmem_max, which often holds only 0.1 s of one stream.
_MAX_FRAME_BYTES = 2048
_BATCH_INTERVAL_S = 0.015  # Batching saves CPU, within the 60 ms budget for an alarm.
_BATCH_FRAMES = 4096
_MAX_QUEUED_BATCHES = 200  # Three seconds of frames, to outlast a slow fsync.
_STREAM_DISCOVERY_S = 0.3  # Streams that arrive within this time are numbered in order of name.


@dataclass
class _CircuitState:
    stream_id: StreamId
    number: int
    selector: PhaseSelector
    time_base: TimeBase
    columns: tuple[int, ...] = ()  # The voltage columns of its latest CircuitInfo.
    last_sample_s: float | None = None  # Monotonic time.
    has_invalid_warning: bool = False


class StreamReader:
    """Converts frames to source items, with no I/O. Each selected stream is one circuit."""

    def __init__(self, options: SignalOptions, clocks: Clocks = SYSTEM_CLOCKS) -> None:
        self._options, self._clocks = options, clocks
        self._decoder = SampledValueDecoder.from_options(options)
        self._circuits: dict[StreamId, _CircuitState | None] = {}  # None for a stream that is not monitored.
        self._warning_count = 0

    def read_frames(self, frames: list[Frame]) -> Iterator[SourceItem]:
        """`frames` carry monotonic arrival times. Pass an empty list to check for timeouts."""
        deadline_s = self._clocks.get_monotonic_s() - self._options.stall_seconds
        for stream_id, block in sorted(self._decoder.decode_frames(frames), key=lambda item: item[0]):
            if stream_id not in self._circuits:
                yield from self._register_stream(stream_id)
            if circuit := self._circuits[stream_id]:
                circuit.time_base.record_arrival(*self._decoder.get_latest_arrival(stream_id))
                yield from self._read_block(circuit, block)
        warnings = list(self._decoder.warnings.values())[self._warning_count :]
        self._warning_count += len(warnings)
        yield from map(SourceWarning, warnings)
        for circuit in self._circuits.values():
            if circuit and circuit.last_sample_s is not None and circuit.last_sample_s < deadline_s:
                yield SourceTimeout(circuit.number)

    def _register_stream(self, stream_id: StreamId) -> Iterator[SourceWarning]:
        channels, selection, name = list_voltage_channels(stream_id), self._options.channels, stream_id.name
        self._circuits[stream_id] = None
        is_selected = any(name.casefold() in selector.casefold() for selector in selection or ())
        if stream_id.is_simulated and not is_selected:
            yield SourceWarning(f"Stream {name!r} is a test set's. To monitor it, name it in --channels.")
            return
        try:
            channels = select_circuit(channels, selection, name) if selection else channels
        except InputError:
            log.info("Stream %r is ignored, because --channels does not select it.", name)
            return
        self._circuits[stream_id] = _CircuitState(
            stream_id,
            sum(circuit is not None for circuit in self._circuits.values()),
            PhaseSelector(tuple(channel.column for channel in channels)),
            TimeBase(self._options.get_zone(), self._clocks),
        )

    def _read_block(self, circuit: _CircuitState, block: SampleBlock) -> Iterator[SourceItem]:
        for columns, selected in circuit.selector.select_columns(block):
            if columns != circuit.columns:
                circuit.columns = columns
                yield from self._emit_circuit_info(circuit)
            scaled = replace(selected, values=selected.values * self._options.scale)
            for segment in split_valid_segments(scaled):
                circuit.last_sample_s = self._clocks.get_monotonic_s()
                yield SampleBatch(circuit.number, segment)
        if not circuit.columns and not circuit.has_invalid_warning and not np.isfinite(block.values).any():
            circuit.has_invalid_warning = True
            yield SourceWarning(
                f"Stream {circuit.stream_id.name!r} marks every voltage invalid. Check the merging unit."
            )

    def _emit_circuit_info(self, circuit: _CircuitState) -> Iterator[CircuitInfo | SourceWarning]:
        """Yield a new CircuitInfo for `circuit.columns`, the phases that are now valid."""
        all_channels = list_voltage_channels(circuit.stream_id)
        channels = tuple(all_channels[column] for column in circuit.columns)
        key, name = identify_circuit(channels, all_channels, Path())
        if invalid := [all_channels[column].name for column in circuit.selector.get_invalid_columns()]:
            yield SourceWarning(f"{', '.join(invalid)}: marked invalid. The rest is monitored as {name!r}.")
        yield CircuitInfo(
            tuple(channel.name for channel in channels),
            self._options.frequency,
            self._options.nominal,
            circuit.time_base.get_origin(),
            circuit.number,
            key=key,
            name=name,
            time_base=circuit.time_base,
            stated_phases=get_stated_phases(channels),
        )


class ProcessBusSource(Source):
    def __init__(self, interface: str, options: SignalOptions) -> None:
        options.require_nominal(f"sv:{interface}")
        self._interface = interface
        self._socket = self._open_socket()
        self._queue: Queue[list[Frame]] = Queue(_MAX_QUEUED_BATCHES)
        self._reader = StreamReader(options)
        self._drained_s = time.monotonic()  # When the socket was last seen to be empty.

    def read_items(self, stop: Event) -> Iterator[SourceItem]:
        finished = Event()
        receiver = Thread(target=self._run_receiver, args=(finished,), name="process bus", daemon=True)
        receiver.start()
        is_first_batch = True
        try:
            while not stop.is_set():
                frames = self._drain_queue()
                if frames and is_first_batch:
                    is_first_batch = False
                    stop.wait(_STREAM_DISCOVERY_S)
                    frames += self._drain_queue()
                yield from self._reader.read_frames(frames)
        finally:
            finished.set()
            receiver.join()
            self._socket.close()

    def _run_receiver(self, finished: Event) -> None:
        """Drain the socket on a separate thread, since its buffer can overflow during an fsync."""
        while not finished.wait(_BATCH_INTERVAL_S):
            if frames := self._receive_frames():
                with suppress(Full):  # Dropped frames become a gap event.
                    self._queue.put_nowait(frames)
            else:
                self._refresh_socket()
                select.select([self._socket], [], [], POLL_S)

    def _drain_queue(self) -> list[Frame]:
        try:
            first = self._queue.get(timeout=POLL_S)
        except Empty:
            return []
        return first + [frame for _ in range(self._queue.qsize()) for frame in self._queue.get()]

    def _open_socket(self) -> socket.socket:
        if not hasattr(socket, "AF_PACKET"):
            raise InputError("sv: needs Linux. Elsewhere, capture to a file and use `pqd-agent analyze`.")
        try:
            index = socket.if_nametoindex(self._interface)
        except OSError, ValueError:
            names = ", ".join(name for _, name in socket.if_nameindex())
            raise InputError(f"There is no interface {self._interface!r}. Use one of {names}.") from None
        try:
            listener = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
        except PermissionError:
            raise InputError(
                f"Listening on {self._interface} needs CAP_NET_RAW. Grant it to the service, as with "
                "AmbientCapabilities=CAP_NET_RAW in systemd."
            ) from None
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        listener.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
        # All-multicast is not enough: a card filters unregistered VLANs unless it is promiscuous.
        listener.setsockopt(_SOL_PACKET, _ADD_MEMBERSHIP, struct.pack("iHH8x", index, _PROMISCUOUS, 0))
        listener.bind((self._interface, _ETH_P_ALL))
        listener.setblocking(False)
        return listener

    def _refresh_socket(self) -> None:
        """A reconnected adapter has its old name but a new interface index."""
        if self._socket.getsockname()[0] != self._interface:
            with suppress(InputError, OSError):
                self._socket, old_socket = self._open_socket(), self._socket
                old_socket.close()

    def _receive_frames(self) -> list[Frame]:
        """Return the buffered frames, with the kernel's wall-clock timestamps converted to monotonic time."""
        frames: list[Frame] = []
        ancillary_bytes = socket.CMSG_SPACE(_TIMEVAL.size)
        earliest_s, start_s = self._drained_s, time.monotonic()
        try:
            for _ in range(_BATCH_FRAMES):
                packet, ancillary, _, _ = self._socket.recvmsg(_MAX_FRAME_BYTES, ancillary_bytes)
                if (content := strip_tags(packet[12:])).startswith(ETHERTYPE):
                    timeval = _TIMEVAL.unpack(ancillary[0][2]) if ancillary else (time.time(), 0)
                    frames.append((timeval[0] + timeval[1] / 1e6, content))
        except OSError:  # The buffer is empty, or the link is down.
            self._drained_s = start_s
        latest_s = time.monotonic()
        offset_s = latest_s - time.time()
        # The bounds limit the error of a frame timestamped just before a step of the wall clock.
        return [(min(max(unix_s + offset_s, earliest_s), latest_s), content) for unix_s, content in frames]
