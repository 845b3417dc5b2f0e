"""The `result` line of `train` and `simulate`."""

from collections.abc import Mapping
from typing import Any

from pqd_lab.data import Split
from pqd_shared.arrays import Dataset, Vector
from pqd_shared.cli.terminal import print_json, print_table
from pqd_shared.learning.task import Recipe
from pqd_shared.model.classifier import Classifier
from pqd_shared.model.metrics import Metrics, compute_metrics
from pqd_shared.model.registry import Network

_SCALAR_KEYS = ("macro_recall", "precision", "f1", "false_alarm", "hd")
_CONFUSION_KEYS = ("healthy_called_disturbed", "disturbed_called_healthy")
_METRIC_KEYS = ("accuracy", "recall", *_SCALAR_KEYS, *_CONFUSION_KEYS)  # JSON keys, and fields of `Metrics`.
_PRINTED_METRICS = (
    *("accuracy", "precision", "macro_recall", "f1", "false_alarm", "hd", *_CONFUSION_KEYS),
    *("detection_accuracy", "honest_accused", "backdoor_success"),
)


def evaluate(network: Network, weights: Vector, test: Dataset) -> Metrics:
    """Evaluate `weights` on `test` through ONNX, as a site runs them."""
    return compute_metrics(test.labels, Classifier(network.export(weights)).predict_labels(test.windows))


def should_start_from_scratch(network: Network, recipe: Recipe, requested: bool) -> bool:
    return requested or recipe == "paper" or not network.has_pretrained_weights


def build_result_json(
    network: Network, weights: Vector, data: Split, recipe: Recipe, from_scratch: bool, seed: int
) -> dict[str, Any]:
    metrics = evaluate(network, weights, data.test)
    return {name: getattr(metrics, name) for name in _METRIC_KEYS} | {
        "detection_accuracy": None,  # Only a simulation sets these two.
        "honest_accused": None,
        "model": network.name,
        "recipe": recipe,
        "start": "scratch" if from_scratch else "shipped",
        "seed": seed,
        "data_hash": data.digest,
    }


def print_result_summary(fields: Mapping[str, Any], as_json: bool) -> None:
    if as_json:
        print_json("result", fields)
        return
    print_table(["class", "recall"], ((name, f"{recall:.2%}") for name, recall in fields["recall"].items()))
    print()
    names = (name for name in _PRINTED_METRICS if fields.get(name) is not None)
    print_table(["measure", "value"], ((name.replace("_", " "), f"{fields[name]:.2%}") for name in names))
    print("\n{model}, recipe {recipe}, from {start}, seed {seed}, data {data_hash}".format(**fields))
