"""Sags, swells and interruptions, by IEC 61000-4-30. The classifier determines only their `label`."""

from collections.abc import Sequence

from pqd_agent.monitor.detectors.detector import Detector, DetectorContext
from pqd_agent.monitor.detectors.recovery import Recovery
from pqd_agent.monitor.detectors.waveform_edges import fit_interruption_edges, fit_sag_edges
from pqd_agent.monitor.dsp.cycles import Cycle, has_ringing
from pqd_agent.monitor.event_tracker import PendingEvent
from pqd_shared.events import EventKind
from pqd_shared.model.classes import CLASS_BY_COMPONENTS, CLASSES, COMPONENTS, Component

_SUSTAINED_SMOOTHING = 0.01  # Per half cycle: a time constant of about 1 s.


class RmsVariationDetector(Detector):
    def __init__(self, context: DetectorContext) -> None:
        self._context, self._thresholds = context, context.thresholds
        self._detectors = [_SagSwellDetector(kind, context) for kind in (EventKind.SAG, EventKind.SWELL)]
        self._interruption: PendingEvent | None = None
        self._is_idle = True

    def process_cycle(self, cycle: Cycle) -> None:
        levels, limits = cycle.rms + (cycle.half_cycle_offset_rms or []), self._thresholds
        if self._is_idle and limits.sag_pu <= min(levels) and max(levels) <= limits.swell_pu:
            return
        is_in_event, cycles = self._has_short_event(), self._context.history.get_contiguous_cycles()
        for time_s, rms in cycle.get_half_cycle_rms():
            for detector in self._detectors:
                detector.process_reading(time_s, rms, cycles)
            self._update_interruption(time_s, rms, cycles)
            is_in_event |= self._has_short_event()
        for detector in self._detectors:
            detector.update_label(cycle)
        self._is_idle = not (is_in_event or any(detector.sustained_event for detector in self._detectors))
        if is_in_event:
            self._context.mask_cycles()

    def _has_short_event(self) -> bool:
        return any([self._interruption, *(detector.event for detector in self._detectors)])

    def _update_interruption(self, time_s: float, rms: list[float], cycles: Sequence[Cycle]) -> None:
        event, threshold_pu = self._interruption, self._thresholds.interruption_pu
        if event is None:
            if max(rms) < threshold_pu:
                kind, phases = EventKind.INTERRUPTION, set(range(len(rms)))
                self._interruption = PendingEvent(kind, time_s, time_s, "Interruption", min(rms), phases)
                self._context.open_event(self._interruption)
            return
        event.end_s = time_s
        if max(rms) >= threshold_pu + self._thresholds.hysteresis_pu:
            fit_interruption_edges(event, cycles, threshold_pu)
            self._context.close_event(event)
            self._interruption = None
        else:
            event.magnitude_pu = min(event.magnitude_pu or 0.0, *rms)


