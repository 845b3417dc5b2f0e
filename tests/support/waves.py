"""Test waveforms, and functions that run the monitor on them."""

from functools import cache

import numpy as np

from pqd_agent.analysis import analyze_recording
from pqd_agent.models import load_classifier
from pqd_agent.monitor.pipeline import Monitor
from pqd_agent.signal_options import SignalOptions
from pqd_agent.signals import CircuitInfo, SampleBlock
from pqd_shared.synthesis.stream.simulator import VoltageSimulator

NOMINAL_V = 230
PEAK_V = NOMINAL_V * np.sqrt(2)
get_classifier = cache(load_classifier)


def make_sine(seconds, rate_hz=6400, frequency_hz=50, phases=3, start_s=0.0, steps=()):
    """Return a balanced sine. Each of `steps` is (start_s, end_s, level_pu, phase letters)."""
    time_s = start_s + np.arange(round(seconds * rate_hz)) / rate_hz
    levels = np.ones((len(time_s), phases))
    for from_s, until_s, level_pu, letters in steps:
        columns = ["ABC".index(letter) for letter in letters]
        levels[np.ix_((from_s <= time_s) & (time_s < until_s), columns)] = level_pu
    angles = 2 * np.pi * (frequency_hz * time_s[:, None] - np.arange(phases) / 3)
    return SampleBlock(PEAK_V * levels * np.sin(angles), rate_hz, start_s)


def simulate_block(duration_s, *disturbances, **options):
    simulator = VoltageSimulator(**options)
    return SampleBlock(simulator.generate_samples(duration_s, disturbances), simulator.rate_hz, 0.0)


def add_noise(block, noise_pu, seed=0):
    noise = np.random.default_rng(seed).normal(0, noise_pu * 230, block.values.shape)
    return SampleBlock(block.values + noise, block.rate_hz, block.start_s)


def analyze_block(block, directory, **options):
    np.save(directory / "supply.npy", block.values)
    return analyze_recording(
        directory / "supply.npy", get_classifier(), SignalOptions(rate=block.rate_hz, **options)
    )


def create_monitor(
    phases=3, frequency_hz=50, nominal_v=NOMINAL_V, origin=None, classifier=get_classifier, **options
):
    return Monitor(
        CircuitInfo(("V1", "V2", "V3")[:phases], frequency_hz, nominal_v, origin), classifier, **options
    )


def run_monitor(*blocks, **options):
    """Return all the records of a new monitor for `blocks`."""
    monitor = create_monitor(blocks[0].values.shape[1], **options)
    output = monitor.feed_block(blocks[0])
    for block in blocks[1:]:
        output.extend(monitor.feed_block(block))
    output.extend(monitor.finish())
    return output


def detect_events(*blocks, **options):
    events = [event for event in run_monitor(*blocks, **options).events if event.is_final]
    return sorted(events, key=lambda event: event.start_s)


def get_kinds(events):
    return [event.kind for event in events]
