"""Runs generated disturbances through the monitor, and compares its events with the injected ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from pqd_agent.monitor.events import Event
from pqd_agent.monitor.pipeline import Monitor
from pqd_agent.signals import CircuitInfo, SampleBlock
from pqd_agent.standards import PHASES
from pqd_shared.arrays import Floats
from pqd_shared.model.classifier import Classifier
from pqd_shared.synthesis.stream.disturbances import SCENARIOS, Disturbance, draw_scenario
from pqd_shared.synthesis.stream.simulator import VoltageSimulator

REALISTIC_SUPPLY = VoltageSimulator(
    level_pu=(0.92, 1.08), drift_hz=1, thd=(0, 0.04), unbalance=0.02, load_step_pu=0.02, snr_db=40
)
_MARGIN_S = 1.0  # Healthy supply on each side of the disturbance.
# The tolerances of an event: (start in seconds, duration in seconds, magnitude per unit).
_RMS_TOLERANCE = (0.031, 0.041, 0.03)  # One-cycle RMS blurs each edge by up to a cycle and a half.
_TOLERANCES = {
    "transient": (0.002, 0.03, 0.65),  # The magnitude's is relative: the peak may fall between samples.
    "harmonics": (0.045, 0.07, 0.02),
    "notch": (0.045, 0.07, 0.15),
    "flicker": (0.15, 0.25, 0.045),  # One-cycle RMS sees as little as 45 % of flicker at 25 Hz.
    "frequency": (0.45, 0.9, 0.01),  # It crosses the threshold somewhere along its ramps.
    "gap": (0.001, 0.001, 0.0),
}
# How far each kind can move a cycle's RMS, down and up, for each unit of its magnitude.
_RMS_EFFECT = {
    "flicker": (1.05, 1.05),
    "notch": (0.3, 0.0),
    "transient": (0.07, 0.17),
    "harmonics": (0.15, 0.15),
}


@dataclass(frozen=True)
class Trial:
    supply: VoltageSimulator
    disturbances: Sequence[Disturbance]

    def generate_samples(self) -> Floats:
        end_s = max(item.end_s for item in self.disturbances if item.reported)
        return self.supply.generate_samples(end_s + _MARGIN_S, self.disturbances)

    def iter_blocks(self, block_samples: int) -> Iterator[SampleBlock]:
        volts, rate_hz = self.generate_samples(), self.supply.rate_hz
        gaps = [disturbance for disturbance in self.disturbances if disturbance.kind == "gap"]
        gap_edges_s = [edge_s for gap in gaps for edge_s in (gap.start_s, gap.end_s)]
        edges = [0, *(round(edge_s * rate_hz) for edge_s in gap_edges_s), len(volts)]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            for offset in range(start, end, block_samples):
                yield SampleBlock(volts[offset : min(offset + block_samples, end)], rate_hz, offset / rate_hz)

    def detect_events(self, classifier: Classifier, block_samples: int = 100_000) -> list[Event]:
        monitor = create_monitor(self.supply, classifier)
        outputs = [*map(monitor.feed_block, self.iter_blocks(block_samples)), monitor.finish()]
        return [event for output in outputs for event in output.events if event.is_final]

    def list_mismatches(self, events: Sequence[Event], labels: bool = True) -> list[str]:
        """Return a message for each difference between `events` and the injected disturbances."""
        injected = sorted((item for item in self.disturbances if item.reported), key=lambda item: item.kind)
        detected = sorted(events, key=lambda event: event.kind)
        if [disturbance.kind for disturbance in injected] != [event.kind for event in detected]:
            return [f"found {[event.kind for event in detected]}"]
        pairs = zip(injected, detected, strict=True)
        return [mismatch for pair in pairs for mismatch in _iter_mismatches(*pair, labels)]


@dataclass(frozen=True)
class Score:
    trial_count: int
    misses: list[str]  # One message for each trial whose events differ from the injected ones.

    @property
    def accuracy(self) -> float:
        return 1 - len(self.misses) / self.trial_count


def score_disturbances(
    classifier: Classifier, trial_count: int, seed: int = 0, scenarios: Sequence[str] = SCENARIOS
) -> Score:
    misses = []
    for name, trial in iter_trials(scenarios, trial_count, seed):
        if mismatches := trial.list_mismatches(trial.detect_events(classifier)):
            misses.append(f"{name}: {'; '.join(mismatches)}")
    return Score(trial_count, misses)


def iter_trials(
    scenarios: Sequence[str], count: int, seed: int, supply: VoltageSimulator = REALISTIC_SUPPLY
) -> Iterator[tuple[str, Trial]]:
    """Yield `count` trials, each with its name, cycling through `scenarios`."""
    for index in range(count):
        scenario, trial_seed = scenarios[index % len(scenarios)], seed * 1_000_000 + index
        yield f"{scenario}, seed {trial_seed}", draw_trial(scenario, trial_seed, supply)


def iter_healthy_blocks(supply: VoltageSimulator, seconds: float, block_s: float) -> Iterator[SampleBlock]:
    stream = islice(supply.iter_blocks(round(block_s * supply.rate_hz)), round(seconds / block_s))
    return (SampleBlock(volts, supply.rate_hz, index * block_s) for index, volts in enumerate(stream))


def create_monitor(supply: VoltageSimulator, classifier: Classifier) -> Monitor:
    circuit = CircuitInfo(tuple(PHASES[: supply.phases]), supply.frequency_hz, supply.nominal_v)
    return Monitor(circuit, lambda: classifier)


def draw_trial(scenario: str, seed: int, supply: VoltageSimulator = REALISTIC_SUPPLY) -> Trial:
    """Draw a trial whose supply level stays clear of 0.9 and 1.1 pu by the disturbance's effect on RMS.

    Otherwise flicker on a low supply would cause real sags, which the ground truth lacks. The level also
    stays inside 0.92 and 1.08 pu, where the standard's hysteresis never lets a sag or swell end.
    """
    rng = np.random.default_rng(seed)
    disturbances = draw_scenario(scenario, _MARGIN_S + rng.uniform(0, 0.1), rng)
    effects = [
        np.multiply(_RMS_EFFECT.get(d.kind, (0, 0)), d.magnitude_pu * d.reported) for d in disturbances
    ]
    max_drop_pu, max_rise_pu = np.max(effects, axis=0)
    min_pu = max(supply.level_pu[0], 0.924, 0.905 + max_drop_pu)
    level_pu = min_pu, min(supply.level_pu[1], 1.076, 1.095 - max_rise_pu)
    frequency_hz = float(rng.choice([50, 60]))
    return Trial(replace(supply, seed=seed, level_pu=level_pu, frequency_hz=frequency_hz), disturbances)


def _iter_mismatches(truth: Disturbance, event: Event, labels: bool) -> Iterator[str]:
    actual_values = (event.start_s, event.duration_s, event.magnitude_pu or 0.0)
    expected_values = (truth.start_s, truth.duration_s, truth.magnitude_pu)
    scale = truth.magnitude_pu if truth.kind == "transient" else 1
    tolerances = np.multiply(_TOLERANCES.get(truth.kind, _RMS_TOLERANCE), (1, 1, scale))
    for name, actual, expected, tolerance in zip(
        ("start", "duration", "magnitude"), actual_values, expected_values, tolerances, strict=True
    ):
        if abs(actual - expected) > tolerance:
            yield f"{truth.kind} {name} {actual:.3f}, not {expected:.3f}"
    if event.phases != tuple(PHASES[phase] for phase in truth.phases):
        yield f"{truth.kind} on {''.join(event.phases)}, not {''.join(PHASES[p] for p in truth.phases)}"
    if labels and truth.label and event.label != truth.label:
        yield f"labelled {event.label}, not {truth.label}"
    if event.open:
        yield f"{truth.kind} never ended"