class _SagSwellDetector:
    """Detects either sags or swells. Multiplying by `_sign` reduces a swell to a sag."""

    def __init__(self, kind: EventKind, context: DetectorContext) -> None:
        self._kind, self._context, self._thresholds = kind, context, context.thresholds
        self._sign = 1 if kind == EventKind.SAG else -1
        self._start_threshold_pu = self._thresholds.sag_pu if self._sign > 0 else self._thresholds.swell_pu
        self._end_threshold_pu = self._start_threshold_pu + self._sign * self._thresholds.hysteresis_pu
        self.event: PendingEvent | None = None
        self.sustained_event: PendingEvent | None = None  # An undervoltage or overvoltage.
        self._sustained_rms: list[float] = []  # By phase: the reference for a sag during `sustained_event`.
        self._recovery = self._sustained_recovery = Recovery(self._thresholds, None)
        self._label_voter = _LabelVoter(kind, context, earlier_cycles=())

    def process_reading(self, time_s: float, rms: list[float], cycles: Sequence[Cycle]) -> None:
        """Process the half-cycle `rms` at `time_s`. `cycles` are contiguous, and the last contains it."""
        levels = self._normalize_levels(rms) if self.sustained_event else rms
        if ignored_phases := self._context.storm_filter.ignored_phases:
            levels = [1.0 if phase in ignored_phases else level for phase, level in enumerate(levels)]
        margins = self._get_margins(levels)
        if self.event and self._recovery.is_new_event(self.event, time_s, margins):
            self.event.end_s = self._recovery.in_range_since_s
            self._context.close_event(self.event)
            self.event = None
        if self.event:
            self._extend_event(self.event, rms, levels)
            is_open = self._recovery.update_end(self.event, time_s, margins)
            if self._kind == EventKind.SAG:
                fit_sag_edges(self.event, cycles, is_open)
            if not is_open:
                self._context.close_event(self.event)
                self.event = None
        elif phases := self._find_phases_beyond(levels, self._start_threshold_pu):
            extreme_pu = self._get_extreme([rms[phase] for phase in phases])
            self.event = PendingEvent(self._kind, time_s, time_s, self._kind.title(), extreme_pu, set(phases))
            self._label_voter = _LabelVoter(self._kind, self._context, cycles[:-1])
            self._recovery = Recovery(self._thresholds, self._get_initial_margins(cycles[-5:-1]))
            self._recovery.update_end(self.event, time_s, margins)
            self._context.open_event(self.event)
        if self.sustained_event:
            self._extend_event(self.sustained_event, rms, rms)
            if not self._sustained_recovery.update_end(self.sustained_event, time_s, self._get_margins(rms)):
                self._context.close_event(self.sustained_event)
                self.sustained_event = None
        if self.event and self.event.end_s - self.event.start_s > self._thresholds.sustained_s:
            self._mark_sustained(self.event, rms)

    def update_label(self, cycle: Cycle) -> None:
        if self.event:
            self.event.label = self._label_voter.update_label(cycle, self.event.phases)

    def _get_margins(self, levels: list[float]) -> list[float]:
        return [self._sign * (level - self._start_threshold_pu) for level in levels]

    def _get_initial_margins(self, cycles: Sequence[Cycle]) -> list[float] | None:
        """Return each phase's largest margin in `cycles`: the onset and any ripple reduce the others."""
        if self.sustained_event or not cycles:
            return None
        rows = [self._get_margins(rms) for cycle in cycles for _, rms in cycle.get_half_cycle_rms()]
        return [max(margins) for margins in zip(*rows, strict=True)]

    def _extend_event(self, event: PendingEvent, rms: list[float], levels: list[float]) -> None:
        if phases := self._find_phases_beyond(levels, self._start_threshold_pu):
            event.phases.update(phases)
            assert event.magnitude_pu is not None
            event.magnitude_pu = self._get_extreme([event.magnitude_pu, *(rms[phase] for phase in phases)])

    def _mark_sustained(self, event: PendingEvent, rms: list[float]) -> None:
        """Make `event` an undervoltage or overvoltage, or close it if one is already open."""
        if self.sustained_event:
            self._context.close_event(event)
        else:
            event.kind = EventKind.UNDERVOLTAGE if self._sign > 0 else EventKind.OVERVOLTAGE
            self.sustained_event, self._sustained_recovery = event, self._recovery
            self._context.open_event(event)
        self.event, self._sustained_rms = None, list(rms)

    def _normalize_levels(self, rms: list[float]) -> list[float]:
        """Divide `rms` by the sustained level where that is out of range. A de-energized phase gives 1."""
        levels, references = list(rms), self._sustained_rms
        for phase in self._find_phases_beyond(references, self._end_threshold_pu):
            is_energized = references[phase] > self._thresholds.interruption_pu
            levels[phase] = rms[phase] / references[phase] if is_energized else 1.0
        if not self.event:
            pairs = zip(references, rms, strict=True)
            self._sustained_rms = [old + (new - old) * _SUSTAINED_SMOOTHING for old, new in pairs]
        return levels

    def _find_phases_beyond(self, levels: list[float], threshold_pu: float) -> list[int]:
        return [phase for phase, level in enumerate(levels) if self._sign * (level - threshold_pu) < 0]

    def _get_extreme(self, levels: list[float]) -> float:
        return min(levels) if self._sign > 0 else max(levels)


class _LabelVoter:
    """Chooses the class of a sag or swell. A classifier's vote counts only if a measurement confirms it."""

    def __init__(self, kind: EventKind, context: DetectorContext, earlier_cycles: Sequence[Cycle]) -> None:
        self._component, self._context = Component(kind.title()), context
        # RMS crosses a threshold up to 1.5 cycles late, so the onset may be in the previous cycle.
        self._onset = (earlier_cycles[-1], context.history.predictions[-2].labels) if earlier_cycles else None
        self._prior_thd = earlier_cycles[-3].thd if len(earlier_cycles) >= 3 else None
        self._total_weight = self._harmonics_weight = 0
        self._has_ringing = self._has_flicker = False

    def update_label(self, cycle: Cycle, phases: set[int]) -> str:
        """Add the votes of `phases` in `cycle`, and return the event's class so far."""
        labels, max_thd = self._context.labels, self._context.thresholds.thd
        self._has_flicker |= self._context.get_open_magnitude(EventKind.FLICKER) > 0
        for phase in phases:
            # A step in amplitude distorts its window, so that window has a lower weight.
            is_steady = abs((cycle.half_cycle_offset_rms or cycle.rms)[phase] - cycle.rms[phase]) < 0.01
            weight = 4 if is_steady else 1
            self._total_weight += weight
            if Component.HARMONICS in COMPONENTS[CLASSES[labels[phase]]] and cycle.has_fundamental(phase):
                self._harmonics_weight += weight * (cycle.thd[phase] > max_thd)
            self._has_ringing = self._has_ringing or self._is_ringing(cycle, labels, phase)
            if self._onset and not self._has_ringing:
                self._has_ringing = self._is_ringing(*self._onset, phase)
        if 2 * self._harmonics_weight >= self._total_weight:
            # The class names first the disturbance that began first, which one window cannot show.
            if self._prior_thd and any(self._prior_thd[phase] > max_thd for phase in phases):
                return CLASS_BY_COMPONENTS[Component.HARMONICS, self._component]
            return CLASS_BY_COMPONENTS[self._component, Component.HARMONICS]
        if self._has_ringing:
            return CLASS_BY_COMPONENTS[self._component, Component.OSCILLATION]
        if self._has_flicker:
            return CLASS_BY_COMPONENTS[Component.FLICKER, self._component]
        return self._component.value

    def _is_ringing(self, cycle: Cycle, labels: list[int], phase: int) -> bool:
        has_vote = Component.OSCILLATION in COMPONENTS[CLASSES[labels[phase]]]
        return has_vote and has_ringing(cycle.resampled[phase], 0.75 * self._context.thresholds.transient_pu)
