import os
import threading

import numpy as np
import pytest

from pqd_agent.signal_options import SignalOptions
from pqd_agent.sources import pipe
from pqd_agent.sources.registry import open_source, resolve_source_path
from pqd_agent.storage.monitor_database import MonitorDatabase
from pqd_agent.storage.monitor_writer import MonitorWriter
from pqd_shared.errors import InputError
from support.monitoring import run_monitoring
from support.recordings import make_three_phases

ADC = {"rate": 4000, "phases": 3, "nominal": 230}
HEALTHY = make_three_phases(0.5).astype("<f4").tobytes()


@pytest.fixture
def fifo(tmp_path, monkeypatch):
    monkeypatch.setattr(pipe, "_RECONNECT_TIMEOUT_S", 0.1)
    os.mkfifo(tmp_path / "adc")
    return tmp_path / "adc"


def run_until_eof(fifo, content, **options):
    with run_monitoring(fifo, fifo.parent, **ADC | options) as site:
        with fifo.open("wb", buffering=0) as adc:
            for index in range(0, len(content), 1001):  # Never a whole number of samples.
                adc.write(content[index : index + 1001])
        site.loop.result(20)
    return site


@pytest.mark.parametrize(("sample_type", "scale"), [("float32", 1), ("int16", 0.02), ("int32", 1e-4)])
def test_sag_is_reported_at_open_and_close_and_stored_once(fifo, sample_type, scale):
    counts = make_three_phases(sag=(0.3, 0.5, 0.5), frequency_hz=60) / scale

    site = run_until_eof(fifo, counts.astype(sample_type).tobytes(), sample_type=sample_type, scale=scale)

    opened, ended = site.announced
    assert (opened.id, opened.open, ended.open, ended.kind) == (ended.id, True, False, "sag")
    assert (ended.start_s, ended.duration_s, ended.magnitude_pu) == pytest.approx((0.3, 0.2, 0.5), abs=0.025)
    assert (site.status.to_json()["circuits"][0]["nominal_hz"], site.status.notices) == (60, ())
    with MonitorWriter(fifo.parent) as store:
        assert store.events.list_events() == [ended]


def test_initially_dead_line_is_an_interruption_and_its_frequency_is_detected_later(fifo):
    volts = np.concatenate([np.zeros((40_000, 3)), make_three_phases(3, frequency_hz=60)])

    site = run_until_eof(fifo, volts.astype("<f4").tobytes())

    assert set(site.get_kinds()) == {"sag", "interruption"}
    assert max(event.start_s + event.duration_s for event in site.get_final_events()) == pytest.approx(
        10, abs=0.1
    )
    assert site.status.to_json()["circuits"][0]["nominal_hz"] == 60


def test_stall_opens_a_gap_and_the_next_samples_close_it(fifo):
    with (
        run_monitoring(fifo, fifo.parent, **ADC, stall_seconds=0.3) as site,
        fifo.open("wb", buffering=0) as adc,
    ):
        adc.write(HEALTHY)
        site.wait_until(lambda: site.announced)
        assert (site.announced[0].kind, site.announced[0].open, site.status.state) == ("gap", True, "silent")
        with MonitorDatabase(fifo.parent) as log:
            site.wait_until(lambda: log.events.list_events()[0].duration_s > 1)
        adc.write(HEALTHY)
        site.wait_until(site.get_final_events)

    gap = site.get_final_events()[0]
    assert (gap.start_s, gap.open, gap.withdrawn, set(site.get_kinds())) == (0.5, False, False, {"gap"})
    assert gap.duration_s >= 0.5


def test_stored_gap_is_removed_when_the_backlog_arrives(fifo):
    with (
        run_monitoring(fifo, fifo.parent, **ADC, stall_seconds=0.3) as site,
        fifo.open("wb", buffering=0) as adc,
    ):
        adc.write(HEALTHY)
        site.wait_until(lambda: site.announced)
        assert not site.status.is_healthy
        adc.write(HEALTHY * 8)
        site.wait_until(site.get_final_events)

    gap = site.get_final_events()[0]
    assert (gap.id, gap.withdrawn, gap.duration_s) == (site.announced[0].id, True, 0)
    with MonitorDatabase(fifo.parent) as log:
        assert log.events.get_event(gap.id) is None


def test_pipe_is_unhealthy_until_it_delivers(fifo):
    with run_monitoring(fifo, fifo.parent, **ADC) as site, fifo.open("wb", buffering=0) as adc:
        site.wait_until(lambda: site.status.source)
        assert not site.status.is_healthy
        adc.write(HEALTHY)
        site.wait_until(lambda: site.status.is_healthy)


