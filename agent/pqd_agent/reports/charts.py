"""The agent's charts, for both the pages and the reports."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from pqd_agent import standards
from pqd_agent.event_text import format_channel, is_named_channel
from pqd_agent.monitor.captures import Capture
from pqd_agent.monitor.events import Event
from pqd_agent.monitor.measurements.aggregation import INTERVAL_S
from pqd_agent.monitor.records import Snapshot
from pqd_agent.monitor.thresholds import Thresholds
from pqd_agent.signals import CircuitInfo
from pqd_agent.storage.event_statistics import IticPoint
from pqd_agent.storage.trends import TrendSeries
from pqd_shared.arrays import Floats
from pqd_shared.events import CurveResult
from pqd_shared.formatting import format_duration
from pqd_shared.model.classes import WINDOW_SAMPLES
from pqd_shared.web.charts import Axis, Band, Chart, Line, Marker, build_number_axis, build_steps, fit_axis

_ITIC_TICKS = ("0.1 ms", "1 ms", "10 ms", "0.1 s", "1 s", "10 s", "100 s", "1,000 s")
_ITIC_TIME = Axis("Duration", 1e-4, 1e3, [(10.0**n, name) for n, name in enumerate(_ITIC_TICKS, -4)], True)
_ITIC_MARKERS: dict[str, tuple[str, str]] = {  # (shape, legend label)
    CurveResult.WITHIN: ("dot", "within"),
    CurveResult.OUTSIDE: ("cross", "prohibited region (above) or no-damage region (below)"),
    CurveResult.UNDECIDED: ("diamond", "undecided"),
}
_DETAIL_CYCLES = 6


def build_live_chart(snapshot: Snapshot, circuit: CircuitInfo) -> Chart:
    """Chart the latest cycles, triggered on the first channel's rising zero crossing."""
    volts, nominal_v = snapshot.volts, circuit.nominal_v or 0
    trigger_index = (int(volts[:WINDOW_SAMPLES, 0].argmax()) - WINDOW_SAMPLES // 4) % WINDOW_SAMPLES
    sample_count = max(len(volts) - WINDOW_SAMPLES, WINDOW_SAMPLES)
    volts = volts[trigger_index:][:sample_count] if len(volts) > sample_count else volts
    cycles = np.arange(len(volts)) / WINDOW_SAMPLES
    return Chart(
        "The latest cycles of each phase",
        build_number_axis("Cycles", 0, len(volts) / WINDOW_SAMPLES, min_step=0.5),
        _build_voltage_axis("Voltage", volts, nominal_v),
        _build_phase_lines(cycles, volts / _get_unit_v(nominal_v), snapshot.phases),
        legend=_build_phase_legend(snapshot.phases, circuit.channels),
    )


def build_waveform_charts(event: Event, capture: Capture) -> list[Chart]:
    """Return one chart for each channel, all with the same voltage range."""
    times_ms, time_axis, bands = _build_event_axis(event, capture)
    voltage_axis = _build_voltage_axis("", capture.volts, capture.nominal_v)
    return [
        Chart(
            f"The waveform of phase {phase} around the {event.kind}",
            time_axis,
            replace(voltage_axis, title=format_channel(phase, channel) + voltage_axis.title),
            [Line(times_ms, volts / _get_unit_v(capture.nominal_v), f"{phase} single")],
            bands=bands,
        )
        for phase, channel, volts in zip(capture.phases, capture.channels, capture.volts.T, strict=False)
    ]


def build_detail_chart(event: Event, capture: Capture) -> Chart:
    """Chart `_DETAIL_CYCLES` cycles at the onset: few enough to tell harmonics, notches and ringing apart."""
    times_ms, time_axis, bands = _build_event_axis(event, capture)
    cycle_ms = 1000 / capture.frequency_hz
    first_ms = max(time_axis.low, -2 * cycle_ms)
    last_ms = min(time_axis.high, first_ms + _DETAIL_CYCLES * cycle_ms)
    mask = (first_ms <= times_ms) & (times_ms <= last_ms)
    # `event.phases` includes phases that join later, so draw the one whose RMS changes most at the onset.
    onset_pu = capture.rms_pu[(capture.rms_s - event.start_s) * 1000 <= last_ms]
    change_pu = np.abs(onset_pu - capture.rms_pu[0]).max(axis=0, initial=0).round(2)
    index = max(map(capture.phases.index, event.phases), key=lambda index: change_pu[index])
    phase, volts = capture.phases[index], capture.volts[:, index]
    title = f"{format_channel(phase, capture.channels[index])} at the onset"
    return Chart(
        f"A close-up of phase {phase} where the {event.kind} begins",
        build_number_axis(time_axis.title, first_ms, last_ms, 7),
        _build_voltage_axis(title, volts, capture.nominal_v),
        [Line(times_ms[mask], volts[mask] / _get_unit_v(capture.nominal_v), f"{phase} single")],
        bands=bands,
    )


def build_rms_chart(event: Event, capture: Capture, thresholds: Thresholds) -> Chart:
    _, time_axis, bands = _build_event_axis(event, capture)
    chart = Chart(
        f"RMS around the {event.kind}, from {capture.rms_pu.min():.2f} to {capture.rms_pu.max():.2f} pu",
        time_axis,
        fit_axis("RMS, pu", capture.rms_pu, thresholds.sag_pu - 0.05, thresholds.swell_pu + 0.05),
        _build_phase_lines((capture.rms_s - event.start_s) * 1000, capture.rms_pu, capture.phases),
        bands=bands,
        legend=_build_phase_legend(capture.phases, capture.channels),
    )
    return _add_thresholds(chart, thresholds, ("shade-event", "the event"))


def build_itic_chart(points: Sequence[IticPoint], link: Callable[[str], str] | None = None) -> Chart:
    slope, end_s = standards.ITIC_UPPER_SLOPE, _ITIC_TIME.high
    max_pu = min(max([2.0, *(point.voltage_pu * 1.05 for point in points)]), slope[0][1])
    # The top of the axis intersects the curve's first segment, which is linear in the logarithm of time.
    top_s = math.exp(np.interp(max_pu, (slope[1][1], slope[0][1]), np.log([slope[1][0], slope[0][0]])))
    upper = [(top_s, max_pu), *slope[1:], *build_steps(standards.ITIC_UPPER, slope[-1][0])]
    lower = build_steps(standards.ITIC_LOWER, standards.ITIC_LOWER[0][0])
    outside = [point for point in points if point.verdict == CurveResult.OUTSIDE]
    outside_count, event_count = (sum(point.events for point in group) for group in (outside, points))
    results = {CurveResult.WITHIN, CurveResult.OUTSIDE, *(point.verdict for point in points)}
    return Chart(
        f"The ITIC curve, with {outside_count:,} of {event_count:,} events outside it",
        _ITIC_TIME,
        build_number_axis("Voltage, % of nominal", 0, max_pu * 100),
        [Line(x, y * 100, "curve") for x, y in (np.minimum(curve, end_s).T for curve in (upper, lower))],
        # Crosses come last, so that they are drawn on top.
        sorted((_build_itic_marker(point, link) for point in points), key=lambda item: item.shape == "cross"),
        legend=[("curve", "ITIC limits"), *(entry for key, entry in _ITIC_MARKERS.items() if key in results)],
    )


def build_trend_charts(
    series: TrendSeries, time_axis: Axis, gaps: Floats, thresholds: Thresholds
) -> list[Chart]:
    """Return the RMS, mean RMS, frequency, THD and unbalance charts of one circuit."""
    x, bands = series.middle_s, _build_gap_bands(gaps, time_axis, "shade-no-data")

    def build_chart(title: str, means: Floats, low: float, high: float, *extremes: Floats) -> Chart:
        phases = series.phases[: means.shape[1]]
        lines, legend = _build_phase_lines(x, means, phases), _build_phase_legend(phases, phases)
        if extremes:
            bars = np.column_stack([*extremes, np.full(len(x), np.nan)])
            lines.insert(0, Line(x.repeat(3), bars.ravel(), "range"))
            legend.append(("range", "minimum to maximum"))
        y_axis = fit_axis(title, np.concatenate([means, *extremes], axis=None), low, high)
        return Chart(f"{title}, over time", time_axis, y_axis, lines, bands=bands, legend=legend)

    low_pu, high_pu, hz = thresholds.sag_pu - 0.02, thresholds.swell_pu + 0.02, series.mean_hz
    rms = build_chart("RMS, pu", series.mean_pu, low_pu, high_pu, series.lowest_pu, series.highest_pu)
    low_hz, high_hz = (59.8, 60.2) if (hz > 55).sum() > (hz <= 55).sum() else (49.8, 50.2)
    return [
        _add_thresholds(rms, thresholds, *[("shade-no-data", "no data")] * bool(bands)),
        build_chart("Mean RMS, pu", series.mean_pu, 0.97, 1.03),
        build_chart("Frequency, Hz", hz, low_hz, high_hz, series.lowest_hz, series.highest_hz),
        build_chart("THD, %", series.thd * 100, 0, 5),
        build_chart("Unbalance, %", series.unbalance * 100, 0, 2),
    ]


def build_recording_trend_charts(series: TrendSeries, until_s: float, thresholds: Thresholds) -> list[Chart]:
    """Return trend charts in time from the first sample, or none if `until_s` is under two intervals."""
    if until_s < 2 * INTERVAL_S:
        return []
    ticks = [(minutes * 60, name) for minutes, name in build_number_axis("", 0, until_s / 60, 7).ticks]
    time_axis = Axis("Minutes from the first sample", 0, until_s, ticks)
    return build_trend_charts(series, time_axis, np.empty((0, 2)), thresholds)


def build_availability_chart(time_axis: Axis, gaps: Floats) -> Chart:
    recording = Band(time_axis.low, time_axis.high, "shade-recording")
    bands = [recording, *_build_gap_bands(gaps, time_axis, "shade-blank")]
    legend = [("shade-recording", "recording"), ("shade-blank", "no data")]
    return Chart("Data availability", time_axis, Axis("", 0, 1, ()), bands=bands, legend=legend)


def _build_gap_bands(gaps: Floats, time_axis: Axis, style: str) -> list[Band]:
    """Return a band for each of `gaps`, shaped [gap_count, 2], that is over 0.1 % of the axis."""
    is_visible = gaps[:, 1] - gaps[:, 0] > (time_axis.high - time_axis.low) / 1000
    return [Band(start, end, style) for start, end in gaps[is_visible].tolist()]


def _build_itic_marker(point: IticPoint, link: Callable[[str], str] | None) -> Marker:
    percent, duration = point.voltage_pu * 100, format_duration(point.duration_s)
    title = f"Event {point.event_id}: {point.kind}, {percent:.0f} % of nominal for {duration}"
    title += f", and {point.events - 1:,} more like it" * (point.events > 1)
    url = link(f"/events/{point.event_id}") if link else None
    return Marker(point.duration_s, percent, _ITIC_MARKERS[point.verdict][0], title, url)


def _build_event_axis(event: Event, capture: Capture) -> tuple[Floats, Axis, list[Band]]:
    """Return the sample times in ms from the start of `event`, their axis, and the event's band."""
    times_ms = (capture.sample_s - event.start_s) * 1000
    axis = build_number_axis("ms from the event's start", float(times_ms[0]), float(times_ms[-1]), 7)
    return times_ms, axis, [Band(0, event.duration_s * 1000, "shade-event")]


def _get_unit_v(nominal_v: float) -> int:
    return 1000 if nominal_v >= 1000 else 1


def _build_voltage_axis(title: str, volts: Floats, nominal_v: float) -> Axis:
    unit_v = _get_unit_v(nominal_v)
    limit = max(float(np.abs(volts).max()), nominal_v * 1.55) * 1.05 / unit_v
    return build_number_axis(f"{title}, {'V' if unit_v == 1 else 'kV'}", -limit, limit)


def _add_thresholds(chart: Chart, thresholds: Thresholds, *extra_legend: tuple[str, str]) -> Chart:
    """Return `chart` with lines at the sag and swell thresholds."""
    low, high = thresholds.sag_pu, thresholds.swell_pu
    line = Line(
        [chart.x.low, chart.x.high, chart.x.high] * 2, [low, low, np.nan, high, high, np.nan], "limit"
    )
    label = " and ".join(np.format_float_positional(pu, min_digits=2) for pu in (low, high)) + " pu"
    return replace(chart, lines=[line, *chart.lines], legend=[*chart.legend, ("limit", label), *extra_legend])


def _build_phase_lines(x: Floats, values: Floats, phases: str) -> list[Line]:
    return [Line(x, column, phase) for phase, column in zip(phases, values.T, strict=False)]


def _build_phase_legend(phases: str, channels: Sequence[str]) -> list[tuple[str, str]]:
    pairs = zip(phases, channels, strict=True) if len(phases) > 1 else ()
    return [(phase, channel if is_named_channel(phase, channel) else phase) for phase, channel in pairs]
