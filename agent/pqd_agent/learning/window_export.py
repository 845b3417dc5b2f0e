"""Exports the windows of a recording as CSV, for manual labelling."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np

from pqd_agent.monitor.records import ClassifiedWindow
from pqd_shared.tables.window_files import to_csv


def find_unused_export_path(directory: Path, recording: Path) -> Path:
    """Return a new path in `directory`. Relays reuse file names, and earlier exports may hold edits."""
    stems = (recording.stem + ("-windows" if n == 1 else f"-windows-{n}") for n in count(1))
    paths = (directory / f"{stem}.csv" for stem in stems)
    return next(path for path in paths if not path.exists() and not path.with_suffix(".jsonl").exists())


@contextmanager
def open_window_export(path: Path) -> Iterator[Callable[[list[ClassifiedWindow]], None]]:
    """Yield a function that appends windows to `path`, and their origins to a .jsonl file beside it.

    An exception deletes both files. Rows are not split by predicted class, since training on predictions
    reinforces their errors.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    row_numbers = count()
    with path.open("xb") as samples, path.with_suffix(".jsonl").open("x") as index:

        def write_windows(windows: list[ClassifiedWindow]) -> None:
            samples.write(to_csv(np.array([window.samples for window in windows])))
            index.writelines(
                json.dumps({"row": next(row_numbers), **window.to_json()}) + "\n" for window in windows
            )

        try:
            yield write_windows
        except BaseException:
            path.unlink()
            path.with_suffix(".jsonl").unlink()
            raise