def test_monitor_continues_while_the_disk_is_blocked(fifo, monkeypatch):
    unblocked, store_output = threading.Event(), MonitorWriter.store_output

    def store_when_unblocked(store, output, *hashes):
        assert not output.coverage or unblocked.wait(30)
        return store_output(store, output, *hashes)

    monkeypatch.setattr(MonitorWriter, "store_output", store_when_unblocked)
    with (
        run_monitoring(fifo, fifo.parent, **ADC, stall_seconds=60) as site,
        fifo.open("wb", buffering=0) as adc,
    ):
        for end_s in (1, 2):
            adc.write(make_three_phases(1, sag=(0.5, 0.6, 0.5)).astype("<f4").tobytes())
            site.wait_until(
                lambda s=end_s: any(
                    snapshot.at_s > s - 0.1 for snapshot in site.status.get_snapshots().values()
                )
            )
        assert site.announced == []
        unblocked.set()

    sags = [event for event in site.get_final_events() if event.kind == "sag"]
    assert [(event.circuit_name, event.source) for event in sags] == [("adc", str(fifo))] * 2


def test_writer_restart_gives_a_gap_and_discards_the_partial_frame(fifo, monkeypatch):
    monkeypatch.setattr(pipe, "_RECONNECT_TIMEOUT_S", 20)
    has_seen_eof, flush_items = threading.Event(), pipe.StreamDecoder.flush_items

    def flush_at_eof(decoder):
        yield from flush_items(decoder)
        has_seen_eof.set()

    monkeypatch.setattr(pipe.StreamDecoder, "flush_items", flush_at_eof)
    with run_monitoring(fifo, fifo.parent, **ADC, stall_seconds=20) as site:
        fifo.write_bytes(HEALTHY + b"\0\0\0")
        site.wait_until(has_seen_eof.is_set)
        fifo.write_bytes(HEALTHY)
        site.wait_until(site.get_final_events)

    assert site.get_kinds() == ["gap"]


def test_nan_samples_are_a_gap(fifo):
    volts = make_three_phases()
    volts[2000:2400] = np.nan

    site = run_until_eof(fifo, volts.astype("<f4").tobytes())

    assert [(event.kind, event.start_s, event.duration_s) for event in site.get_final_events()] == [
        ("gap", 0.5, 0.1)
    ]


@pytest.mark.parametrize("limit", [32767, 2047])
def test_clipping_is_reported_for_any_adc_resolution(fifo, limit):
    scale = 300 / limit
    counts = np.clip(make_three_phases() / scale, -limit - 1, limit).astype("<i2")

    site = run_until_eof(fifo, counts.tobytes(), sample_type="int16", scale=scale)

    assert site.status.clipped_samples > 0
    assert "clipping" in site.status.notices[0]


def test_nominal_off_by_root_three_gives_a_warning(fifo):
    site = run_until_eof(fifo, HEALTHY * 4, nominal=400)

    assert "√3" in site.status.notices[0]


def test_text_input_is_rejected(fifo):
    with pytest.raises(InputError, match="not raw samples"):
        run_until_eof(fifo, b"Va,Vb,Vc\n" + b"96.1,-317.2,221.1\n" * 50)


@pytest.mark.parametrize(
    ("spec", "options", "remedy"),
    [
        ("-", {"rate": 4000}, "Give --nominal"),
        ("-", {"nominal": 230}, "Give their --rate"),
        ("sv:no-such-link", {"nominal": 230}, "no interface"),
        ("watch:nowhere", {}, "is not a directory"),
        (".", {}, "watch:"),
        ("dmeo", {}, "or demo"),
    ],
)
def test_invalid_source_is_rejected_when_opened(spec, options, remedy):
    with pytest.raises(InputError, match=remedy):
        open_source(spec, SignalOptions(**options))


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("a.cfg", "/site/a.cfg"),
        ("WATCH:in", "WATCH:/site/in"),
        ("/dev/adc", "/dev/adc"),
        ("Demo", "Demo"),
        ("-", "-"),
        ("sv:eth0", "sv:eth0"),
    ],
)
def test_only_paths_are_resolved_against_the_base_directory(spec, expected):
    assert resolve_source_path(spec, "/site") == expected


def test_wrong_sample_type_gives_a_warning(fifo, caplog):
    run_until_eof(fifo, (make_three_phases(0.1) * 100).astype("<i2").tobytes())

    assert "Check --sample-type" in caplog.text
