import numpy as np
import pytest

from pqd_shared.model.classifier import Classifier
from pqd_shared.model.registry import load_network
from pqd_shared.synthesis.windows import generate_ideal_windows
from pqd_shared.tables.window_files import write_data_directory
from support.machine import run_command

DATA = generate_ideal_windows(np.tile([0, 3], 100), np.random.default_rng(0))


@pytest.mark.parametrize("name", ["cnn", "lstm", "cnn-lstm"])
def test_each_of_the_papers_networks_learns_in_a_live_federation_and_exports(process_group, tmp_path, name):
    write_data_directory(tmp_path / "data", DATA)
    coordinator = process_group.start_coordinator(
        "--model", name, "--recipe", "paper", "--defense", "median", "--rounds", 1
    )
    process_group.start_agent("mg1", "--data", tmp_path / "data")
    round_line = coordinator.read_line("round")
    coordinator.wait_for_exit()

    run_command("pqd-coordinator", "export", tmp_path / "m.onnx").check_returncode()

    probabilities = Classifier.from_file(tmp_path / "m.onnx").predict_probabilities(DATA.windows)
    assert (round_line["used"], round_line["published"]) == (["mg1"], True)
    assert (tmp_path / "m.onnx").stat().st_size == pytest.approx(4 * load_network(name).size, rel=0.1)
    assert probabilities[np.arange(len(DATA)), DATA.labels].mean() > 0.25  # Chance is 1 in 17.
