"""Live 9-2LE, from frames to source items, on simulated clocks."""

from datetime import timedelta

import numpy as np
import pytest

from pqd_agent.formats.comtrade.writer import export_comtrade
from pqd_agent.learning.labels import list_event_cycles
from pqd_agent.monitor.pipeline import Monitor
from pqd_agent.monitor.records import MonitorOutput
from pqd_agent.reports import charts
from pqd_agent.signal_options import SignalOptions
from pqd_agent.signals import CircuitInfo
from pqd_agent.sources.items import SampleBatch, SourceTimeout, SourceWarning
from pqd_agent.sources.process_bus import StreamReader
from pqd_agent.storage.monitor_writer import MonitorWriter
from pqd_agent.time_base import Clocks
from support.monitoring import classifier
from support.recordings import make_three_phases
from support.sv_frames import build_frames

VOLTS = make_three_phases(0.4)
UNIX_OFFSET_S = 1.8e9


def read_frames(frames, clock_step_s=0.0, **options):
    """Return the source items. The wall clock steps by `clock_step_s` half a second after the first frame."""
    now_s, items = 0.0, []
    clocks = Clocks(lambda: now_s, lambda: now_s + UNIX_OFFSET_S + clock_step_s * (now_s > 1000.5))
    reader = StreamReader(SignalOptions(nominal=230, **options), clocks)
    for index in range(0, len(frames), 60):
        batch = frames[index : index + 60]
        now_s = batch[-1][0] + 0.01
        items += reader.read_frames(batch)
    return items


def filter_items(items, item_type):
    return [item for item in items if isinstance(item, item_type)]


def test_key_does_not_depend_on_the_other_streams():
    second = build_frames(VOLTS, svid="MU02")

    together = filter_items(read_frames(sorted(build_frames(VOLTS) + second)), CircuitInfo)
    (alone,) = filter_items(read_frames(second), CircuitInfo)

    assert [(circuit.key, circuit.name) for circuit in together] == [("sv:MU01", "MU01"), ("sv:MU02", "MU02")]
    assert alone.key == "sv:MU02"


def test_wall_clock_step_moves_the_origin_and_gives_no_gap():
    items = read_frames(build_frames(make_three_phases(1)), clock_step_s=3600)

    (circuit,) = filter_items(items, CircuitInfo)
    assert circuit.origin_s == pytest.approx(UNIX_OFFSET_S + 1000 + 3600, abs=0.001)
    assert filter_items(items, SampleBatch)[-1].block.end_s == pytest.approx(1)


def test_valid_phases_are_monitored_without_loss_while_one_is_invalid():
    volts = make_three_phases(3)
    volts[2000:6000, 2] = np.nan

    items = read_frames(build_frames(volts))

    assert [circuit.name for circuit in filter_items(items, CircuitInfo)] == ["MU01", "MU01 (Va, Vb)", "MU01"]
    assert "MU01.Vc: marked invalid" in filter_items(items, SourceWarning)[0].text
    phase_a = np.concatenate([batch.block.values[:, 0] for batch in filter_items(items, SampleBatch)])
    assert len(phase_a) >= len(volts) - 60  # The batch in which validity ended.
    assert not filter_items(items, SourceTimeout)


def test_phase_that_is_invalid_from_the_start_is_left_out():
    volts = make_three_phases(1) * [1, 1, np.nan]

    items = read_frames(build_frames(volts))

    assert [circuit.channels for circuit in filter_items(items, CircuitInfo)] == [("MU01.Va", "MU01.Vb")]
    actual = np.concatenate([batch.block.values for batch in filter_items(items, SampleBatch)])
    np.testing.assert_allclose(actual, volts[:, :2], atol=0.0051)


@pytest.mark.parametrize(("invalid_column", "expected_phases"), [(0, "BC"), (1, "AC")])
def test_sag_on_vc_is_on_phase_c_while_another_phase_is_invalid(tmp_path, invalid_column, expected_phases):
    volts = make_three_phases(1.2)
    volts[2800:3400, 2] *= 0.5
    volts[:, invalid_column] = np.nan
    items = read_frames(build_frames(volts), frequency=50)
    (circuit,) = filter_items(items, CircuitInfo)
    monitor, output = Monitor(circuit, classifier), MonitorOutput()

    for batch in filter_items(items, SampleBatch):
        output.extend(monitor.feed_block(batch.block))
    assert monitor.get_snapshot().phases == expected_phases
    output.extend(monitor.finish())

    period = circuit.origin - timedelta(hours=1), circuit.origin + timedelta(hours=1)
    with MonitorWriter(tmp_path) as writer:
        writer.store_output(output)
        (sag,), (trend,), series = (
            writer.events.list_events(),
            writer.trends.list_trends(*period),
            writer.trends.get_trend_series(0, *period),
        )
        (capture,), (downtime,) = writer.captures.get_captures(sag.id), writer.resume_monitoring(period[1])
    assert sag.phases == ("C",)
    assert (trend.phases, series.phases, "".join(downtime.phases)) == (expected_phases,) * 3
    assert trend.rms_min_pu == pytest.approx([1, 0.5], abs=0.01)
    assert [series.lowest_pu.item(), series.highest_pu.item()] == pytest.approx([0.5, 1], abs=0.01)
    assert {cycle.phase for cycle in list_event_cycles(sag, [capture]) if cycle.in_event} == {"C"}
    assert "phase C" in charts.build_detail_chart(sag, capture).description
    assert b"2,VC,C,MU01.Vc," in export_comtrade("mg3", sag, [capture])[f"mg3-event-{sag.id}.cfg"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"volts": VOLTS, "simulate": True}, "is a test set's"),
        ({"volts": None, "data_set": np.ones((1600, 4))}, "has 4 values"),
        ({"volts": None, "data_set": np.tile(np.pad(VOLTS * 307, ((0, 0), (0, 1))), 2)}, "its currents"),
        ({"volts": VOLTS * np.nan}, "every voltage invalid"),
    ],
)
def test_stream_that_is_not_monitored_gives_one_warning_with_the_cause(arguments, cause):
    (warning,) = read_frames(build_frames(**arguments))

    assert cause in warning.text


def test_simulated_stream_is_monitored_when_channels_names_it():
    frames = sorted(build_frames(VOLTS) + build_frames(VOLTS / 2, simulate=True))

    (circuit,) = filter_items(read_frames(frames, channels="MU01 simulated"), CircuitInfo)

    assert circuit.name == "MU01 simulated"
