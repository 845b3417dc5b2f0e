"""Mutated recordings. Each must be read, or rejected with an `InputError`."""

import shutil
import tempfile
import warnings
from pathlib import Path
from random import Random

from pqd_agent.analysis import analyze_recording
from pqd_agent.formats.recording import open_recording
from pqd_agent.models import load_classifier
from pqd_agent.signal_options import SignalOptions
from pqd_lab.bench.reliability.mutation import FuzzReport, mutate_bytes
from pqd_shared.errors import InputError

_ANALYSED_FRACTION = 0.1  # The rest are only parsed, which is much faster.
_RATE_HZ = 1600  # For formats that declare no sample rate.


def fuzz_recordings(samples: Path, cases: int, seed: int, keep: Path | None = None) -> FuzzReport:
    """Mutate the files in `samples`, `cases` times. Copy the first input of each kind of fault to `keep`."""
    originals = {path.name: path.read_bytes() for path in sorted(samples.iterdir()) if path.is_file()}
    if not originals:
        raise InputError(f"{samples} holds no files. Put a small recording of each format in it.")
    report, rng, classifier = FuzzReport(), Random(seed), load_classifier()
    with tempfile.TemporaryDirectory() as temporary_directory, warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)  # Users would see it instead of an error message.
        directory = Path(shutil.copytree(samples, temporary_directory, dirs_exist_ok=True))
        for index in range(cases):
            path = directory / rng.choice(list(originals))
            path.write_bytes(mutate_bytes(originals[path.name], rng))
            options = SignalOptions(rate=_RATE_HZ if path.suffix == ".npy" else None)
            fault_count, is_analysed = len(report.faults), rng.random() < _ANALYSED_FRACTION
            with report.run_case(f"{index}/{path.name}"):
                try:
                    if is_analysed:
                        analyze_recording(path, classifier, options)
                    else:
                        _read_recording(path, options)
                    report.outcomes["analysed" if is_analysed else "read"] += 1
                except InputError:
                    report.outcomes["refused"] += 1
            if keep and len(report.faults) > fault_count:
                shutil.copytree(directory, keep / str(index), dirs_exist_ok=True)
            path.write_bytes(originals[path.name])
    return report


def _read_recording(path: Path, options: SignalOptions) -> None:
    recording = open_recording(path, options)
    for _ in recording.iter_blocks([circuit.circuit for circuit in recording.circuits]):
        pass
