import numpy as np

from pqd_lab.data import split_dataset
from pqd_shared.model.classifier import Classifier
from pqd_shared.synthesis.windows import generate_ideal_windows, make_balanced_labels
from pqd_shared.tables.window_files import read_data_directory
from support.machine import parse_json_lines, run_command
from support.models import measure_healthy_recall


def test_the_split_is_80_20_in_every_class_and_shares_no_row():
    data = generate_ideal_windows(make_balanced_labels(50), np.random.default_rng(0))

    split = split_dataset(data, 3)

    assert set(np.bincount(split.test.labels)) == {10}
    assert len({row.tobytes() for part in (split.train, split.test) for row in part.windows}) == len(data)
    assert split.digest == split_dataset(data, 3).digest != split_dataset(data, 4).digest


def test_generate_writes_a_data_directory_and_never_overwrites_one(tmp_path):
    first = run_command("pqd-lab", "generate", tmp_path / "windows", "--per-class", 3)
    second = run_command("pqd-lab", "generate", tmp_path / "windows", "--per-class", 5)

    assert (first.returncode, second.returncode) == (0, 2)
    assert set(np.bincount(read_data_directory(tmp_path / "windows").labels)) == {3}


def test_train_reports_the_accuracy_of_the_model_that_it_exports(seed_pqd, tmp_path):
    process = run_command(
        "pqd-lab", "train", "--data", seed_pqd, "--export", tmp_path / "m.onnx", "--json", timeout=400
    )

    (result,) = parse_json_lines(process.stdout, "result")
    exported, test = (
        Classifier.from_file(tmp_path / "m.onnx"),
        split_dataset(read_data_directory(seed_pqd), 0).test,
    )
    assert result["accuracy"] == np.mean(exported.predict_labels(test.windows) == test.labels) > 0.99
    assert (result["recipe"], result["start"], result["seed"]) == ("field", "shipped", 0)
    assert min(measure_healthy_recall(exported, snr_db) for snr_db in (np.inf, 40)) >= 0.99


def test_an_export_that_cannot_be_written_is_rejected_before_training(tmp_path):
    process = run_command("pqd-lab", "train", "--data", tmp_path, "--export", tmp_path / "absent" / "m.onnx")

    assert process.returncode == 2
    assert "m.onnx cannot be written" in process.stderr
