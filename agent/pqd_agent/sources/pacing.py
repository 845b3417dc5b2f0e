"""Real-time pacing of samples that are available in advance."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import tzinfo
from threading import Event

from pqd_agent.signals import CircuitInfo
from pqd_agent.sources.items import SampleBatch, SourceItem
from pqd_agent.time_base import TimeBase

BLOCK_S = 0.02  # One cycle at 50 Hz.


def throttle_batches(
    circuits: Iterable[CircuitInfo], batches: Iterable[SampleBatch], zone: tzinfo, stop: Event
) -> Iterator[SourceItem]:
    """Yield `circuits` with the current time as their origin, then each batch when its last sample is due."""
    start_s, time_base = time.monotonic(), TimeBase(zone)
    time_base.record_arrival(0.0, start_s)
    yield from (replace(circuit, origin=time_base.get_origin(), time_base=time_base) for circuit in circuits)
    for batch in batches:
        if stop.wait(start_s + batch.block.end_s - time.monotonic()):
            return
        time_base.record_arrival(batch.block.end_s, start_s + batch.block.end_s)
        yield batch
