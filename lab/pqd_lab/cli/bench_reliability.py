"""`pqd-lab bench chaos`, `fuzz`, `hostile`, `scale` and `soak`. Each exits 1 if it finds a fault."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pqd_coordinator.defenses import DEFAULT_DEFENSE, DEFENSE_NAMES
from pqd_lab.bench.reliability.measurement import Measurement
from pqd_shared.cli.terminal import JsonFlag, print_result, raise_interrupt_on_signals
from pqd_shared.errors import PqdError

if TYPE_CHECKING:
    from pqd_lab.testing.process_group import ProcessGroup


def _validate_defense(name: str) -> str:
    if name not in DEFENSE_NAMES:
        raise typer.BadParameter(f"choose from {', '.join(DEFENSE_NAMES)}.")
    return name


SeedOption = Annotated[int, typer.Option(min=0, help="Seeds every random choice.")]
DefenseOption = Annotated[
    str, typer.Option(metavar="NAME", help="The coordinator's defense.", callback=_validate_defense)
]
KeepOption = Annotated[Path | None, typer.Option(metavar="DIR", help="Keep the logs and inputs under it.")]


def fuzz(
    messages: Annotated[int, typer.Option(min=0, help="Mutated messages.")] = 1_000_000,
    samples: Annotated[Path | None, typer.Option(metavar="DIR", help="Small recordings to mutate.")] = None,
    recordings: Annotated[int, typer.Option(min=0, help="Mutated recordings.")] = 100_000,
    seed: SeedOption = 1,
    keep: KeepOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Feed mutated messages and recordings to the product's own parsers.

    Example: pqd-lab bench fuzz --messages 20000 --samples ./small-recordings --recordings 5000
    """
    from pqd_lab.bench.reliability.fuzz_messages import fuzz_messages
    from pqd_lab.bench.reliability.fuzz_recordings import fuzz_recordings
    from pqd_lab.bench.reliability.mutation import FuzzReport

    def print_report(name: str, report: FuzzReport) -> list[str]:
        outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in report.outcomes.most_common())
        message = f"{report.cases:,} {name}: {outcomes}. The slowest took {report.slowest_s * 1000:.0f} ms."
        print_result(as_json, "measurement", {"name": name, **report.to_json()}, message)
        return [f"{kind}, at {case}" for kind, case in report.faults.items()]

    logging.disable(logging.WARNING)
    faults = print_report("recordings", fuzz_recordings(samples, recordings, seed, keep)) if samples else []
    _check_faults(faults + (print_report("messages", fuzz_messages(messages, seed)) if messages else []))


def chaos(
    faults: Annotated[int, typer.Option(min=1, help="How many to inject.")] = 200,
    only_coordinator: Annotated[bool, typer.Option("--only-coordinator", help="Target it alone.")] = False,
    defense: DefenseOption = DEFAULT_DEFENSE,
    seed: SeedOption = 1,
    keep: KeepOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Inject random process, link, disk and clock faults into a real federation, and check for data loss.

    It needs Linux, Mosquitto and the test extra. Example: pqd-lab bench chaos --faults 20
    """
    from pqd_lab.bench.reliability.chaos import run_chaos

    with _open_process_group(keep) as group:
        _check_faults(_report(as_json, run_chaos(group, faults, seed, defense, only_coordinator)))


def hostile(
    rounds: Annotated[int, typer.Option(min=2, help="Rounds under attack.")] = 12,
    deadline: Annotated[float, typer.Option(min=1, metavar="SECONDS", help="Of each round.")] = 10,
    keep: KeepOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a real coordinator against flooding, malformed and silent sites, and an unauthenticated sender.

    It needs Linux and Mosquitto. Example: pqd-lab bench hostile --rounds 4
    """
    from pqd_lab.bench.reliability.hostile import run_abuse_test

    with _open_process_group(keep) as group:
        _check_faults(_report(as_json, run_abuse_test(group, rounds, deadline)))


def scale(
    sites: Annotated[
        list[int] | None, typer.Option(min=1, max=2000, help="May be repeated. Default: 100 and 1000.")
    ] = None,
    defense: DefenseOption = DEFAULT_DEFENSE,
    keep: KeepOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Time a round of many sites, each on its own MQTT connection.

    It needs Linux and Mosquitto. Example: pqd-lab bench scale --sites 50 --sites 500
    """
    from pqd_lab.bench.reliability.scale import measure_round

    for count in sites or (100, 1000):
        with _open_process_group(keep) as group:
            _check_faults(_report(as_json, measure_round(group, count, defense)))


def soak(
    rounds: Annotated[int, typer.Option(min=0, help="Rounds to measure memory over.")] = 1000,
    hours: Annotated[float, typer.Option(min=0, help="Of eventful signal, with the coordinator gone.")] = 48,
    days: Annotated[float, typer.Option(min=0, help="Simulated, to count a site's data over.")] = 31,
    seconds: Annotated[float, typer.Option(min=0, help="Of live signal while the site trains.")] = 60,
    defense: DefenseOption = DEFAULT_DEFENSE,
    keep: KeepOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure memory, disk, data and delay over long runs. Give 0 to leave a part out.

    It needs Linux. Example: pqd-lab bench soak --rounds 100 --hours 1
    """
    from pqd_lab.bench.reliability import soak as bench
    from pqd_lab.bench.reliability.delay import measure_delay

    parts: list[tuple[Any, float]] = [
        (bench.measure_data, days),
        (partial(bench.measure_rounds, defense=defense), rounds),
        (bench.measure_signal, hours),
        (partial(measure_delay, defense=defense), seconds),
    ]
    faults = []
    for measure, amount in parts:
        if amount:
            with _open_process_group(keep) as group:
                faults += _report(as_json, measure(group, amount))
    _check_faults(faults)


@contextmanager
def _open_process_group(keep: Path | None) -> Iterator[ProcessGroup]:
    from pqd_lab.testing.process_group import ProcessGroup

    raise_interrupt_on_signals()
    with TemporaryDirectory() as temporary_directory:
        if keep:
            keep.mkdir(parents=True, exist_ok=True)
        with ProcessGroup(Path(mkdtemp(dir=keep or temporary_directory)).absolute()) as group:
            yield group


def _report(as_json: bool, measurement: Measurement) -> list[str]:
    """Print `measurement`, and return its violations."""
    print_result(as_json, "measurement", measurement.to_json(), str(measurement))
    return measurement.violations


def _check_faults(faults: Sequence[str]) -> None:
    if faults:
        raise PqdError("\n".join(["Faults were found:", *faults]))
