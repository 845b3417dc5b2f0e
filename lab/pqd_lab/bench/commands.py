"""Times complete commands, start-up included, on generated files of every format. Linux only."""

import os
import subprocess
import wave
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pqd_agent.models import load_classifier
from pqd_lab.bench.timing import Series, Workload, time_interleaved
from pqd_lab.testing.database_fixtures import fill_fleet, fill_site
from pqd_lab.testing.process_group import build_module_command
from pqd_lab.testing.recording_writers import (
    encode_comtrade,
    encode_sampled_values,
    save_capture,
    save_record,
)
from pqd_shared.arrays import Floats
from pqd_shared.errors import PqdError
from pqd_shared.synthesis.stream.disturbances import Disturbance
from pqd_shared.synthesis.stream.simulator import VoltageSimulator
from pqd_shared.synthesis.windows import generate_windows, make_balanced_labels
from pqd_shared.tables.window_files import to_csv

_RATE_HZ, _BUS_RATE_HZ = 6400, 4000
_SAG_INTERVAL_S = 10
_READ_BYTES = 1 << 20
# A child inherits its parent's peak size, so a small intermediate process runs the command and reports it.
_PEAK_MEMORY_SCRIPT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


@dataclass(frozen=True)
class Timing:
    seconds: Series
    peak_mb: float
    signal_s: float | None = None
    floors: Sequence[Series] = ()

    def to_json(self) -> dict[str, object]:
        seconds, floors = self.seconds.to_json(), [floor.to_json() for floor in self.floors]
        return {"seconds": seconds, "peak_mb": self.peak_mb, "signal_s": self.signal_s, "floors": floors}

    def __str__(self) -> str:
        speed = f", {self.signal_s / self.seconds.median:,.0f} times real time" if self.signal_s else ""
        floors = "".join(f"; {floor.name} {floor} s" for floor in self.floors)
        return f"{self.seconds.name}: {self.seconds} s{speed}, {self.peak_mb:.0f} MB{floors}"


@dataclass(frozen=True)
class CommandTimer:
    directory: Path
    repeats: int

    def time_quick_commands(self) -> Iterator[Timing]:
        fill_site(self.directory / "sites" / "mg1", 1000, monitored_s=1)
        fill_fleet(self.directory / "coordinator", 10, 20, 100)
        for program in "agent", "coordinator", "lab":
            yield self._measure(f"pqd-{program} --help", program, "--help")
        for command in "status", "events":
            yield self._measure(f"pqd-agent {command}", "agent", command, "--site", "mg1")
        for command in "status", "versions":
            yield self._measure(f"pqd-coordinator {command}", "coordinator", command)
        for program in "agent", "coordinator":
            yield self._measure(f"pqd-{program} export", program, "export", self.directory / "model.onnx")

    def time_classify(self, rows: int) -> Timing:
        windows = generate_windows(make_balanced_labels(60), np.random.default_rng(0)).windows[:1000]
        repeat_count, remainder = divmod(rows, len(windows))
        with (path := self.directory / "windows.csv").open("wb") as file:
            file.writelines([*[to_csv(windows)] * repeat_count, to_csv(windows[:remainder])])
        classifier, parts = load_classifier(), [*[windows] * repeat_count, windows[:remainder]]
        predict = classifier.predict_probabilities
        inference = "the classifier alone", lambda: sum(len(predict(part)) for part in parts)
        name, floors = f"classify, {rows:,} rows of CSV", [inference, _build_reader(path)]
        arguments = "classify", "--json", path
        return self._measure(name, "agent", *arguments, expects=('"label"', rows), floors=floors)

    def time_analyze(self, seconds: float) -> Iterator[Timing]:
        sags = '"kind": "sag"', len(_list_sags(seconds))
        for format_name, path in _write_recordings(self.directory, seconds):
            arguments = ["analyze", "--json", path, *["--rate", _RATE_HZ] * (path.suffix == ".npy")]
            name = f"analyze, {seconds:g} s of {format_name}"
            timing = self._measure(name, "agent", *arguments, expects=sags, floors=[_build_reader(path)])
            yield replace(timing, signal_s=seconds)
            path.unlink()

    def _measure(
        self,
        name: str,
        program: str,
        *arguments: object,
        expects: tuple[str, int] | None = None,
        floors: Sequence[Workload] = (),
    ) -> Timing:
        """Time a command. An untimed first run gives its peak memory, and checks `expects`: (text, count)."""
        command = [*build_module_command(f"pqd_{program}"), *map(str, arguments)]
        stdout = self._run_command(name, [command[0], "-c", _PEAK_MEMORY_SCRIPT, *command], subprocess.PIPE)
        if expects and (match_count := stdout.count(expects[0])) != expects[1]:
            raise PqdError(f"{name} gave {match_count:,} results of {expects[1]:,}, so it is not timed.")
        peak_mb = int(stdout.rsplit(maxsplit=1)[-1]) * 1024 / 1e6
        workload = name, lambda: self._run_command(name, command, subprocess.DEVNULL)
        seconds, *floor_series = time_interleaved(self.repeats, 1, workload, *floors, warm_ups=0)
        return Timing(seconds, peak_mb, floors=floor_series)

    def _run_command(self, name: str, command: list[str], output: int) -> str:
        environment = os.environ | {"PQD_HOME": str(self.directory)}
        completed = subprocess.run(command, env=environment, stdout=output, stderr=subprocess.PIPE, text=True)
        if completed.returncode:
            raise PqdError(f"{name} failed:\n{completed.stderr[-2000:]}")
        return completed.stdout


def _write_recordings(directory: Path, seconds: float) -> Iterator[tuple[str, Path]]:
    volts = _generate_volts(seconds, _RATE_HZ)
    for encoding in "BINARY", "ASCII":
        path = save_record(directory / "record.cfg", *encode_comtrade(volts, encoding, _RATE_HZ))
        yield f"{encoding} COMTRADE", path
    table = np.column_stack([np.arange(len(volts)) / _RATE_HZ, volts])
    path = directory / "table.csv"
    np.savetxt(path, table, "%.8f,%.2f,%.2f,%.2f", header="time,Va,Vb,Vc", comments="")
    yield "CSV", path
    with wave.open(str(path := directory / "sound.wav"), "wb") as wav_file:
        wav_file.setparams((volts.shape[1], 2, _RATE_HZ, 0, "NONE", ""))
        wav_file.writeframes((volts * 50).astype("<i2").tobytes())
    yield "WAV", path
    np.save(path := directory / "array.npy", volts)
    yield ".npy", path
    frames = encode_sampled_values(_generate_volts(seconds, _BUS_RATE_HZ), _BUS_RATE_HZ)
    for suffix in "pcap", "pcapng":
        yield f"9-2LE in {suffix}", save_capture(directory / f"bus.{suffix}", frames)


def _list_sags(seconds: float) -> list[Disturbance]:
    return [Disturbance("sag", start_s, 0.1, 0.6) for start_s in np.arange(0.5, seconds, _SAG_INTERVAL_S)]


def _generate_volts(seconds: float, rate_hz: float) -> Floats:
    return VoltageSimulator(rate_hz=rate_hz).generate_samples(seconds, _list_sags(seconds))


def _build_reader(path: Path) -> Workload:
    def read_file() -> None:
        with (path.with_suffix(".dat") if path.suffix == ".cfg" else path).open("rb") as file:
            while file.read(_READ_BYTES):
                pass

    return "reading the file", read_file
