"""`pqd-lab train`, `starter` and `generate`, and the options of every command that trains."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from pqd_shared.cli.terminal import JsonFlag, print_result, show_progress
from pqd_shared.errors import InputError

DataOption = Annotated[Path, typer.Option(metavar="DIR", help="One window file for each class.")]
TestDataOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Test on these. Without it, --data is split 80/20.")
]
NetworkOption = Annotated[str, typer.Option(metavar="NAME", help="compact, cnn, lstm or cnn-lstm.")]
RecipeOption = Annotated[
    Literal["field", "paper"],
    typer.Option(help="field adds noise and generated windows; paper trains from scratch on the rows alone."),
]
SeedOption = Annotated[int, typer.Option(min=0, max=2**31, metavar="N", help="Seeds every random draw.")]
JobsOption = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Parallel runs. Default: all cores.")
]
FromScratchFlag = Annotated[
    bool, typer.Option("--from-scratch", help="Do not start from the shipped weights.")
]
ExportOption = Annotated[Path | None, typer.Option(metavar="M.onnx", help="Write the trained model here.")]


def check_export(export: Path | None) -> None:
    """Raise `InputError` if `export` cannot be written, so that no training is wasted."""
    if export and (export.is_dir() or not export.parent.is_dir()):
        raise InputError(f"{export} cannot be written. Name a file in a directory that exists.")


def train(
    data: DataOption,
    test_data: TestDataOption = None,
    model: NetworkOption = "compact",
    recipe: RecipeOption = "field",
    seed: SeedOption = 0,
    from_scratch: FromScratchFlag = False,
    export: ExportOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Train on one directory of windows, and report on the test split.

    \b
    Example: pqd-lab train --data windows --export site.onnx
    """
    from pqd_lab.data import load_split
    from pqd_lab.results import print_result_summary
    from pqd_shared.model.registry import load_network

    check_export(export)
    network, split = load_network(model), load_split(data, test_data, seed)
    from pqd_lab import training

    with show_progress("Training") as progress:
        weights, result = training.train(network, split, recipe, from_scratch, seed, progress)
    if export:
        network.export_to(export, weights)
    print_result_summary(result, as_json)


def starter(
    out: Annotated[Path | None, typer.Option(metavar="W.npy", help="Default: the shipped file.")] = None,
    seed: SeedOption = 0,
    steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="Training steps.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the shipped weights.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Train the shipped weights, on generated windows alone."""
    import numpy as np

    from pqd_lab.pretraining import PRETRAINING_STEPS, pretrain_weights
    from pqd_shared.model.registry import DEFAULT_NETWORK, load_network

    check_export(out)
    network = load_network(DEFAULT_NETWORK)
    out, start = out or network.pretrained_path, network.load_pretrained_weights() if resume else None
    with show_progress("Training") as progress:
        weights = pretrain_weights(DEFAULT_NETWORK, seed, progress, steps or PRETRAINING_STEPS, start)
    with out.open("wb") as file:
        np.save(file, weights)
    print_result(as_json, "written", {"path": str(out)}, f"Wrote {out}.")


def generate(
    out: Annotated[Path, typer.Argument(metavar="DIR", help="A directory with no window files.")],
    per_class: Annotated[int, typer.Option(min=1, max=100_000, metavar="N")] = 1000,
    textbook: Annotated[bool, typer.Option("--textbook", help="No noise or supply errors.")] = False,
    seed: SeedOption = 0,
    as_json: JsonFlag = False,
) -> None:
    """Write a data directory of generated windows.

    \b
    Example: pqd-lab generate windows --per-class 200
    """
    import numpy as np

    from pqd_shared.synthesis import windows
    from pqd_shared.tables.window_files import write_data_directory

    generator = windows.generate_ideal_windows if textbook else windows.generate_windows
    data = generator(windows.make_balanced_labels(per_class), np.random.default_rng(seed))
    write_data_directory(out, data)
    message = f"Wrote {len(data):,} windows to {out}."
    print_result(as_json, "written", {"path": str(out), "windows": len(data)}, message)
