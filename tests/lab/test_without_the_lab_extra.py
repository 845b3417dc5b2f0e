"""The commands of a plain install, with the `lab` extra's libraries hidden."""

import subprocess
import sys

import numpy as np
import pytest

from pqd_shared.synthesis.windows import generate_ideal_windows, make_balanced_labels
from pqd_shared.tables.window_files import write_data_directory
from support.machine import parse_json_lines

SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "onnxscript", "matplotlib", "psutil", "dpkt"]))
from pqd_lab.cli import main
main()
"""


@pytest.fixture
def run_lab(tmp_path):
    write_data_directory(
        tmp_path / "data", generate_ideal_windows(make_balanced_labels(5), np.random.default_rng(0))
    )

    def run_command(arguments):
        command = [sys.executable, "-c", SCRIPT, *arguments.split()]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120, check=False)

    return run_command


def test_a_federation_trains_from_scratch_under_sentry(run_lab):
    result = run_lab("simulate --data data --sites 2 --rounds 1 --from-scratch --json")

    assert result.returncode == 0, result.stderr
    assert [line["used"] for line in parse_json_lines(result.stdout, "round")] == [["site-1", "site-2"]]


@pytest.mark.parametrize("arguments", ["simulate --data data --model cnn", "bench site"])
def test_a_command_that_needs_the_extra_names_it(run_lab, arguments):
    result = run_lab(arguments)

    assert result.returncode == 2
    assert "pip install '.[lab]'" in result.stderr
    assert "Traceback" not in result.stderr
