"""`pqd-agent analyze`."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import tzinfo
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pqd_agent.cli import signal_options as flags
from pqd_agent.cli.classify import ModelOption, ModelSiteOption, process_each_file
from pqd_agent.cli.events import print_events
from pqd_agent.event_text import format_circuit
from pqd_shared.cli.terminal import JsonFlag, escape_control_characters, print_json, print_result
from pqd_shared.errors import PqdError
from pqd_shared.formatting import format_duration

if TYPE_CHECKING:
    from pqd_agent.analysis import Analysis
    from pqd_agent.monitor.records import ClassifiedWindow
    from pqd_agent.reports.html import OutputCallback

_TERMINAL_PROGRESS_INTERVAL_S = 1.0
_LOG_PROGRESS_INTERVAL_S = 30.0
_ERASE_LINE = "\x1b[K"  # From the cursor to the end of the line.


def analyze(
    recordings: Annotated[
        list[str], typer.Argument(metavar="RECORDING...", help="COMTRADE, CSV, WAV, .npy, pcap or pcapng.")
    ],
    rate: flags.Rate = None,
    frequency: flags.Frequency = None,
    nominal: flags.Nominal = None,
    channels: flags.Channels = None,
    scale: flags.Scale = None,
    timezone: flags.Timezone = None,
    windows: Annotated[bool, typer.Option("--windows", help="Also print each window's class.")] = False,
    export_windows: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each recording's windows here, to label.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="OUT.html", help="Also write one report on them all.")
    ] = None,
    model: ModelOption = None,
    site: ModelSiteOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the events in recordings of voltage.

    \b
    Examples: pqd-agent analyze feeder7.cfg
              pqd-agent analyze records/*.cfg --report storm.html
    """
    from pqd_agent.analysis import analyze_recording
    from pqd_agent.formats.comtrade.reader import drop_companion_files
    from pqd_agent.learning.window_export import find_unused_export_path, open_window_export
    from pqd_agent.models import load_classifier
    from pqd_agent.signal_options import SignalOptions
    from pqd_shared.settings import load_settings

    values = {"rate": rate, "frequency": frequency, "nominal": nominal, "channels": channels, "scale": scale}
    options = load_settings(SignalOptions, None, values | {"timezone": timezone})
    classifier = load_classifier(model, site)

    def analyze_file(file: str, on_output: OutputCallback | None = None) -> Analysis:
        target = export_windows and find_unused_export_path(export_windows, Path(file))
        with ExitStack() as stack:
            export = target and stack.enter_context(open_window_export(target))

            def write_windows(batch: list[ClassifiedWindow]) -> None:
                if export:
                    export(batch)
                if windows:
                    _print_windows(file, batch, as_json)

            analysis = analyze_recording(
                Path(file),
                classifier,
                options,
                on_windows=write_windows if windows or export else None,
                on_progress=None if windows else stack.enter_context(_track_progress(file)),
                captures=on_output is not None,
                on_output=on_output,
            )
        _print_analysis(file, analysis, as_json)
        if target:
            print(escape_control_characters(f"The windows are in {target}."), file=sys.stderr)
        return analysis

    if report:
        _write_report(drop_companion_files(recordings), analyze_file, report, options.get_zone(), as_json)
    else:
        process_each_file(drop_companion_files(recordings), analyze_file)


def _write_report(
    files: list[str], run: Callable[[str, OutputCallback], Analysis], out: Path, zone: tzinfo, as_json: bool
) -> None:
    from pqd_agent.reports.html import RecordingsReport, check_report_path
    from pqd_shared.files import write_atomically

    check_report_path(out)
    report = RecordingsReport()

    def add_file(file: str) -> None:
        try:
            report.add_recording(Path(file).name, partial(run, file))
        except (PqdError, OSError) as error:
            report.errors.append(f"{file}: {error.strerror}." if isinstance(error, OSError) else str(error))
            raise

    try:
        process_each_file(files, add_file)
    except typer.Exit:
        if report.recordings:
            write_atomically(out, report.render_html(zone).encode(errors="replace"), mode=0o644)
            print_result(as_json, "report", {"path": str(out)}, f"Wrote {out}.")
        raise


@contextmanager
def _track_progress(file: str) -> Iterator[Callable[[float], None]]:
    """Yield a callback that prints the seconds analysed so far. Most formats do not state their total."""
    is_terminal = sys.stderr.isatty()
    interval_s = _TERMINAL_PROGRESS_INTERVAL_S if is_terminal else _LOG_PROGRESS_INTERVAL_S
    due_s = time.monotonic() + interval_s

    def print_progress(read_s: float) -> None:
        nonlocal due_s
        if time.monotonic() >= due_s:
            due_s = time.monotonic() + interval_s
            line = escape_control_characters(f"{Path(file).name}: analysed {format_duration(read_s)}")
            print(line + (f"{_ERASE_LINE}\r" if is_terminal else "\n"), end="", file=sys.stderr, flush=True)

    try:
        yield print_progress
    finally:
        print(_ERASE_LINE * is_terminal, end="", file=sys.stderr, flush=True)


def _print_windows(file: str, windows: list[ClassifiedWindow], as_json: bool) -> None:
    lines = (
        json.dumps({"type": "window", "file": file, **w.to_json()})
        if as_json
        else f"{w.start_s:10.4f} s  circuit {w.circuit}  {w.phase}  {w.label} ({w.confidence:.3f})"
        for w in windows
    )
    print("\n".join(lines), flush=True)


def _print_analysis(file: str, analysis: Analysis, as_json: bool) -> None:
    from pqd_agent.reports.circuit_text import format_circuit_summary

    for summary in analysis.circuits:
        number, name = summary.circuit.circuit, summary.circuit.name
        circuit = f", {format_circuit(number, {number: name})}" if name or number else ""
        message = f"{file}{circuit}: {format_circuit_summary(summary)}"
        print_result(as_json, "recording", {"file": file, **summary.to_json()}, message)
    for warning in analysis.output.warnings:
        print(escape_control_characters(warning), file=sys.stderr)
    if as_json:
        for event in analysis.events:
            print_json("event", {"file": file, **event.to_json()})
    elif analysis.events:
        print_events(analysis.events)
    else:
        message = "No events." if analysis.circuits else f"{file}: no live voltage."
        print(escape_control_characters(message), flush=True)
