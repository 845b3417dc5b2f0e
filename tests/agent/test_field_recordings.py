"""Recordings from relays, meters and merging units, compared with reference values."""

import json
import shutil

import comtrade
import numpy as np
import pytest

from pqd_agent.analysis import analyze_recording
from pqd_agent.formats.comtrade.writer import export_comtrade
from pqd_agent.formats.registry import open_raw_recording
from pqd_agent.models import load_classifier
from pqd_agent.signal_options import SignalOptions
from pqd_shared.errors import InputError

RMS_KINDS = ("sag", "swell", "interruption")
REFERENCE_RECORDINGS = [
    *(f"rte/fault-{number:02}.npy" for number in (0, 1, 2, 4, 7, 8, 9, 10)),
    "generator-bench/FAULT_GER_ZN_009_TYPE_AG_POSEXT_ACT1000_REA1000_INC000.csv",
    "schneider-ion7650/keating_1999.CFG",
    "ge-850/real_1999_bin.cfg",
    "relay-vendors/3.cfg",
    "relay-vendors/4.CFG",
]


@pytest.fixture(scope="module")
def analyze(field):
    classifier = load_classifier()
    return lambda name, **options: analyze_recording(field / name, classifier, SignalOptions(**options))


def is_match(event, expected, tolerance_s):
    def is_within(value, bounds, tolerance):
        return bounds[0] - tolerance <= value <= bounds[1] + tolerance

    duration_range_s = expected["duration_s"]
    return (
        event.kind == expected["kind"]
        and abs(event.start_s - expected["start_s"]) <= tolerance_s
        and (
            event.open
            if duration_range_s is None
            else not event.open and is_within(event.duration_s, duration_range_s, tolerance_s)
        )
        and is_within(event.magnitude_pu, expected["magnitude_pu"], 0.03)
    )


@pytest.mark.parametrize("name", REFERENCE_RECORDINGS)
def test_rms_events_match_reference_values(field, analyze, name):
    reference = json.loads((field / "expected.json").read_text())[name]
    arguments = reference["options"].split()

    analysis = analyze(
        name, **{option[2:]: value for option, value in zip(arguments[::2], arguments[1::2], strict=True)}
    )

    tolerance_s = 1.5 / analysis.circuits[0].circuit.frequency_hz + 1e-9
    events = [event for event in analysis.events if event.kind in RMS_KINDS and event.circuit == 0]
    required = [expected for expected in reference["events"] if not expected["marginal"]]
    assert [e for e in required if not any(is_match(event, e, tolerance_s) for event in events)] == []
    assert [
        event for event in events if not any(is_match(event, e, tolerance_s) for e in reference["events"])
    ] == []


def test_generator_at_78_to_85_hz_gives_frequency_event(analyze):
    analysis = analyze("relay-vendors/4.CFG")

    [event] = [event for event in analysis.events if event.kind == "frequency"]
    assert event.start_s == pytest.approx(0, abs=0.03)
    assert 78 / 50 < event.magnitude_pu < 85.5 / 50
    assert not any("--rate" in warning for warning in analysis.output.warnings)


def test_fault_dc_is_preserved_when_exported_capture_is_analysed(field, tmp_path):
    classifier = load_classifier()
    analysis = analyze_recording(field / "relay-vendors/1.cfg", classifier, captures=True)
    swell = max(analysis.events, key=lambda event: event.magnitude_pu)
    captures = [capture for capture in analysis.output.captures if capture.event_id == swell.id]
    for name, content in export_comtrade("mg1", swell, captures).items():
        (tmp_path / name).write_bytes(content)

    reanalysis = analyze_recording(next(tmp_path.glob("*.cfg")), classifier)

    assert max(event.magnitude_pu for event in reanalysis.events) == pytest.approx(
        swell.magnitude_pu, abs=0.005
    )


def test_generator_phases_are_selected_from_18_columns(analyze):
    circuit = analyze(REFERENCE_RECORDINGS[8]).circuits[0].circuit

    assert (circuit.channels, circuit.frequency_hz) == (("2-VGERA", "3-VGERB", "4-VGERC"), 60)


def test_meter_capture_has_one_transient_near_sample_680(analyze):
    analysis = analyze("schneider-ion7650/keating_1999.CFG")

    (event,) = analysis.events
    assert event.kind == "transient"
    assert event.start_s * analysis.circuits[0].rate_hz == pytest.approx(680, abs=50)


@pytest.mark.parametrize(
    ("name", "duration_s"), [("ge-850/real_1999_bin.cfg", 5), ("mains-wav/001_ref.wav", 482)]
)
def test_healthy_supply_gives_no_events(analyze, name, duration_s):
    analysis = analyze(name)

    assert [round(summary.duration_s) for summary in analysis.circuits] == [duration_s]
    assert analysis.events == []


