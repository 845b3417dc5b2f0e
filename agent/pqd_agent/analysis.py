"""Runs the monitor on a recording."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from pqd_agent.formats.recording import Recording, open_recording
from pqd_agent.monitor.captures import Capture
from pqd_agent.monitor.dsp.nominal import (
    FrequencyOutOfRangeError,
    NoVoltageError,
    SignalTooShortError,
    estimate_nominal,
    is_start_out_of_range,
)
from pqd_agent.monitor.events import Event
from pqd_agent.monitor.measurements.aggregation import Trend
from pqd_agent.monitor.pipeline import Monitor
from pqd_agent.monitor.records import ClassifiedWindow, CoverageInterval, MonitorOutput, MonitorWarning
from pqd_agent.monitor.thresholds import Thresholds
from pqd_agent.signal_options import SignalOptions
from pqd_agent.signals import CircuitInfo, SampleBlock
from pqd_shared.errors import InputError
from pqd_shared.events import EventKind
from pqd_shared.model.classifier import Classifier

_MIN_CYCLES = 1.5  # Two cycles must pass, even if a low frequency or rounding shortens them.


@dataclass
class CircuitSummary:
    """The declared and measured properties of one circuit of a recording."""

    circuit: CircuitInfo
    declared: CircuitInfo  # From the file and the options; what is None here was measured.
    rate_hz: float = 0.0  # The highest, if the rate varies.
    duration_s: float = 0.0  # Of samples, without the gaps.

    def to_json(self) -> dict[str, object]:
        return {
            "circuit": self.circuit.circuit,
            "circuit_name": self.circuit.name or None,
            "channels": list(self.circuit.channels),
            "rate_hz": round(self.rate_hz, 3),
            "duration_s": round(self.duration_s, 6),
            "frequency_hz": self.circuit.frequency_hz,
            "frequency_measured": self.declared.frequency_hz is None,
            "nominal_v": self.circuit.nominal_v,
            "nominal_measured": self.declared.nominal_v is None,
            "time": self.circuit.origin and self.circuit.origin.isoformat(),
        }


@dataclass(frozen=True)
class Analysis:
    circuits: list[CircuitSummary]  # Only the energized ones.
    output: MonitorOutput  # Its warnings begin with the file's name.

    @property
    def events(self) -> list[Event]:
        """The final update of each event, sorted by circuit and start."""
        final = (event for event in self.output.events if event.is_final)
        return sorted(final, key=lambda event: (event.circuit, event.start_s, event.id))


def analyze_recording(
    path: Path,
    classifier: Classifier,
    options: SignalOptions | None = None,
    thresholds: Thresholds | None = None,
    *,
    on_windows: Callable[[list[ClassifiedWindow]], None] | None = None,
    on_progress: Callable[[float], None] | None = None,
    on_output: Callable[[MonitorOutput], None] | None = None,
    captures: bool = False,
    ids: Iterator[int] | None = None,
    triggered: bool = False,
) -> Analysis:
    """Run a `Monitor` on each energized circuit. `captures`, `ids` and `triggered` are passed to it.

    Windows go only to `on_windows`. `on_output` receives every output, and the result then has no captures.
    """
    recording = open_recording(path, options or SignalOptions())
    circuits, warnings = find_energized_circuits(recording)
    ids, result = ids or count(1), MonitorOutput()
    summaries = {info.circuit: CircuitSummary(info, recording.circuits[info.circuit]) for info in circuits}
    monitors = {
        info.circuit: Monitor(
            info,
            lambda: classifier,
            thresholds,
            ids=ids,
            triggered=triggered or info.circuit in recording.primary_circuits,
            windows=on_windows is not None,
            captures=captures,
        )
        for info in circuits
    }

    def handle_output(circuit: int, output: MonitorOutput) -> None:
        if on_windows and (windows := output.windows):
            on_windows(windows)
        if on_output:
            on_output(output)
        warnings.extend(f"circuit {circuit}: " * (len(circuits) > 1) + text for text in output.warnings)
        result.extend(
            record
            for record in output
            if isinstance(record, Event | Trend)
            or (isinstance(record, Capture) and not on_output)
            or (isinstance(record, CoverageInterval) and triggered)
        )

    for circuit, block in recording.iter_blocks(monitors):
        summaries[circuit].rate_hz = max(summaries[circuit].rate_hz, block.rate_hz)
        summaries[circuit].duration_s += block.end_s - block.start_s
        try:
            output = monitors[circuit].feed_block(block)
        except InputError as error:
            raise InputError(f"{recording.name}: {error}") from None
        handle_output(circuit, output)
        if on_progress:
            on_progress(block.end_s)
    for circuit, monitor in monitors.items():
        handle_output(circuit, monitor.finish())
    cycle_counts = [item.duration_s * (item.circuit.frequency_hz or 0) for item in summaries.values()]
    if max(cycle_counts, default=_MIN_CYCLES) < _MIN_CYCLES:
        raise InputError(f"{recording.name} is too short: two cycles are needed. Record for longer.")
    if any(_is_initial_sag_suspected(summaries[event.circuit], event) for event in result.events):
        warnings.append("It may have begun in a sag, which makes the normal level a swell. Give --nominal.")
    warnings += sorted(recording.warnings)
    events = [replace(event, source=str(path), warnings=tuple(warnings)) for event in result.events]
    result += [MonitorWarning(f"{recording.name}: {text}") for text in warnings]
    return Analysis(list(summaries.values()), MonitorOutput([*events, *result.exclude_records(Event)]))


def _is_initial_sag_suspected(summary: CircuitSummary, event: Event) -> bool:
    is_final_level = event.kind in (EventKind.SWELL, EventKind.OVERVOLTAGE) and event.end_unknown
    is_on_every_phase = len(event.phases) == len(summary.circuit.channels)
    return is_final_level and is_on_every_phase and summary.declared.nominal_v is None


def find_energized_circuits(recording: Recording) -> tuple[list[CircuitInfo], list[str]]:
    """Return the energized circuits with their nominal values, and a warning for each other circuit."""
    circuits, errors = [], {}
    for declared in recording.circuits:
        try:
            if declared.nominal_v and is_start_out_of_range(declared, _read_blocks(recording, declared)):
                # Raises unless the frequency comes into range later.
                estimate_nominal(replace(declared, nominal_v=None), _read_blocks(recording, declared))
            circuits.append(estimate_nominal(declared, _read_blocks(recording, declared)))
        except (NoVoltageError, SignalTooShortError) as error:
            errors[declared.circuit] = error
    # A relay's record of a de-energized line is valid. In other formats, a wrong option is more likely.
    is_unusable = isinstance(errors.get(0), SignalTooShortError | FrequencyOutOfRangeError)
    if not circuits and (is_unusable or not recording.is_self_describing):
        raise InputError(f"{recording.name}: {errors[0]}")
    return circuits, [f"circuit {circuit} is left out. {error}" for circuit, error in errors.items()]


def _read_blocks(recording: Recording, info: CircuitInfo) -> Iterator[SampleBlock]:
    return (block for _, block in recording.iter_blocks([info.circuit]))
