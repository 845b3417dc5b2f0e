"""`pqd-lab bench` itself: the table of peers."""

import logging
import os
import sys
from collections.abc import Iterator
from enum import StrEnum
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pqd_shared.cli.terminal import JsonFlag, print_result, show_progress
from pqd_shared.errors import InputError
from pqd_shared.extras import require_lab_extra

if TYPE_CHECKING:
    from pqd_lab.bench.peers.comparison import Comparison
    from pqd_lab.data import Split
    from pqd_shared.learning.task import Recipe
    from pqd_shared.model.classifier import Classifier


class Row(StrEnum):
    INFERENCE = "inference"
    MONITOR = "monitor"
    MEDIAN = "median"
    FEDERATION = "federation"
    DEPLOYMENT = "deployment"
    FROM_SCRATCH = "from-scratch"


_PEERS = {Row.MONITOR: "pqopen", Row.MEDIAN: "flwr", Row.FEDERATION: "flwr", Row.DEPLOYMENT: "flwr"}
_SHORT_REPEATS, _SITES, _ROUNDS = 9, 10, 20


def peers(
    context: typer.Context,
    row: Annotated[list[Row] | None, typer.Option(help="Only this row. May be given again.")] = None,
    data: Annotated[Path | None, typer.Option(metavar="DIR", help="Split 80/20. Default: generated.")] = None,
    repeats: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Default: 9, and 1 for the federations.")
    ] = None,
    sites: Annotated[int, typer.Option(min=2, max=50, metavar="N", help="In the federations.")] = _SITES,
    rounds: Annotated[int, typer.Option(min=1, metavar="N", help="Of the `federation` row.")] = _ROUNDS,
    model: Annotated[
        Path | None, typer.Option(metavar="M.onnx", help="For `inference`. Default: train ours on the data.")
    ] = None,
    peer_model: Annotated[
        Path | None, typer.Option(metavar="M.onnx", help="The peer's. Default: train cnn-lstm on the data.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run the product and its peers in turn, on the same work. The commands below measure it alone.

    The peers have their own environment: run `make install-peers`, and this command as
    `.venv/peers/bin/python -m pqd_lab bench`. All the rows take about 25 minutes on two cores.

    \b
    Example: pqd-lab bench --row inference
    """
    if context.invoked_subcommand:
        if row or data or repeats or model or peer_model or as_json or (sites, rounds) != (_SITES, _ROUNDS):
            raise InputError(f"Options precede `{context.invoked_subcommand}`. Give them after it.")
        return
    rows = list(dict.fromkeys(row or Row))
    require_lab_extra("`pqd-lab bench`", "torch", "onnx", "psutil")
    _check_requirements(rows)
    from pqd_lab.bench.peers.flower import OFFLINE

    os.environ.update(OFFLINE)
    logging.getLogger("pqopen").setLevel(logging.ERROR)
    split = cache(lambda: _load_data(data))

    def measure_row(name: Row) -> Iterator[Comparison]:
        short_repeats, long_repeats = repeats or _SHORT_REPEATS, repeats or 1
        match name:
            case Row.INFERENCE:
                from pqd_lab.bench.peers import inference
                from pqd_shared.model.registry import DEFAULT_NETWORK

                ours = _load_or_train(model, DEFAULT_NETWORK, "field", split())
                peer = _load_or_train(peer_model, "cnn-lstm", "paper", split())
                return inference.compare(ours, peer, split().test, short_repeats)
            case Row.MONITOR:
                from pqd_lab.bench.peers import monitor

                return monitor.compare(short_repeats)
            case Row.MEDIAN:
                from pqd_lab.bench.peers import median

                return median.compare(short_repeats)
            case Row.FEDERATION | Row.DEPLOYMENT:
                from pqd_lab.bench.peers import federation

                pairs = federation.FASTEST_PAIRS if name == Row.FEDERATION else federation.DEPLOYMENT_PAIRS
                return federation.compare(split(), long_repeats, sites, rounds, pairs)
            case Row.FROM_SCRATCH:
                from pqd_lab.bench.peers import from_scratch

                return from_scratch.compare(split(), long_repeats, sites)

    for name in rows:
        print(f"Measuring {name}.", file=sys.stderr)
        for comparison in measure_row(name):
            print_result(as_json, "comparison", {"row": name, **comparison.to_json()}, str(comparison))


def _check_requirements(rows: list[Row]) -> None:
    """Raise `InputError` before any row runs, if one of `rows` cannot run on this machine."""
    for row in rows:
        if row in _PEERS and not find_spec(_PEERS[row]):
            raise InputError(
                f"The {row} row needs {_PEERS[row]}. Run `make install-peers`, and then "
                "`.venv/peers/bin/python -m pqd_lab bench`, or pick others with --row."
            )
    if {Row.FEDERATION, Row.DEPLOYMENT} & set(rows) and sys.platform != "linux":
        raise InputError("The federation row reads /proc. Run it on Linux, or pick others with --row.")


def _load_data(data: Path | None) -> Split:
    import numpy as np

    from pqd_lab.data import load_split, split_dataset
    from pqd_shared.synthesis.windows import generate_ideal_windows, make_balanced_labels

    if data:
        return load_split(data, None, 0)
    return split_dataset(generate_ideal_windows(make_balanced_labels(1000), np.random.default_rng(0)), 0)


def _load_or_train(path: Path | None, name: str, recipe: Recipe, data: Split) -> Classifier:
    from pqd_lab.training import train
    from pqd_shared.model.classifier import Classifier
    from pqd_shared.model.registry import load_network

    if path:
        return Classifier.from_file(path)
    with show_progress(f"Training {name}") as progress:
        weights, _ = train(network := load_network(name), data, recipe, progress=progress)
    return Classifier(network.export(weights))
