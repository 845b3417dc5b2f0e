"""The monitor's accuracy, latency and speed. docs/benchmarks.md has the figures."""

import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pqd_agent.models import load_classifier
from pqd_agent.monitor.dsp.nominal import estimate_nominal
from pqd_agent.monitor.pipeline import Monitor
from pqd_agent.signals import CircuitInfo, SampleBlock
from pqd_agent.standards import PHASES
from pqd_lab.testing.monitor_trials import (
    REALISTIC_SUPPLY,
    Score,
    Trial,
    create_monitor,
    iter_healthy_blocks,
    iter_trials,
    score_disturbances,
)
from pqd_lab.testing.process_group import read_peak_memory_mb
from pqd_lab.testing.stub_classifier import AlwaysHealthy
from pqd_shared.arrays import Floats, Windows
from pqd_shared.errors import InputError
from pqd_shared.limits import WINDOW_SAMPLES
from pqd_shared.model.classifier import Classifier
from pqd_shared.synthesis.stream.disturbances import SCENARIOS, Disturbance

_RMS_SCENARIOS = ("Sag", "Swell", "Interruption")
_LATENCY_SCENARIOS = (*_RMS_SCENARIOS, "Transient", "Oscillatory_Transient")
RTE_RATE_HZ = 6400
LIVE_BLOCK_S = 0.05


def load_healthy_field_windows(directory: Path, classifier: Classifier, by_shape: bool = False) -> Windows:
    """Return the RTE windows whose RMS is within 5 % of nominal and within 3 % of the previous cycle's.

    That must hold for three cycles on each side. Transients, which barely change the RMS, pass that test;
    with `by_shape` the 3 % bounds the RMS of the difference between the two cycles instead.
    """
    paths = sorted(directory.glob("*.npy"))
    if not paths:
        raise InputError(f"{directory} holds no .npy recordings. Give the directory of the RTE faults.")
    return np.concatenate([_extract_healthy_windows(np.load(path), classifier, by_shape) for path in paths])


def score_without_a_model(trial_count: int, seed: int = 0) -> Score:
    return score_disturbances(AlwaysHealthy(), trial_count, seed, _RMS_SCENARIOS)


def score_island_sags(classifier: Classifier, trial_count: int, seed: int = 0) -> Score:
    """Score sags with a phase jump, on a supply that is 15 % off frequency and has 8 % THD."""
    misses = []
    for name, trial in iter_trials(("Sag",), trial_count, seed, replace(REALISTIC_SUPPLY, thd=(0.08, 0.08))):
        frequency_sign, jump_sign = (1 if trial.supply.seed >> bit & 1 else -1 for bit in (0, 1))
        sag = replace(trial.disturbances[0], jump_rad=jump_sign * np.pi / 6)
        island = Disturbance("frequency", -1, sag.end_s + 3, 1 + frequency_sign * 0.15, reported=False)
        trial = Trial(trial.supply, [island, sag])
        events = trial.detect_events(classifier)
        events = [event for event in events if event.kind not in ("frequency", "harmonics")]
        if mismatches := trial.list_mismatches(events, labels=False):
            misses.append(f"{name}: {'; '.join(mismatches)}")
    return Score(trial_count, misses)


def score_block_sizes(classifier: Classifier, trial_count: int, seed: int = 0) -> Score:
    """Score whether the events are identical for blocks of 1, 64 and 100,000 samples."""
    misses = []
    for name, trial in iter_trials(SCENARIOS, trial_count, seed):
        single, small, large = (trial.detect_events(classifier, size) for size in (1, 64, 100_000))
        if not single == small == large:
            misses.append(f"{name}: the events differ")
    return Score(trial_count, misses)


def measure_announcement_delays_s(classifier: Classifier, trial_count: int, seed: int = 0) -> list[float]:
    """Return the delay from each onset to the end of the 1 ms block that reports it, or of the trial."""
    delays = []
    for _, trial in iter_trials(_LATENCY_SCENARIOS, trial_count, seed):
        monitor, pending = create_monitor(trial.supply, classifier), {d.kind: d for d in trial.disturbances}
        for block in trial.iter_blocks(int(trial.supply.rate_hz / 1000)):
            announced = {event.kind for event in monitor.feed_block(block).events} & pending.keys()
            delays += [block.end_s - pending.pop(kind).start_s for kind in announced]
            if not pending:
                break
        delays += [block.end_s - missed.start_s for missed in pending.values()]
    return delays


def measure_real_time_factor(classifier: Classifier, seconds: float = 20, repeats: int = 5) -> float:
    """Return the median ratio of signal time to CPU time, for three phases at 6,400 Hz in 50 ms blocks."""
    blocks = list(iter_healthy_blocks(REALISTIC_SUPPLY, seconds, LIVE_BLOCK_S))
    speeds = []
    for _ in range(repeats):
        monitor, start_s = create_monitor(REALISTIC_SUPPLY, classifier), time.process_time()
        for block in blocks:
            monitor.feed_block(block)
        speeds.append(seconds / (time.process_time() - start_s))
    return statistics.median(speeds)


def measure_peak_memory_mb(model: Path | None) -> float:
    """Return the peak memory of a new process that generates and monitors 60 s of signal. Linux only."""
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(_run_memory_workload, model).result()


def _run_memory_workload(model: Path | None) -> float:
    measure_real_time_factor(load_classifier(model), seconds=60, repeats=1)
    # Unlike `getrusage`, this starts again in a new process.
    return read_peak_memory_mb(os.getpid())


def _extract_healthy_windows(volts: Floats, classifier: Classifier, by_shape: bool) -> Windows:
    block = SampleBlock(volts, RTE_RATE_HZ, 0.0)
    circuit = estimate_nominal(CircuitInfo(tuple(PHASES)), [block])
    classified = Monitor(circuit, lambda: classifier, windows=True).feed_block(block).windows
    windows = np.array([window.samples for window in classified]).reshape(-1, len(PHASES), WINDOW_SAMPLES)
    period = RTE_RATE_HZ // 50
    starts = [round(window.start_s * RTE_RATE_HZ) for window in classified[:: len(PHASES)]]
    cycles = sliding_window_view(volts / np.float64(circuit.nominal_v), period, axis=0)
    current, previous = (cycles[np.clip(np.subtract(starts, lag), 0, len(cycles) - 1)] for lag in (0, period))
    rms, previous_rms, difference_rms = np.sqrt(np.square([current, previous, current - previous]).mean(3))
    change = difference_rms if by_shape else np.abs(rms - previous_rms)
    is_steady = (np.abs(rms - 1) <= 0.05) & (change <= 0.03)
    healthy: Windows = windows[3:-3][sliding_window_view(is_steady, 7, axis=0).all(axis=2)]
    return healthy
