"""Runs experiments in parallel, and caches each result on disk so that an interrupted grid resumes."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from time import process_time
from typing import Any

from joblib import Parallel, delayed

from pqd_shared.cli.terminal import show_progress
from pqd_shared.files import write_atomically

Result = dict[str, Any]  # JSON.


@dataclass(frozen=True)
class Experiment:
    key: Mapping[str, Any]  # JSON with every input on which the result depends.
    run: Callable[[], Result]

    def get_result_path(self, directory: Path) -> Path:
        name = hashlib.sha256(json.dumps(self.key, sort_keys=True).encode()).hexdigest()[:20]
        return directory / f"{name}.json"

    def load_result(self, directory: Path) -> Result | None:
        try:
            result: Result = json.loads(self.get_result_path(directory).read_bytes())
        except FileNotFoundError, ValueError:
            return None
        return result


def run_grid(
    experiments: Iterable[Experiment],
    directory: Path,
    jobs: int,
    on_result: Callable[[Result], None] = lambda _: None,
) -> list[Result]:
    """Return each experiment's result with its `cpu_s`, running in order those not cached in `directory`."""
    experiments = list(experiments)
    directory.mkdir(parents=True, exist_ok=True)
    by_path = {experiment.get_result_path(directory): experiment for experiment in experiments}
    cached = {path: experiment.load_result(directory) for path, experiment in by_path.items()}
    results = {path: result for path, result in cached.items() if result is not None}
    pending = [delayed(_run_experiment)(by_path[path], path) for path in by_path if path not in results]
    with show_progress(f"{len(pending)} of {len(by_path)} runs to do") as progress:
        progress(len(results) / max(len(by_path), 1))
        for path, result in Parallel(jobs, return_as="generator_unordered", batch_size=1)(pending):
            results[path] = result
            on_result(result)
            progress(len(results) / len(by_path))
    return [results[experiment.get_result_path(directory)] for experiment in experiments]


def _run_experiment(experiment: Experiment, path: Path) -> tuple[Path, Result]:
    start_s = process_time()
    result = {**experiment.run(), "cpu_s": round(process_time() - start_s, 1)}
    write_atomically(path, json.dumps(result).encode(), mode=0o644)
    return path, result
