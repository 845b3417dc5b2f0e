"""Transients: deviations from the previous cycle's waveform that decay.

A sag's edge and the onset of harmonics also deviate. So a candidate is opened as an event only after the next
cycle, if it has decayed and the change of the fundamental is too small to account for it.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from pqd_agent.monitor.detectors.detector import Detector, DetectorContext
from pqd_agent.monitor.dsp.cycles import Cycle
from pqd_agent.monitor.event_tracker import PendingEvent
from pqd_agent.monitor.history import FLICKER, IMPULSE, NOTCH
from pqd_agent.monitor.thresholds import Thresholds
from pqd_agent.standards import ITIC_UPPER
from pqd_shared.arrays import Floats
from pqd_shared.events import EventKind
from pqd_shared.model.classes import CLASSES, HEALTHY, WINDOW_SAMPLES

_MAX_DECAY_RATIO = 0.7  # Per cycle. The slowest oscillatory transient in IEEE 1159 decays faster.
_MAX_CYCLES = 12  # A longer deviation is a change of the steady-state waveform.
_STEP_LEAKAGE = 0.8  # The largest fraction of a step in the fundamental that appears as distortion.
_NOISE_CREST_FACTOR = 5  # Times the median second difference: about seven standard deviations.
# The largest cycle-to-cycle deviation that an open event causes, as a multiple of its magnitude.
_NOTCH_MASK_RATIO, _FLICKER_MASK_RATIO = 2.0, 3.0
_NEIGHBOURS = (np.arange(WINDOW_SAMPLES)[:, None] + np.arange(-1, 2)) % WINDOW_SAMPLES
_OSCILLATORY = CLASSES.index("Oscillatory_Transient")
_DISTORTION_KINDS = EventKind.HARMONICS, EventKind.NOTCH


class _Baseline:
    """Each phase's distortion envelope and detection thresholds, from the `cycles` before a candidate."""

    def __init__(self, cycles: Sequence[Cycle], thresholds: Thresholds) -> None:
        last = cycles[-1]
        self.phasors = last.phasors
        self.has_fundamental = [last.has_fundamental(phase) for phase in range(len(last.rms))]
        neighbours = last.distortion[:, _NEIGHBOURS]
        # The envelope includes 0, so that distortion which disappears is not a deviation.
        self._low, self._high = np.minimum(neighbours.min(axis=2), 0), np.maximum(neighbours.max(axis=2), 0)
        noise = np.sort(np.abs(np.diff(last.distortion, 2)))[:, WINDOW_SAMPLES // 2]
        noise_floor = np.maximum(_NOISE_CREST_FACTOR * noise, 0.75 * np.abs(last.distortion).max(axis=1))
        self.threshold_pu: list[float] = np.maximum(noise_floor, thresholds.transient_pu).tolist()
        # The third highest ignores two earlier impulses, but not intermittent notching.
        rank = min(3, (len(cycles) + 1) // 2)
        peaks = np.sort([cycle.max_second_difference for cycle in cycles], axis=0)[-rank]
        self.impulse_threshold_pu: list[float] = np.maximum(2.5 * peaks, thresholds.impulse_pu).tolist()

    def compute_excess(self, cycle: Cycle) -> Floats:
        """Return the distance of `cycle.distortion` outside the envelope, as [phases, 100]."""
        excess: Floats = np.maximum(cycle.distortion - self._high, self._low - cycle.distortion)
        return excess


class _Candidate:
    def __init__(self, baseline: _Baseline, first: Cycle, prior_distortion: set[PendingEvent]) -> None:
        self.baseline = baseline
        self.prior_distortion = prior_distortion  # The harmonics and notch events that were already open.
        self.event = PendingEvent(EventKind.TRANSIENT, first.end_s, first.start_s, None, 0.0, peak_pu=0.0)
        self.is_open = False
        self.cycle_count = self.impulsive_cycle_count = 0
        self.decay_ratio = 1.0  # The last cycle's deviation over the largest before it.
        self.peaks_pu: dict[int, float] = {}  # The largest deviation, by phase.
        self._votes: Counter[int] = Counter()
        self._sign_change_count = 0
        self._overshoot_s: dict[int, float] = {}

    def add_cycle(self, cycle: Cycle, labels: list[int]) -> bool:
        """Add the deviations in `cycle`, and return whether any phase exceeds a threshold."""
        baseline, excess = self.baseline, self.baseline.compute_excess(cycle)
        previous_pu, current_pu = max(self.peaks_pu.values(), default=0.0), 0.0
        has_deviation = is_impulsive = False
        for phase, excess_pu in enumerate(excess.max(axis=1).tolist()):
            if phase in self.peaks_pu:  # Also below the threshold: a small new distortion crosses it often.
                current_pu = max(current_pu, excess_pu)
            is_eligible = phase in self.peaks_pu or labels[phase] not in (HEALTHY, FLICKER)
            exceeds_envelope = is_eligible and excess_pu > baseline.threshold_pu[phase]
            has_impulse = cycle.max_second_difference[phase] > baseline.impulse_threshold_pu[phase]
            if not ((exceeds_envelope or has_impulse) and baseline.has_fundamental[phase]):
                continue
            self._extend_event(cycle, phase, excess[phase])
            deviation_pu = excess_pu if exceeds_envelope else cycle.max_second_difference[phase]
            self.peaks_pu[phase] = max(self.peaks_pu.get(phase, 0.0), deviation_pu)
            current_pu, has_deviation = max(current_pu, deviation_pu), True
            is_impulsive |= has_impulse or labels[phase] in (IMPULSE, _OSCILLATORY)
            self._votes[labels[phase]] += 1
        # An impulse can undershoot once. Fast ringing is visible only at the source's sample rate.
        min_sign_changes = 1 if self._votes[_OSCILLATORY] > self._votes[IMPULSE] else 3
        self.event.label = CLASSES[_OSCILLATORY if self._sign_change_count >= min_sign_changes else IMPULSE]
        self.cycle_count += 1
        self.impulsive_cycle_count += is_impulsive
        self.decay_ratio = current_pu / previous_pu if previous_pu else 1.0
        return has_deviation

    def find_transient_phases(self, cycle: Cycle) -> set[int]:
        """Return the phases whose deviation exceeds what the fundamental's step up to `cycle` causes."""
        steps = [abs(new - old) for new, old in zip(cycle.phasors, self.baseline.phasors, strict=True)]
        return {
            phase
            for phase, peak_pu in self.peaks_pu.items()
            if peak_pu - _STEP_LEAKAGE * steps[phase] > self.baseline.threshold_pu[phase] * _MAX_DECAY_RATIO
        }

    def _extend_event(self, cycle: Cycle, phase: int, excess: Floats) -> None:
        """Measure the deviation at the source's sample rate, from the waveform with `excess` removed."""
        samples, times_s, event = cycle.samples[phase], cycle.get_sample_times(), self.event
        grid_s = cycle.start_s + np.arange(WINDOW_SAMPLES) * (cycle.period_s / WINDOW_SAMPLES)
        steady = cycle.resampled[phase] - np.copysign(np.maximum(excess, 0), cycle.distortion[phase])
        deviation = samples - np.interp(times_s, grid_s, steady, period=cycle.period_s)
        peak_pu = float(np.abs(deviation).max(initial=0))
        threshold_pu = max(peak_pu / 4, self.baseline.threshold_pu[phase] * _MAX_DECAY_RATIO)
        if not len(indices := np.flatnonzero(np.abs(deviation) >= threshold_pu)):
            return
        sign_change_count = int(np.count_nonzero(np.diff(deviation[indices] > 0)))
        self._sign_change_count = max(self._sign_change_count, sign_change_count)
        event.start_s = min(event.start_s, float(times_s[indices[0]]))
        event.end_s = max(event.end_s, float(times_s[indices[-1]]) + 1 / cycle.rate_hz)
        event.magnitude_pu = max(event.magnitude_pu or 0.0, peak_pu)
        event.peak_pu = max(event.peak_pu or 0.0, float(np.abs(samples[indices]).max()))
        overshoot_s = np.count_nonzero(np.abs(samples) > ITIC_UPPER[0][1]) / cycle.rate_hz
        self._overshoot_s[phase] = self._overshoot_s.get(phase, 0.0) + overshoot_s
        event.overshoot_s = max(self._overshoot_s.values())


class TransientDetector(Detector):
    def __init__(self, context: DetectorContext) -> None:
        self._context, self._thresholds = context, context.thresholds
        self._candidate: _Candidate | None = None

    def process_cycle(self, cycle: Cycle) -> None:
        context = self._context
        if context.masked_cycle_count:
            self._discard_candidate()
        elif self._candidate and not self._is_distortion_onset(self._candidate):
            self._update_candidate(self._candidate, cycle)
        else:
            self._candidate = self._find_candidate(cycle) if self._is_deviation_suspected(cycle) else None

    def flush_events(self, last_cycle: Cycle) -> None:
        candidate = self._candidate
        if candidate and candidate.cycle_count <= 3 and not self._is_distortion_onset(candidate):
            self._open_candidate(candidate, last_cycle)
        self._discard_candidate()

    on_discontinuity = flush_events

    def _is_deviation_suspected(self, cycle: Cycle) -> bool:
        """A cheap test that spares a healthy cycle the cost of a `_Baseline`."""
        peak_pu, labels = max(cycle.max_second_difference), self._context.labels
        has_impulse, has_vote = peak_pu > self._thresholds.impulse_pu, labels.count(HEALTHY) < len(labels)
        if not ((has_impulse or has_vote) and cycle.is_contiguous and cycle.resolves_transients):
            return False
        previous = self._context.history.cycles[-2]
        if has_impulse and peak_pu > 1.5 * min(previous.max_second_difference):
            return True
        return has_vote and bool(
            np.abs(cycle.distortion - previous.distortion).max() > self._thresholds.transient_pu
        )

    def _find_candidate(self, cycle: Cycle) -> _Candidate | None:
        baseline = _Baseline(self._context.history.get_contiguous_cycles()[:-1], self._thresholds)
        candidate = _Candidate(baseline, cycle, self._context.get_open_events(*_DISTORTION_KINDS))
        has_deviation = candidate.add_cycle(cycle, self._context.labels)
        return candidate if has_deviation and max(candidate.peaks_pu.values()) > self._get_mask_pu() else None

    def _is_distortion_onset(self, candidate: _Candidate) -> bool:
        """Whether harmonics or notching has opened since `candidate` began. Neither opens once it is open."""
        return bool(self._context.get_open_events(*_DISTORTION_KINDS) - candidate.prior_distortion)

    def _get_mask_pu(self) -> float:
        """Return the deviation that open notch and flicker events account for."""
        notch_pu, flicker_pu = map(self._context.get_open_magnitude, (EventKind.NOTCH, EventKind.FLICKER))
        return _NOTCH_MASK_RATIO * notch_pu + _FLICKER_MASK_RATIO * flicker_pu

    def _update_candidate(self, candidate: _Candidate, cycle: Cycle) -> None:
        has_deviation, ratio = candidate.add_cycle(cycle, self._context.labels), candidate.decay_ratio
        is_expired = candidate.cycle_count >= _MAX_CYCLES
        # The sampled depth of a narrow notch varies between cycles, which resembles decay.
        labels = [] if self._get_mask_pu() else [self._context.labels[phase] for phase in candidate.peaks_pu]
        may_be_notching = NOTCH in labels or (IMPULSE in labels and ratio > _MAX_DECAY_RATIO / 2)
        has_decayed = ratio < _MAX_DECAY_RATIO and not may_be_notching
        if has_decayed or (is_expired and 2 * candidate.impulsive_cycle_count >= candidate.cycle_count):
            self._open_candidate(candidate, cycle)
        if is_expired or (has_decayed and not (has_deviation and candidate.is_open)):
            self._discard_candidate()

    def _open_candidate(self, candidate: _Candidate, cycle: Cycle) -> None:
        event = candidate.event
        if (
            not candidate.is_open
            and event.magnitude_pu
            and (phases := candidate.find_transient_phases(cycle))
        ):
            event.phases, candidate.is_open = phases, True
            self._context.open_event(event)

    def _discard_candidate(self) -> None:
        if self._candidate:
            self._context.close_event(self._candidate.event)
        self._candidate = None
