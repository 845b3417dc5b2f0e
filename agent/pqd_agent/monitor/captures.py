"""The waveform around each event. A long event has two captures: its onset and its end."""

import io
from dataclasses import dataclass
from math import sqrt
from typing import Self

import numpy as np

from pqd_agent.monitor.dsp.cycles import Cycle
from pqd_agent.monitor.events import Event
from pqd_agent.monitor.history import CycleHistory, Predictions
from pqd_agent.signals import CircuitInfo
from pqd_agent.standards import PHASES
from pqd_shared.arrays import Floats, Labels
from pqd_shared.events import EventKind

_MARGIN_CYCLES = 6  # Five whole cycles before the onset, which RMS detects one cycle late.
_ONSET_CYCLES = 50  # Covers most faults completely, in about 200 kB.
# The names in the stored .npz, and of the fields that they hold.
_METADATA_NAMES = ("event_id", "channels", "phases", "nominal_v", "frequency_hz")
_ARRAY_NAMES = ("sample_s", "volts", "rms_s", "rms_pu", "cycle_s", "windows", "labels", "confidence")


@dataclass(frozen=True)
class Capture:
    event_id: int
    channels: tuple[str, ...]
    phases: str  # The letter of each channel.
    nominal_v: float
    frequency_hz: float  # Nominal.
    sample_s: Floats  # [samples], in signal time like the event's `start_s`
    volts: Floats  # [samples, phases]
    rms_s: Floats  # [readings]: when each one-cycle window ends
    rms_pu: Floats  # [readings, phases]
    cycle_s: Floats  # [cycles]: when each begins
    windows: Floats  # [cycles, phases, 100]: the classifier's input
    labels: Labels  # [cycles, phases]
    confidence: Floats  # [cycles, phases]

    def to_bytes(self) -> bytes:
        content = io.BytesIO()
        np.savez(content, **{name: getattr(self, name) for name in _METADATA_NAMES + _ARRAY_NAMES})
        return content.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        with np.load(io.BytesIO(content)) as arrays:
            return cls(
                event_id=int(arrays["event_id"]),
                channels=tuple(arrays["channels"].tolist()),
                phases=arrays["phases"].item() if "phases" in arrays else PHASES[: len(arrays["channels"])],
                nominal_v=arrays["nominal_v"].item(),
                frequency_hz=arrays["frequency_hz"].item(),
                **{name: arrays[name] for name in _ARRAY_NAMES},
            )


class WaveformRecorder:
    def __init__(self, circuit: CircuitInfo, nominal_v: float, frequency_hz: float) -> None:
        self._metadata = (circuit.channels, circuit.phases, nominal_v, frequency_hz)
        self._peak_v = nominal_v * sqrt(2)
        self._margin_s, self._onset_s = _MARGIN_CYCLES / frequency_hz, _ONSET_CYCLES / frequency_hz
        self.pending_ranges: dict[int, tuple[float, float]] = {}  # Start and end, by event id.
        self._onset_ends_s: dict[int, float] = {}  # The end of each open event's first capture.

    def schedule_capture(self, event: Event) -> None:
        if event.kind == EventKind.GAP:
            return
        ranges, margin_s = self.pending_ranges, self._margin_s
        if event.id not in self._onset_ends_s:
            self._onset_ends_s[event.id] = onset_end_s = event.start_s + self._onset_s
            ranges[event.id] = (event.start_s - margin_s, onset_end_s)
        if event.is_final:
            end_s, onset_end_s = event.start_s + event.duration_s, self._onset_ends_s.pop(event.id)
            if event.id in ranges:
                ranges[event.id] = (ranges[event.id][0], end_s + margin_s)
            elif end_s + margin_s > onset_end_s:
                ranges[event.id] = (max(end_s - margin_s, onset_end_s), end_s + margin_s)

    def pop_completed_captures(self, history: CycleHistory, now_s: float) -> list[Capture]:
        """Remove the pending ranges that end by `now_s`, and return their captures from `history`."""
        captures = []
        for event_id, (start_s, end_s) in list(self.pending_ranges.items()):
            if end_s <= now_s:
                del self.pending_ranges[event_id]
                pairs = zip(history.cycles, history.predictions, strict=True)
                if cycles := {c: result for c, result in pairs if start_s < c.end_s and c.start_s < end_s}:
                    captures.append(self._build_capture(event_id, cycles))
        return captures

    def _build_capture(self, event_id: int, cycles: dict[Cycle, Predictions]) -> Capture:
        rms_s, rms_pu = zip(*(row for cycle in cycles for row in cycle.get_half_cycle_rms()), strict=True)
        complete = {cycle: result for cycle, result in cycles.items() if cycle.is_complete} or cycles
        probabilities = np.array([result.probabilities for result in complete.values()])
        return Capture(
            event_id,
            *self._metadata,
            np.concatenate([cycle.get_sample_times() for cycle in cycles]),
            (np.concatenate([cycle.samples.T for cycle in cycles]) * self._peak_v).astype(np.float32),
            np.array(rms_s),
            np.array(rms_pu, np.float32),
            np.array([cycle.start_s for cycle in complete]),
            np.array([result.windows for result in complete.values()]),
            probabilities.argmax(axis=2),
            probabilities.max(axis=2),
        )
