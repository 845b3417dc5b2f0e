"""pqopen-lib in its minimal configuration: half-cycle RMS, and sag and swell detection."""

from typing import Any

import numpy as np
from daqopen.channelbuffer import AcqBuffer
from pqopen.eventdetector import EventController, EventDetectorLevelHigh, EventDetectorLevelLow
from pqopen.powersystem import PowerSystem

from pqd_agent.signals import SampleBlock
from pqd_shared.synthesis.stream.simulator import VoltageSimulator

_AGGREGATION_CYCLES = 10**9  # So large that its ten-cycle measurements never run.


class Pqopen:
    def __init__(self, supply: VoltageSimulator) -> None:
        self._channels = [AcqBuffer() for _ in range(supply.phases)]
        self._clock_us = AcqBuffer(dtype=np.int64)
        self._system = PowerSystem(
            self._channels[0], supply.rate_hz, nominal_frequency=supply.frequency_hz, nper=_AGGREGATION_CYCLES
        )
        for channel in self._channels:
            self._system.add_phase(u_channel=channel)
        self._system._update_calc_channels()  # Otherwise they exist only after the first block.
        self.rms = [self._system.output_channels[f"U{n + 1}_1p_hp_rms"] for n in range(supply.phases)]
        self._events = EventController(self._clock_us, supply.rate_hz)
        for rms in self.rms:
            for detector, limit_pu in (EventDetectorLevelLow, 0.9), (EventDetectorLevelHigh, 1.1):
                limit_v, hysteresis_v = limit_pu * supply.nominal_v, 0.02 * supply.nominal_v
                self._events.add_event_detector(detector(limit_v, hysteresis_v, rms))

    def feed_block(self, block: SampleBlock) -> list[Any]:
        """Process `block`. Return the events that are open or have just closed, one for each phase."""
        for channel, samples in zip(self._channels, block.values.T, strict=True):
            channel.put_data(samples)
        self._clock_us.put_data(1e6 * (block.start_s + np.arange(len(block.values)) / block.rate_hz))
        self._system.process()
        return list(self._events.process())
