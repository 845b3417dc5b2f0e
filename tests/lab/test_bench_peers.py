"""Short forms of `pqd-lab bench`. They check that each row measures real work, not how fast it is."""

import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from typer.testing import CliRunner

from pqd_lab.bench import commands, timing
from pqd_lab.bench.commands import CommandTimer
from pqd_lab.bench.peers import federation, flower, from_scratch, inference
from pqd_lab.bench.peers.comparison import Comparison
from pqd_lab.bench.timing import Series, time_interleaved
from pqd_lab.cli import app, bench_peers
from pqd_lab.data import split_dataset
from pqd_shared.errors import InputError, PqdError
from pqd_shared.model.classifier import Classifier
from pqd_shared.model.registry import DEFAULT_NETWORK, load_network
from pqd_shared.synthesis.windows import generate_ideal_windows, make_balanced_labels
from pqd_shared.tables.window_files import write_data_directory
from support.machine import parse_json_lines, skip_unless
from support.recordings import make_three_phases

WINDOWS = generate_ideal_windows(make_balanced_labels(10), np.random.default_rng(0))
DATA = split_dataset(WINDOWS, 0)


def run_bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False).stdout


@pytest.fixture
def peers(monkeypatch):
    skip_unless(
        find_spec("flwr") and find_spec("pqopen"), "the peers are not installed: run `make test-peers`"
    )
    for name, value in flower.OFFLINE.items():
        monkeypatch.setenv(name, value)


def test_workloads_are_interleaved_and_warm_up_runs_are_excluded(monkeypatch):
    calls, costs_s = [], {"a": iter([50, 1, 3]), "b": iter([50, 8, 8])}
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(cost_s for _, cost_s in calls))
    sides = [(name, lambda name=name: calls.append((name, next(costs_s[name])))) for name in "ab"]

    assert time_interleaved(2, 0.5, *sides) == [Series("a", [2, 6]), Series("b", [16, 16])]
    assert [name for name, _ in calls] == list("ababab")


def test_comparison_reports_median_range_and_missed_target():
    text = str(Comparison("Work", "s", Series("we", [1, 2, 9]), Series("they", [5]), target=3))

    assert text.startswith("Work, in s: 2.5 times, target 3: MISSED")
    assert "2 (1–9)" in text


def test_less_accurate_model_misses_the_speed_target(monkeypatch):
    network = load_network(DEFAULT_NETWORK)
    blank, good = (Classifier(network.export(scale * network.load_pretrained_weights())) for scale in (0, 1))
    monkeypatch.setattr(inference, "_BATCH_CASES", [(256, "256 windows", 1e-6)])

    assert [row.is_met for row in inference.compare(blank, good, DATA.test, 1)] == [False]
    assert [row.is_met for row in inference.compare(good, blank, DATA.test, 1)] == [True]


@pytest.mark.peers
def test_the_chosen_rows_are_measured_and_no_others(tmp_path, peers):
    write_data_directory(tmp_path / "data", WINDOWS)
    for name in DEFAULT_NETWORK, "cnn-lstm":
        network = load_network(name)
        weights = (
            network.load_pretrained_weights() if network.has_pretrained_weights else np.zeros(network.size)
        )
        network.export_to(tmp_path / name, weights)
    options = (
        "--data",
        tmp_path / "data",
        "--model",
        tmp_path / DEFAULT_NETWORK,
        "--peer-model",
        tmp_path / "cnn-lstm",
    )

    lines = parse_json_lines(
        run_bench("--row", "inference", "--row", "monitor", "--repeats", 1, "--json", *options)
    )

    assert [(line["row"], line["target"]) for line in lines] == [
        ("inference", 2.5),
        ("inference", 6),
        ("monitor", 2),
    ]
    assert all(line["ratio"] == line["peer"]["runs"][0] / line["ours"]["runs"][0] for line in lines)
    assert lines[0]["note"].endswith("the peer 5.88%.")  # With no weights, it gives one of 17 answers.


@pytest.mark.peers
def test_a_median_that_differs_from_flowers_is_not_timed(peers, monkeypatch):
    from pqd_lab.bench.peers import median

    assert [row.work for row in median.compare(1, [10])] == ["The median of 10 sites"]
    monkeypatch.setattr(median, "compute_median", lambda submitted: submitted.updates.mean(axis=0))
    with pytest.raises(PqdError, match="differ"):
        list(median.compare(1, [10]))


def test_a_missing_peer_is_named_before_anything_runs(monkeypatch):
    monkeypatch.setattr(bench_peers, "find_spec", lambda _: None)

    with pytest.raises(InputError, match="make install-peers"):
        run_bench()


def test_options_before_a_subcommand_are_rejected():
    with pytest.raises(InputError, match="after it"):
        run_bench("--json", "monitor")


def test_from_scratch_reports_unreached_goal_and_protocol_traffic(monkeypatch):
    monkeypatch.setattr(from_scratch, "FROM_SCRATCH_ROUNDS", 1)

    *_, seconds, traffic = from_scratch.compare(DATA, 1, sites=2, goal=1.01)

    assert "STOPPED" in seconds.note
    assert "MISSED in accuracy" in str(traffic)
    for series, name in (traffic.ours, DEFAULT_NETWORK), (traffic.peer, "cnn-lstm"):
        # For each site: the first model, its update, and the second model.
        assert 1 < series.median * 1e6 / (2 * 3 * 4 * load_network(name).size) < 1.05


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_process_memory_includes_descendants(process_group):
    child = """data = b'x' * 10**8; print('{"type": "full"}', flush=True); open(0).read()"""
    shell = process_group.start(
        "site", "sh", "-c", '"$0" -c "$1"; true', sys.executable, child, stdin=subprocess.PIPE
    )

    with shell.popen.stdin:
        shell.read_line("full")
        assert 100 < federation._get_private_mb(shell.popen.pid) < 130


def test_flower_client_trains_with_the_product_recipe(tmp_path):
    from pqd_lab.bench.peers.flower_work import train_site

    write_data_directory(tmp_path / "mg1", WINDOWS)
    base = load_network(DEFAULT_NETWORK).load_pretrained_weights()

    first, samples = train_site(tmp_path / "mg1", base, 1, 20)
    last, _ = train_site(tmp_path / "mg1", base, 20, 20)

    assert samples == len(WINDOWS)
    assert 0 < np.linalg.norm(last - base) < np.linalg.norm(first - base) / 4  # The rate falls.
    assert (tmp_path / "trained").read_text() == ".."


@pytest.mark.skipif(sys.platform != "linux", reason="it counts memory as Linux does")
def test_command_peak_memory_excludes_the_parent_process(tmp_path):
    result = CommandTimer(tmp_path, 1).time_classify(3)

    assert len((tmp_path / "windows.csv").read_text().splitlines()) == 3
    assert 40 < result.peak_mb < 150


@pytest.mark.skipif(sys.platform != "linux", reason="it counts memory as Linux does")
def test_a_command_that_misses_an_event_is_not_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(
        commands, "_generate_volts", lambda seconds, rate_hz: make_three_phases(seconds, rate_hz)
    )

    with pytest.raises(PqdError, match="0 results of 1"):
        next(CommandTimer(tmp_path, 1).time_analyze(1))