def test_record_with_83_sample_rates_has_no_gap(analyze):
    analysis = analyze("relay-vendors/1.cfg")

    assert analysis.circuits[0].duration_s == pytest.approx(2.209, abs=0.005)  # Its last time stamp.
    assert "gap" not in {event.kind for event in analysis.events}


def test_recorder_has_one_sag_per_waveform_segment_and_none_in_envelopes(analyze):
    analysis = analyze("recorder-220kv/xtz.cfg")

    first, second = (event for event in analysis.events if event.circuit == 0 and event.kind in RMS_KINDS)
    assert analysis.circuits[0].circuit.channels[0] == "220kV母线I_Ua"
    assert (first.start_s, second.start_s) == pytest.approx((0.22, 1.35), abs=0.03)
    for sag in (first, second):
        assert (sag.kind, sag.phases) == ("sag", ("A",))
        assert (sag.magnitude_pu, sag.duration_s) == pytest.approx((0.67, 0.05), abs=0.03)


def test_deenergized_bus_in_1991_record_gives_no_events(analyze):
    analysis = analyze("revision-1991/ascii_1991.cfg")

    assert [event for event in analysis.events if event.circuit == 0] == []
    assert "no live voltage on Ua1, Ub1, Uc1" in analysis.output.warnings[0]


def test_deenergized_record_gives_warning_or_error_if_rate_is_overridden(analyze):
    analysis = analyze("relay-vendors/5.cfg")

    assert (analysis.circuits, analysis.events) == ([], [])
    assert "no live voltage on Ua, Ub, Uc" in analysis.output.warnings[0]
    for name in "relay-vendors/5.cfg", "revision-1991/ascii_1991.cfg":
        with pytest.raises(InputError, match="no live voltage"):
            analyze(name, rate=3000)


def test_process_bus_stream_is_read_among_other_traffic(analyze):
    analysis = analyze("sampled-values/E_pcap.pcapng")

    (summary,) = analysis.circuits
    assert (summary.rate_hz, summary.circuit.frequency_hz, round(summary.duration_s * 4000)) == (
        4000,
        50,
        25609,
    )
    assert [event for event in analysis.events if event.kind in (*RMS_KINDS, "gap")] == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("currents-only/test.cfg", r"no voltage channel.*Ia \(A\).*Ic \(A\).*3Io \(A\)"),
        ("synchrophasor/C37.118_1PMU_UDP.pcap", "phasors hold no waveform. Use .*COMTRADE"),
        ("format-samples/sample_bin.cfg", "too short"),
        ("format-samples/sample_ascii.cff", "no voltage channel"),
        ("format-samples/sample_float32.cff", "no voltage channel"),
        ("format-samples/sample_iso8859-1.cfg", "no voltage channel"),
    ],
)
def test_unsupported_recording_error_names_cause(analyze, name, message):
    with pytest.raises(InputError, match=message):
        analyze(name)


@pytest.mark.parametrize(
    ("config", "data", "encoding"),
    [
        ("sample_ascii.cfg", "sample_ascii.dat", "utf-8"),
        ("sample_ascii.cfg", "sample_ascii_missing.dat", "utf-8"),
        ("sample_ascii_utf-8.cfg", "sample_ascii.dat", "utf-8"),
        ("sample_sub_char.cfg", "sample_ascii.dat", "utf-8"),
        ("sample_iso8859-1.cfg", "sample_iso8859-1.dat", "latin-1"),
        ("sample_bin.cfg", "sample_bin.dat", "utf-8"),
        ("sample_bin.cfg", "sample_bin_missing.dat", "utf-8"),
        ("sample_ascii.cff", None, "utf-8"),
        ("sample_float32.cff", None, "utf-8"),
    ],
)
def test_format_samples_decode_identically_to_comtrade_library(field, tmp_path, config, data, encoding):
    path = tmp_path / f"record{config[-4:]}"
    shutil.copyfile(field / "format-samples" / config, path)
    if data:
        shutil.copyfile(field / "format-samples" / data, path.with_suffix(".dat"))
    oracle = comtrade.load(str(path), encoding=encoding, ignore_warnings=True)

    raw = open_raw_recording(path, SignalOptions())

    stored = np.concatenate([block.values for _, block in raw.read()])
    for channel, reference, values in zip(
        raw.channels, oracle.cfg.analog_channels, oracle.analog, strict=True
    ):
        ratio = reference.primary / reference.secondary if reference.pors.upper() == "S" else 1
        actual = stored[:, channel.column] * channel.gain + channel.offset
        np.testing.assert_allclose(actual, np.array(values) * ratio, rtol=1e-5)
