"""Runs the detectors on each cycle."""

from collections.abc import Callable

from pqd_agent.monitor.detectors.detector import Detector, DetectorContext
from pqd_agent.monitor.detectors.distortion import DistortionDetector
from pqd_agent.monitor.detectors.flicker import FlickerDetector
from pqd_agent.monitor.detectors.frequency import FrequencyDeviationDetector
from pqd_agent.monitor.detectors.rms_variation import RmsVariationDetector
from pqd_agent.monitor.detectors.storms import StormFilter
from pqd_agent.monitor.detectors.transient import TransientDetector
from pqd_agent.monitor.dsp.frequency import TRACKED_RANGE_PU
from pqd_agent.monitor.event_tracker import EventTracker
from pqd_agent.monitor.history import CycleHistory
from pqd_agent.monitor.thresholds import Thresholds

# In order of execution: a detector sees the events that those above it have opened in the same cycle.
DETECTORS: tuple[Callable[[DetectorContext], Detector], ...] = (
    RmsVariationDetector,
    TransientDetector,
    DistortionDetector,
    FlickerDetector,
    FrequencyDeviationDetector,
)


class DetectorChain:
    def __init__(
        self, nominal_hz: float, thresholds: Thresholds, history: CycleHistory, tracker: EventTracker
    ) -> None:
        self._context = DetectorContext(nominal_hz, thresholds, history, StormFilter(tracker, history))
        self._detectors = [create_detector(self._context) for create_detector in DETECTORS]
        self._max_tracked_hz = nominal_hz * TRACKED_RANGE_PU[1]

    def process_last_cycle(self) -> None:
        context, history = self._context, self._context.history
        cycle, context.labels = history.cycles[-1], history.predictions[-1].labels
        context.storm_filter.process_cycle(cycle)
        if not cycle.is_contiguous and len(history.cycles) > 1:
            for detector in self._detectors:
                detector.on_discontinuity(history.cycles[-2])
        if (cycle.frequency_hz or 0.0) > self._max_tracked_hz:
            context.mask_cycles()  # A window that is not one period long appears distorted.
        elif context.masked_cycle_count:
            context.masked_cycle_count -= 1
        for detector in self._detectors:
            detector.process_cycle(cycle)

    def flush_events(self) -> None:
        """Finalize every event at the end of the input. The chain cannot be used afterwards."""
        if cycles := self._context.history.cycles:
            for detector in self._detectors:
                detector.flush_events(cycles[-1])
        self._context.storm_filter.truncate_open_events()
