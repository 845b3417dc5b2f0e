"""`--source demo`: a simulated three-phase supply with periodic disturbances."""

from collections.abc import Iterator
from threading import Event

from pqd_agent.signal_options import SignalOptions
from pqd_agent.signals import CircuitInfo, SampleBlock
from pqd_agent.sources.items import SampleBatch, Source, SourceItem
from pqd_agent.sources.pacing import BLOCK_S, throttle_batches
from pqd_shared.synthesis.stream.disturbances import iter_demo_disturbances
from pqd_shared.synthesis.stream.simulator import VoltageSimulator


class DemoSource(Source):
    def __init__(self, _argument: str, options: SignalOptions) -> None:
        defaults = VoltageSimulator()
        self._options = options
        self._simulator = VoltageSimulator(
            rate_hz=options.rate or defaults.rate_hz,
            frequency_hz=options.frequency or defaults.frequency_hz,
            nominal_v=options.nominal or defaults.nominal_v,
        )

    def read_items(self, stop: Event) -> Iterator[SourceItem]:
        simulator, rate_hz = self._simulator, self._simulator.rate_hz
        block_size = round(BLOCK_S * rate_hz)
        blocks = simulator.iter_blocks(block_size, iter_demo_disturbances(simulator.seed))
        batches = (
            SampleBatch(0, SampleBlock(volts, rate_hz, index * block_size / rate_hz))
            for index, volts in enumerate(blocks)
        )
        nominals = simulator.frequency_hz, simulator.nominal_v
        circuit = CircuitInfo(("A", "B", "C"), *nominals, key="demo", name="Demo supply")
        return throttle_batches([circuit], batches, self._options.get_zone(), stop)
