"""`--source FILE`: a recording replayed in real time. Its events get the time of the replay."""

import heapq
import logging
from collections.abc import Iterator
from pathlib import Path
from threading import Event

from pqd_agent.analysis import find_energized_circuits
from pqd_agent.formats.recording import open_recording
from pqd_agent.signal_options import SignalOptions
from pqd_agent.signals import SampleBlock
from pqd_agent.sources.items import SampleBatch, Source, SourceItem
from pqd_agent.sources.pacing import BLOCK_S, throttle_batches
from pqd_shared.errors import InputError

log = logging.getLogger(__name__)


class ReplaySource(Source):
    def __init__(self, path: Path, options: SignalOptions) -> None:
        self._recording, self._zone = open_recording(path, options), options.get_zone()
        self._circuits, warnings = find_energized_circuits(self._recording)
        if not self._circuits:
            raise InputError(f"{path}: {warnings[0]}")
        for warning in warnings:
            log.warning("%s: %s", self._recording.name, warning)

    def read_items(self, stop: Event) -> Iterator[SourceItem]:
        # One pass for each circuit keeps the circuits in time order, whatever the file's block size.
        streams = [self._iter_batches(info.circuit) for info in self._circuits]
        batches = heapq.merge(*streams, key=lambda batch: batch.block.end_s)
        return throttle_batches(self._circuits, batches, self._zone, stop)

    def _iter_batches(self, circuit: int) -> Iterator[SampleBatch]:
        for _, block in self._recording.iter_blocks([circuit]):
            rate_hz, block_size = block.rate_hz, round(BLOCK_S * block.rate_hz)
            for index in range(0, len(block.values), block_size):
                values = block.values[index : index + block_size]
                yield SampleBatch(circuit, SampleBlock(values, rate_hz, block.start_s + index / rate_hz))
