import numpy as np
import onnx
import pytest
import torch

from pqd_agent.models import load_classifier
from pqd_shared.arrays import Dataset
from pqd_shared.learning import templates
from pqd_shared.learning.batches import BatchComposition, iter_field_batches
from pqd_shared.learning.model import Model, load_cached_model
from pqd_shared.model.classes import CLASSES, COMPONENTS
from pqd_shared.model.classifier import Classifier
from pqd_shared.model.registry import ASSET_DIRECTORY, list_network_names, load_network
from pqd_shared.synthesis.windows import add_noise, generate_ideal_windows, generate_windows
from pqd_shared.tables.window_files import read_data_directory
from support.models import measure_healthy_recall

RNG = np.random.default_rng(0)
GENERATED = generate_windows(RNG.integers(17, size=1000), RNG)
ANGLES = 2 * np.pi * (np.arange(100) / 100 + np.arange(200)[:, None] / 200)  # One cycle from 200 phases.


@pytest.mark.parametrize("name", list_network_names())
@pytest.mark.parametrize("row_count", [1, 7, 1000])
def test_onnx_agrees_with_torch(name, row_count):
    network = load_network(name)
    weights = (
        network.load_pretrained_weights() if network.has_pretrained_weights else Model(name).get_weights()
    )

    exported = Classifier(network.export(weights)).predict_probabilities(GENERATED.windows[:row_count])

    with torch.no_grad():
        expected = load_cached_model(name, weights)(torch.from_numpy(GENERATED.windows[:row_count])).softmax(
            dim=1
        )
    np.testing.assert_allclose(exported, expected, atol=1e-4)


@pytest.mark.parametrize("name", list_network_names())
def test_write_template_reproduces_the_committed_files(name, tmp_path, monkeypatch):
    monkeypatch.setattr(templates, "ASSET_DIRECTORY", tmp_path)
    load_network(name).export_to(tmp_path / f"{name}.onnx", np.ones(load_network(name).size))

    templates.write_template(name)

    for file_name in f"{name}.onnx", f"{name}.json":
        assert (tmp_path / file_name).read_bytes() == (ASSET_DIRECTORY / file_name).read_bytes()


def test_each_class_name_lists_its_components():
    assert [name for name, parts in COMPONENTS.items() if "_with_".join(parts) != name] == ["Pure_Sinusoidal"]


def test_an_export_is_a_valid_model_with_the_documented_signature():
    network = load_network("compact")

    model = onnx.load_from_string(network.export(network.load_pretrained_weights()))

    onnx.checker.check_model(model, full_check=True)
    ports = [*model.graph.input, *model.graph.output]
    shapes = {
        port.name: [d.dim_param or d.dim_value for d in port.type.tensor_type.shape.dim] for port in ports
    }
    assert shapes == {"windows": ["n", 100], "probabilities": ["n", 17]}


def test_the_classes_are_in_the_order_of_seed_pqd(seed_pqd):
    expected = [
        line.split(". ")[1].strip()
        for line in (seed_pqd / "Details.txt").read_text().splitlines()
        if line[:1].isdigit()
    ]

    assert tuple(expected) == CLASSES


@pytest.mark.parametrize(("snr_db", "min_accuracy"), [(np.inf, 0.98), (40, 0.96), (30, 0.90)])
def test_pretrained_model_classifies_seed_pqd(seed_pqd, snr_db, min_accuracy):
    data = read_data_directory(seed_pqd)

    labels = load_classifier().predict_labels(add_noise(data.windows, snr_db, np.random.default_rng(0)))

    assert np.mean(labels == data.labels) >= min_accuracy


@pytest.mark.parametrize("snr_db", [np.inf, 40])
def test_pretrained_model_classifies_sines_as_healthy_at_any_phase(snr_db):
    assert measure_healthy_recall(load_classifier(), snr_db) >= 0.99


def test_all_zero_window_is_an_interruption():
    assert CLASSES[load_classifier().predict_labels(np.zeros((1, 100)))[0]] == "Interruption"


@pytest.mark.parametrize(
    ("order", "level"),
    [(2, 0.12), (3, 0.1), (3, -0.1), (4, 0.12), (5, 0.09), (7, 0.1), (11, 0.1), (13, 0.15)],
)
def test_a_single_steady_harmonic_is_classified_as_harmonics(order, level):
    windows = np.sin(ANGLES) + level * np.sin(order * ANGLES)

    assert np.mean(load_classifier().predict_labels(windows) == CLASSES.index("Harmonics")) >= 0.95


@pytest.mark.parametrize(
    "levels", [{3: 0.05}, {3: -0.05}, {5: 0.05}, {3: 0.02, 5: 0.035, 7: 0.025, 11: 0.015}]
)
def test_five_percent_thd_is_classified_as_healthy(levels):
    windows = np.sin(ANGLES) + sum(level * np.sin(order * ANGLES) for order, level in levels.items())

    assert np.mean(load_classifier().predict_labels(windows) == CLASSES.index("Pure_Sinusoidal")) >= 0.99


def test_compact_fingerprint_is_unchanged():
    assert (
        load_network("compact").fingerprint
        == "2fa1c0598482d60185dfaf967b318a40cbe5269d5e283f96fe595e1c2e862e30"
    )


def test_an_exact_sine_is_relabelled_as_healthy():
    sines = Dataset(generate_ideal_windows(np.zeros(2, int), RNG).windows, np.array([4, 5]))

    (batch,) = iter_field_batches(
        sines, BatchComposition(local=8, generated=0, adversarial=0), 1, np.random.default_rng(0)
    )

    assert batch.labels.tolist() == [0] * 8
