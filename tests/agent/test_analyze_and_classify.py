"""`pqd-agent analyze` and `classify`, run as processes."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from pqd_agent.analysis import analyze_recording
from pqd_lab.testing.recording_writers import encode_comtrade, save_record
from pqd_shared.model.classes import CLASSES
from pqd_shared.tables.window_files import read_windows, to_csv
from support.machine import parse_json_lines, run_command
from support.recordings import make_three_phases
from support.waves import get_classifier

SINE = np.sin(np.arange(100) * 2 * np.pi / 100)
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from pqd_agent.cli import main; main()"


@pytest.fixture
def feeder(tmp_path):
    return save_record(tmp_path / "feeder.cfg", *encode_comtrade(make_three_phases(sag=(0.4, 0.6, 0.5))))


def test_batch_continues_after_an_invalid_file_and_reads_each_record_once(tmp_path, feeder):
    config, data = encode_comtrade(make_three_phases())
    save_record(tmp_path / "cut.cfg", config, data[:9000])

    result = run_command("pqd-agent", "analyze", *sorted(tmp_path.glob("*.*")), "--json")

    (summary,), (sag,) = (
        parse_json_lines(result.stdout, "recording"),
        parse_json_lines(result.stdout, "event"),
    )
    assert (result.returncode, result.stderr.count("\n"), "cut.dat ends after" in result.stderr) == (
        2,
        1,
        True,
    )
    assert (summary["channels"], summary["rate_hz"], summary["nominal_measured"]) == (
        ["VA", "VB", "VC"],
        4000,
        True,
    )
    assert summary["nominal_v"] == pytest.approx(230, abs=0.1)
    assert (sag["file"], sag["kind"], sag["phases"], sag["open"]) == (str(feeder), "sag", ["A"], False)


def test_exported_windows_are_a_window_file_and_replace_nothing(tmp_path, feeder):
    result = run_command(
        "pqd-agent", "analyze", feeder, feeder, "--windows", "--export-windows", tmp_path / "w", "--json"
    )

    printed = parse_json_lines(result.stdout, "window")
    first, second = (np.concatenate(list(read_windows(path))) for path in (tmp_path / "w").glob("*.csv"))
    assert len(first) == len(second) == len(printed) / 2 > 140
    assert [CLASSES[label] for label in get_classifier().predict_labels(first)] == [
        w["label"] for w in printed[: len(first)]
    ]


def test_recording_that_may_begin_in_a_sag_gets_a_warning(tmp_path, feeder):
    volts = make_three_phases(sag=(0, 0.2, 0.6))[:, :1]
    late = save_record(tmp_path / "late.cfg", *encode_comtrade(volts, names=["VA"]))

    assert "Give --nominal" in analyze_recording(late, get_classifier()).output.warnings[0]
    assert analyze_recording(feeder, get_classifier()).output.warnings == []


def test_invalid_option_exits_2_with_a_message(feeder):
    result = run_command("pqd-agent", "analyze", feeder, "--timezone", "Mars/Olympus")

    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("--timezone Mars/Olympus cannot be used: give a zone")


def test_a_longer_recording_takes_no_more_memory(tmp_path):
    def measure_peak_bytes(seconds):
        path = save_record(tmp_path / "long.cfg", *encode_comtrade(make_three_phases(seconds)))
        tracemalloc.start()
        assert analyze_recording(path, get_classifier()).events == []
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(80) < 1.1 * measure_peak_bytes(20)


def test_classify_streams_a_pipe_row_by_row_without_torch():
    arguments = [sys.executable, "-c", WITHOUT_TORCH, "classify", "-", "--json"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(arguments, text=True, **pipes) as process:
        predictions = []
        for window in (SINE, SINE * 0.02):
            process.stdin.write(to_csv(window[None]).decode())
            process.stdin.flush()
            predictions += parse_json_lines(process.stdout.readline())
        _, errors = process.communicate("1,2,3\n", timeout=30)

    assert [(prediction["row"], prediction["label"]) for prediction in predictions] == [
        (0, "Pure_Sinusoidal"),
        (1, "Interruption"),
    ]
    assert process.returncode == 2
    assert "standard input: row 2 (line 3) has 3 values, not 100." in errors
