import ast
import inspect

import numpy as np

from pqd_lab.bench import circuit_windows
from pqd_shared.model.classes import CLASSES
from support.machine import parse_json_lines, run_command


def test_held_out_set_imports_nothing_from_the_generators():
    tree = ast.parse(inspect.getsource(circuit_windows))

    modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}

    assert modules == {"pqd_shared.arrays", "pqd_shared.model.classes"}


def test_held_out_windows_meet_the_definitions_of_their_classes():
    data = circuit_windows.simulate_test_set(per_class=20)
    spectra = np.abs(np.fft.rfft(data.windows)) / 50
    fundamental, thd = spectra[:, 1], np.linalg.norm(spectra[:, 2:26], axis=1) / spectra[:, 1]

    def select(values, class_name):
        return values[data.labels == CLASSES.index(class_name)]

    assert select(thd, "Pure_Sinusoidal").max() < 0.055
    assert select(thd, "Harmonics").min() > 0.08
    assert np.median(select(fundamental, "Sag")) < 0.9
    assert np.median(select(fundamental, "Swell")) > 1.1


def test_bench_classifier_reports_every_data_set(seed_pqd, field):
    arguments = "--per-class", 20, "--data", seed_pqd, "--rte", field / "rte", "--json"

    result = run_command("pqd-lab", "bench", "classifier", *arguments)

    scores = {score["name"]: score for score in parse_json_lines(result.stdout, "measurement")}
    assert list(scores) == ["circuits", "data", "data_40_db", "data_30_db", "rte_shape", "rte_rms"]
    assert (scores["circuits"]["windows"], scores["data"]["windows"]) == (340, 17_000)
    assert scores["data"]["accuracy"] > scores["data_40_db"]["accuracy"] > scores["data_30_db"]["accuracy"]
    assert list(scores["circuits"]["recall"]) == list(CLASSES)
