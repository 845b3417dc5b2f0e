"""Three phases from samples to events: the whole monitor against pqopen-lib's RMS and event detection."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pqd_agent.models import load_classifier
from pqd_agent.signals import SampleBlock
from pqd_lab.bench.monitor import LIVE_BLOCK_S
from pqd_lab.bench.peers.comparison import Comparison
from pqd_lab.bench.peers.pqopen_system import Pqopen
from pqd_lab.bench.timing import time_interleaved
from pqd_lab.testing.monitor_trials import REALISTIC_SUPPLY, create_monitor
from pqd_shared.errors import PqdError
from pqd_shared.model.classes import WINDOW_SAMPLES
from pqd_shared.model.classifier import Classifier
from pqd_shared.synthesis.stream.disturbances import Disturbance
from pqd_shared.synthesis.stream.simulator import VoltageSimulator

_SECONDS = 20
_SUPPLY = VoltageSimulator()
_EVENTS = (Disturbance("sag", 5, 0.2, 0.6), Disturbance("swell", 12, 0.3, 1.3))


def compare(repeats: int) -> Iterator[Comparison]:
    parts = np.split(_SUPPLY.generate_samples(_SECONDS, _EVENTS), round(_SECONDS / LIVE_BLOCK_S))
    blocks = [SampleBlock(volts, _SUPPLY.rate_hz, index * LIVE_BLOCK_S) for index, volts in enumerate(parts)]
    classifier = load_classifier()
    count = round(_SECONDS * _SUPPLY.frequency_hz * _SUPPLY.phases)
    windows = np.array_split(np.zeros((count, WINDOW_SAMPLES), np.float32), len(blocks))

    def run_monitor() -> None:
        monitor = create_monitor(_SUPPLY, classifier)
        events = [event for block in blocks for event in monitor.feed_block(block).events]
        kinds = [event.kind for event in events if event.is_final]
        _check_events("The monitor", kinds, ["sag", "swell"])

    def run_peer() -> None:
        system = Pqopen(_SUPPLY)
        kinds = [event.type for block in blocks for event in system.feed_block(block) if event.stop_sidx]
        _check_events("pqopen-lib", list(dict.fromkeys(kinds)), ["LEVEL_LOW", "LEVEL_HIGH"])

    product, baseline, floor = time_interleaved(
        repeats,
        1e-3 * _SECONDS,
        ("every kind of event, with classification", run_monitor),
        ("pqopen-lib, with RMS, sags and swells", run_peer),
        ("the classifier alone", lambda: [classifier.predict_probabilities(batch) for batch in windows]),
    )
    yield Comparison("Three phases in 50 ms blocks", "ms a second of signal", product, baseline, 2, floor)


def measure_rms_disagreement(classifier: Classifier, seconds: float = 10, seed: int = 0) -> float:
    """Return the largest relative difference from pqopen-lib's half-cycle RMS, on a steady supply."""
    supply = replace(REALISTIC_SUPPLY, seed=seed, load_step_pu=0)
    volts, peer = supply.generate_samples(seconds), Pqopen(supply)
    monitor = create_monitor(supply, classifier)

    def iter_blocks(duration_s: float) -> Iterator[SampleBlock]:
        for offset in range(0, len(volts), size := round(duration_s * supply.rate_hz)):
            yield SampleBlock(volts[offset : offset + size], supply.rate_hz, offset / supply.rate_hz)

    readings = {}
    for block in iter_blocks(LIVE_BLOCK_S / 5):
        monitor.feed_block(block)
        if snapshot := monitor.get_snapshot():
            readings[snapshot.at_s] = snapshot.rms_v
    for block in iter_blocks(LIVE_BLOCK_S):
        peer.feed_block(block)
    max_difference = 0.0
    for phase, channel in enumerate(peer.rms):
        peer_rms_v, indices = channel.read_data_by_acq_sidx(0, len(volts))
        times_s = indices / supply.rate_hz
        is_settled = (times_s > 1) & (times_s < max(readings))  # The peer's filter needs 1 s to settle.
        rms_v = np.interp(times_s[is_settled], list(readings), [row[phase] for row in readings.values()])
        max_difference = max(max_difference, float(np.abs(rms_v / peer_rms_v[is_settled] - 1).max()))
    return max_difference


def _check_events(system_name: str, kinds: list[str], injected: list[str]) -> None:
    if kinds != injected:
        raise PqdError(f"{system_name} found {kinds}, not {injected}, so it is not timed.")
