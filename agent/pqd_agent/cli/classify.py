"""`pqd-agent classify`."""

import json
import sys
from collections.abc import Callable
from functools import lru_cache
from itertools import repeat
from pathlib import Path
from typing import Annotated

import typer

from pqd_shared.cli.terminal import JsonFlag, escape_control_characters, report_error
from pqd_shared.errors import PqdError
from pqd_shared.model.classes import CLASSES

ModelOption = Annotated[
    Path | None, typer.Option(metavar="M.onnx", help="Use this model, not the pretrained one.")
]
ModelSiteOption = Annotated[str | None, typer.Option(metavar="NAME", help="Use this site's current model.")]


def classify(
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="CSV or .npy; - is a live pipe.")],
    model: ModelOption = None,
    site: ModelSiteOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Label windows: one cycle of 100 samples a row, where 1.0 is the nominal peak.

    Example: pqd-agent classify windows/Sag.csv --site mg3
    """
    from pqd_agent.models import load_classifier
    from pqd_shared.tables.window_files import read_windows

    classifier = load_classifier(model, site)

    def classify_file(file: str) -> None:
        json_prefix = f'{{"type": "window", "file": {json.dumps(file)}, "row": '
        prefix = json_prefix if as_json else f"{escape_control_characters(file)} row "
        row = 0
        for windows in read_windows(file):
            probabilities = classifier.predict_probabilities(windows)
            labels, confidences = probabilities.argmax(axis=1), probabilities.max(axis=1).round(4)
            suffixes = map(_format_suffix, labels.tolist(), confidences.tolist(), repeat(as_json))
            sys.stdout.write("".join([f"{prefix}{n}{suffix}" for n, suffix in enumerate(suffixes, row)]))
            sys.stdout.flush()
            row += len(windows)

    process_each_file(files, classify_file)


def process_each_file(files: list[str], process: Callable[[str], object]) -> None:
    """Call `process` on each of `files`, reporting errors, then exit with the highest exit status."""
    status = 0
    for file in files:
        try:
            process(file)
        except BrokenPipeError:
            raise
        except (PqdError, OSError) as error:
            status = max(status, report_error(error))
    raise typer.Exit(status)


@lru_cache(maxsize=20_000)
def _format_suffix(label: int, confidence: float, as_json: bool) -> str:
    """Return the end of a line. `json.dumps` for each row would take as long as the classifier."""
    if as_json:
        return f', "label": "{CLASSES[label]}", "confidence": {confidence:.4f}}}\n'
    return f": {CLASSES[label]} ({confidence:.3f})\n"
