"""`pqd-lab bench simulation`, `pages`, `commands` and `site`: the product's time and memory."""

import sys
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from pqd_lab.cli.train import DataOption, RecipeOption
from pqd_shared.cli.terminal import JsonFlag, print_result
from pqd_shared.errors import InputError, PqdError


def simulation(
    data: DataOption,
    recipe: RecipeOption = "field",
    defense: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Repeatable. Default: fedavg and median.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="Rounds to time.")] = 5,
    as_json: JsonFlag = False,
) -> None:
    """Compare a simulated round of ten sites with its bare training, in CPU time.

    \b
    Example: pqd-lab bench simulation --data seed-pqd --recipe paper --defense flaegis
    """
    from pqd_lab.data import load_split
    from pqd_lab.simulation import Scenario
    from pqd_lab.simulation.overhead import measure_round_cost

    split = load_split(data, None, 0)
    for name in defense or ("fedavg", "median"):
        cost = measure_round_cost(Scenario(recipe=recipe, rounds=rounds + 1, defense=name), split)
        message = (
            f"{name}: a round takes {cost.total_s:.2f} s, {cost.ratio:.2f} times "
            f"its training's {cost.training_s:.2f} s"
        )
        fields: dict[str, object] = {"name": "round", "recipe": recipe, "defense": name}
        fields |= {"training_s": cost.training_s, "whole_s": cost.total_s, "ratio": cost.ratio}
        print_result(as_json, "measurement", fields, message)


def pages(
    events: Annotated[int, typer.Option(min=1, help="At the site, and shared with the fleet.")] = 100_000,
    sites: Annotated[int, typer.Option(min=1, max=2000, help="Of which 40 % are accused.")] = 1000,
    rounds: Annotated[int, typer.Option(min=1, help="Every site takes part in each.")] = 1000,
    live_rounds: Annotated[int, typer.Option(min=0, max=20, help="Of training, before the load test.")] = 5,
    seconds: Annotated[float, typer.Option(min=0, help="Of continuous requests to a live site.")] = 20,
    as_json: JsonFlag = False,
) -> None:
    """Time every page and listing on large databases, and measure what pages cost the monitor.

    Example: pqd-lab bench pages --events 10000 --sites 100
    """
    if sys.platform != "linux":
        raise PqdError("This reads /proc. Run it on Linux.")
    from pqd_lab.bench import pages as bench
    from pqd_lab.testing.process_group import ProcessGroup

    def print_timing(timing: bench.Timing) -> None:
        message = f"{timing.wall_ms:5.0f} ms, {timing.cpu_ms:4.0f} ms of CPU  {timing.name}"
        fields = {"name": "answer", "what": timing.name, "wall_ms": timing.wall_ms, "cpu_ms": timing.cpu_ms}
        print_result(as_json, "measurement", fields, message)

    with TemporaryDirectory() as directory, ProcessGroup(Path(directory)) as group:
        print(f"Making a site with {events:,} events.", file=sys.stderr)
        timings, load = bench.measure_site(group, events, seconds, live_rounds)
        for timing in timings:
            print_timing(timing)
        message = (
            f"Through {load.requests:,} requests the monitor lost {load.samples_lost:,} of {load.samples:,} "
            f"samples and had {load.gaps} gaps. Peak memory: {load.peak_mb:.0f} MB"
        )
        fields = {"name": "load", "requests": load.requests, "samples": load.samples}
        fields |= {"samples_lost": load.samples_lost, "gaps": load.gaps, "peak_mb": load.peak_mb}
        print_result(as_json, "measurement", fields, message)
        print(f"Making a fleet of {sites:,} sites and {rounds:,} rounds.", file=sys.stderr)
        for timing in (
            *bench.measure_fleet(group, sites, rounds, events),
            *bench.measure_listings(group.home),
        ):
            print_timing(timing)


def commands(
    seconds: Annotated[
        list[int] | None, typer.Option(min=1, max=1200, help="Of each recording. Default: 2, and 60.")
    ] = None,
    rows: Annotated[
        list[int] | None,
        typer.Option(min=1, max=10**7, help="To classify. Default: 1, and a million (1.2 GB)."),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, metavar="N")] = 3,
    as_json: JsonFlag = False,
) -> None:
    """Time complete commands, on small and large files of every format.

    \b
    Example: pqd-lab bench commands --seconds 10 --rows 1000 --rows 100000
    """
    _require_linux()
    from pqd_lab.bench.commands import CommandTimer

    with TemporaryDirectory() as directory:
        timer = CommandTimer(Path(directory), repeats)
        classify_timings = map(timer.time_classify, rows or [1, 10**6])
        analyze_timings = map(timer.time_analyze, seconds or [2, 60])
        for timing in chain(timer.time_quick_commands(), classify_timings, *analyze_timings):
            print_result(as_json, "measurement", {"name": "command", **timing.to_json()}, str(timing))


def site(
    per_class: Annotated[int, typer.Option(min=1, max=10_000, metavar="N", help="Labelled windows.")] = 100,
    repeats: Annotated[int, typer.Option(min=1, metavar="N")] = 3,
    as_json: JsonFlag = False,
) -> None:
    """Measure one site's cold start, its peak memory while it monitors and trains, and a model swap."""
    _require_linux()
    from pqd_lab.bench.site_footprint import measure_model_swap_s, measure_site_footprint

    for _ in range(repeats):
        fields = measure_site_footprint(per_class)
        message = (
            "Started in {startup_s:.2f} s. First round {first_round_s:.2f} s, then {later_round_s:.2f} s. "
            "Peak memory {peak_mb:.0f} MB, in {process_count} processes."
        )
        print_result(as_json, "measurement", {"name": "site", **fields}, message.format(**fields))
    swap_s = measure_model_swap_s()
    message = f"A published model was in use after {swap_s:.1f} s."
    print_result(as_json, "measurement", {"name": "model_swap", "seconds": swap_s}, message)


def _require_linux() -> None:
    if sys.platform != "linux":
        raise InputError("This benchmark uses Linux's memory accounting. Run it on Linux.")
