"""The monitor of one circuit: it segments, classifies, detects and measures, and does no I/O."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import count
from math import inf, sqrt

import numpy as np

from pqd_agent.monitor.baseline_windows import STEADY_CYCLES, select_baseline_windows
from pqd_agent.monitor.captures import WaveformRecorder
from pqd_agent.monitor.detectors.chain import DetectorChain
from pqd_agent.monitor.detectors.gap import GapDetector
from pqd_agent.monitor.detectors.storms import describe_storms
from pqd_agent.monitor.dsp.cycles import MIN_SAMPLES_PER_CYCLE, Cycle
from pqd_agent.monitor.dsp.dc_offset import DcOffsetFilter
from pqd_agent.monitor.dsp.frequency import FrequencyTracker
from pqd_agent.monitor.dsp.reference import SlidingReference
from pqd_agent.monitor.dsp.segmentation import CycleBatch, CycleSegmenter
from pqd_agent.monitor.event_tracker import EventTracker
from pqd_agent.monitor.history import CycleHistory, Predictions
from pqd_agent.monitor.measurements.aggregation import TenMinuteAggregator
from pqd_agent.monitor.progress import ProgressThrottle
from pqd_agent.monitor.records import (
    BaselineWindow,
    ClassifiedWindow,
    CoverageInterval,
    EventProgress,
    MonitorOutput,
    MonitorRecord,
    MonitorWarning,
    Snapshot,
    UnfinishedTrend,
)
from pqd_agent.monitor.setup_checks import INITIAL_CYCLE_COUNT, check_source_setup
from pqd_agent.monitor.thresholds import Thresholds
from pqd_agent.signals import CircuitInfo, SampleBlock
from pqd_shared.arrays import Floats
from pqd_shared.errors import InputError
from pqd_shared.limits import MAX_WINDOW_PU
from pqd_shared.model.classes import CLASSES, WINDOW_SAMPLES
from pqd_shared.model.classifier import Classifier

_MAX_BRIDGED_GAP_S = 1.0  # Open events continue across a shorter gap; after a longer one, they are truncated.
_CHECKPOINT_INTERVAL_S = 10.0  # The most coverage that a crash can lose.
_SNAPSHOT_CYCLES = 4
_PROGRESS_INTERVAL_S = 0.1
_CLOCK_STEP_S = 1.0  # A larger correction of the time base starts a new coverage interval.


class Monitor:
    """`classifier` returns the current model. `ids` numbers the events, and may be shared between monitors.

    With `triggered`, a jump in time separates two records and is not a gap. `windows` and `captures` enable
    the `ClassifiedWindow` and `Capture` records.
    """

    def __init__(
        self,
        circuit: CircuitInfo,
        classifier: Callable[[], Classifier],
        thresholds: Thresholds | None = None,
        *,
        ids: Iterator[int] | None = None,
        triggered: bool = False,
        windows: bool = False,
        captures: bool = True,
    ) -> None:
        if not (circuit.nominal_v and circuit.frequency_hz):
            raise ValueError("circuit.nominal_v and circuit.frequency_hz are required: see estimate_nominal.")
        self.circuit, self._nominal_v, self._frequency_hz = circuit, circuit.nominal_v, circuit.frequency_hz
        self._get_classifier, self._thresholds = classifier, thresholds or Thresholds()
        self._is_triggered, self._emits_windows, self._emits_captures = triggered, windows, captures
        self._tracker = EventTracker(circuit, self._frequency_hz, ids or count(1))
        self._gaps = GapDetector(len(circuit.channels), self._tracker)
        self._recorder = WaveformRecorder(circuit, self._nominal_v, self._frequency_hz)
        self._aggregator = TenMinuteAggregator(circuit)
        self._segmenter: CycleSegmenter | None = None
        self._last_block: SampleBlock | None = None
        self._coverage_start: datetime | None = None
        self._origin_s = circuit.origin_s  # As of `_last_block`.
        self._progress, self._last_progress_s = ProgressThrottle(), -inf
        self._cycle_count, self._next_checkpoint_s = 0, inf
        # The end of the history, replaced as one value so that `get_snapshot` needs no lock.
        self._published: tuple[list[Cycle], Predictions] | None = None
        self._reset_state()

    def feed_block(self, block: SampleBlock) -> MonitorOutput:
        if not len(block.values):
            return MonitorOutput()
        if block.rate_hz < (min_rate_hz := MIN_SAMPLES_PER_CYCLE * self._frequency_hz):
            raise InputError(
                f"The sample rate is {block.rate_hz:g} Hz, but a {self._frequency_hz:g} Hz waveform needs "
                f"at least {min_rate_hz:g} Hz. Check --rate."
            )
        output = MonitorOutput(self._process_block(block))
        if not (output and output.select_records(EventProgress)):
            output += self._report_progress(block.end_s)
        return output

    def report_stall(self, silent_s: float = 0.0) -> MonitorOutput:
        """Report that no sample has arrived for `silent_s`. The next block closes or withdraws the gap."""
        self._published = None
        if not self._last_block or self._is_triggered:
            return MonitorOutput()
        end_s = self._last_block.end_s
        coverage = list(self._report_coverage(end_s))
        self._gaps.extend_provisional(end_s, silent_s)
        return MonitorOutput([*coverage, *self._report_events(), *self._report_progress(end_s + silent_s)])

    def finish(self) -> MonitorOutput:
        """End the input. Open events are reported with `end_unknown`."""
        output = MonitorOutput(self._flush_segmenter())
        if not self._gaps.is_provisional:  # The gap of a stalled source has no known end.
            self._gaps.close_gap()
        if 0 < self._cycle_count < INITIAL_CYCLE_COUNT:
            output += self._check_setup()
        output += self._truncate_events()
        if trend := self._aggregator.flush_trend():
            output.append(trend)
        self._last_block, self._gaps = None, GapDetector(len(self.circuit.channels), self._tracker)
        return output

    def get_snapshot(self) -> Snapshot | None:
        """Return None before the first cycle and during a stall. Safe to call from another thread."""
        if not (published := self._published):
            return None
        cycles, predictions = published
        last = cycles[-1]
        return Snapshot(
            last.end_s,
            self.circuit.to_clock_time(last.end_s),
            np.concatenate([cycle.resampled.T for cycle in cycles]) * (self._nominal_v * sqrt(2)),
            [rms * self._nominal_v for rms in last.rms],
            last.rms,
            last.frequency_hz,
            [CLASSES[label] for label in predictions.labels],
            [predictions.get_confidence(phase) for phase in range(len(last.rms))],
            self._tracker.get_open_events(),
            self.circuit.phases,
        )

    def _reset_state(self) -> None:
        self._frequency_tracker, self._dc_filter = FrequencyTracker(self._frequency_hz), DcOffsetFilter()
        self._references = [SlidingReference(self._thresholds) for _ in self.circuit.channels]
        self._history = CycleHistory()
        self._detectors = DetectorChain(self._frequency_hz, self._thresholds, self._history, self._tracker)

    def _process_block(self, block: SampleBlock) -> Iterator[MonitorRecord]:
        if not (self._segmenter and self._last_block and block.is_contiguous_with(self._last_block)):
            if self._last_block:
                yield from self._flush_segmenter()
                yield from self._process_gap(self._last_block.end_s, block)
            self._start_coverage(block.start_s)
            self._segmenter = CycleSegmenter(block, self._nominal_v, self._frequency_tracker, self._dc_filter)
        elif self._gaps.is_provisional:
            self._gaps.withdraw_provisional()
            yield from self._report_events()
        if abs((origin_s := self.circuit.origin_s) - self._origin_s) > _CLOCK_STEP_S:
            yield from self._report_coverage(block.start_s)
            self._start_coverage(block.start_s)
        self._last_block, self._origin_s = block, origin_s
        yield from self._process_batches(self._segmenter.feed_block(block))

    def _process_gap(self, start_s: float, next_block: SampleBlock) -> Iterator[MonitorRecord]:
        duration_s = next_block.start_s - start_s
        if duration_s > 0 and not self._is_triggered:
            self._gaps.open_gap(start_s)
        self._gaps.resume_signal(next_block.start_s)
        if self._is_triggered or not -1 / next_block.rate_hz < duration_s <= _MAX_BRIDGED_GAP_S:
            self._gaps.close_gap()
            yield from self._truncate_events()
        yield from self._report_events()

    def _flush_segmenter(self) -> Iterator[MonitorRecord]:
        if self._segmenter and self._last_block:
            yield from self._process_batches(self._segmenter.flush_cycles())
            yield from self._report_coverage(self._last_block.end_s)
        self._segmenter = self._published = None

    def _truncate_events(self) -> Iterator[MonitorRecord]:
        self._detectors.flush_events()
        yield from self._report_events()
        yield from self._recorder.pop_completed_captures(self._history, inf)
        self._reset_state()

    def _process_batches(self, batches: Iterable[CycleBatch]) -> Iterator[MonitorRecord]:
        history = self._history
        for cycles, resampled in batches:
            for cycle, predictions in zip(cycles, self._classify_cycles(cycles, resampled), strict=True):
                history.cycles.append(cycle)
                history.predictions.append(predictions)
                self._detectors.process_last_cycle()
                if self._gaps.event:
                    self._gaps.record_coverage(cycle.end_s)
                if self._tracker.updates:
                    yield from self._report_events()
                if self._recorder.pending_ranges:
                    yield from self._recorder.pop_completed_captures(history, cycle.end_s)
                if trend := self._aggregator.process_cycle(cycle):
                    yield trend
                if self._emits_windows and cycle.is_complete:
                    yield from self._report_windows(cycle, predictions)
                if cycle.end_s >= self._next_checkpoint_s:
                    yield from self._report_checkpoint(cycle.end_s)
                self._cycle_count += 1
                if self._cycle_count == INITIAL_CYCLE_COUNT:
                    yield from self._check_setup()
            recent = self._published[0] + cycles if self._published else cycles
            self._published = recent[-_SNAPSHOT_CYCLES:], predictions

    def _classify_cycles(self, cycles: list[Cycle], resampled: Floats) -> list[Predictions]:
        gains = [
            [1 / reference.update_reference(abs(cycle.phasors[phase]), cycle.period_s) for cycle in cycles]
            for phase, reference in enumerate(self._references)
        ]
        scaled = resampled * np.array(gains)[:, :, None]
        if max([max(cycle.rms) for cycle in cycles]) > 2:  # Below 2 pu, clipping is not worth its cost.
            scaled = scaled.clip(-MAX_WINDOW_PU, MAX_WINDOW_PU)
        windows = scaled.astype(np.float32)
        probabilities = self._get_classifier().predict_probabilities(windows.reshape(-1, WINDOW_SAMPLES))
        probabilities = probabilities.reshape(len(windows), len(cycles), -1)
        labels = probabilities.argmax(axis=2).T.tolist()
        return [Predictions(windows[:, i], probabilities[:, i], row) for i, row in enumerate(labels)]

    def _report_windows(self, cycle: Cycle, predictions: Predictions) -> Iterator[ClassifiedWindow]:
        circuit, start_s = self.circuit.circuit, round(cycle.start_s, 6)
        for i, phase in enumerate(self.circuit.phases):
            label, confidence = CLASSES[predictions.labels[i]], round(predictions.get_confidence(i), 4)
            yield ClassifiedWindow(circuit, phase, start_s, label, confidence, predictions.windows[i])

    def _report_events(self) -> list[MonitorRecord]:
        events = self._tracker.pop_updates()
        if self._emits_captures:
            for event in events:
                self._recorder.schedule_capture(event)
        return [*events, *map(MonitorWarning, describe_storms(events))]

    def _report_progress(self, now_s: float) -> list[EventProgress]:
        if abs(now_s - self._last_progress_s) < _PROGRESS_INTERVAL_S:
            return []
        self._last_progress_s = now_s
        return list(map(EventProgress, self._progress.select_updates(self._tracker.get_open_events(), now_s)))

    def _report_checkpoint(self, now_s: float) -> Iterator[MonitorRecord]:
        self._next_checkpoint_s = now_s + _CHECKPOINT_INTERVAL_S
        yield from self._report_coverage(now_s)
        yield from map(EventProgress, self._tracker.get_open_events())
        if trend := self._aggregator.get_unfinished_trend():
            yield UnfinishedTrend(trend)
        yield from map(BaselineWindow, select_baseline_windows(self._history, self._thresholds))

    def _start_coverage(self, start_s: float) -> None:
        self._coverage_start, self._origin_s = self.circuit.to_clock_time(start_s), self.circuit.origin_s
        self._next_checkpoint_s = start_s + (STEADY_CYCLES + 1) / self._frequency_hz

    def _report_coverage(self, until_s: float) -> Iterator[CoverageInterval]:
        start, end = self._coverage_start, self.circuit.to_clock_time(until_s, self._origin_s)
        if start and end and not self._gaps.event:
            yield CoverageInterval(start, end, self._is_triggered)

    def _check_setup(self) -> Iterator[MonitorWarning]:
        if cycles := list(self._history.cycles):
            messages = check_source_setup(cycles, self._nominal_v, self._frequency_hz, self._dc_filter)
            yield from map(MonitorWarning, messages)
