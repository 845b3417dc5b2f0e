"""`pqd-lab bench robustness` and `benefit`."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pqd_lab.cli.train import DataOption, JobsOption, SeedOption, TestDataOption
from pqd_shared.cli.terminal import JsonFlag, print_json, print_table
from pqd_shared.errors import InputError

if TYPE_CHECKING:
    from pqd_lab.bench.defense.tables import Table

OutOption = Annotated[Path, typer.Option(metavar="DIR", help="Caches runs, to resume from.")]
NamesOption = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Repeatable. Default: all.")]
RoundsOption = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="Default: 20, as in service. From scratch, four times N."),
]


def robustness(
    data: DataOption,
    test_data: TestDataOption = None,
    attack: NamesOption = None,
    seed: SeedOption = 1,
    seeds: Annotated[int, typer.Option(min=1, metavar="N", help="For the worst attacks.")] = 3,
    rounds: RoundsOption = None,
    out: OutOption = Path("robustness"),
    jobs: JobsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run every attack against sentry, beside the oracle and the papers' defenses.

    \b
    Example: pqd-lab bench robustness --data seed-pqd --attack lie --seeds 1
    """
    from pqd_lab.attacks import ATTACK_NAMES
    from pqd_lab.bench.defense.robustness import RobustnessGrid
    from pqd_lab.bench.defense.tables import build_robustness_tables
    from pqd_lab.data import load_split

    splits = cache(partial(load_split, data, test_data))
    attacks = _select_names("attack", attack, ATTACK_NAMES)
    grid = RobustnessGrid(splits, range(seed, seed + seeds), attacks, rounds)
    _run_and_print(partial(grid.run, out, jobs or -1), lambda _: build_robustness_tables(grid), as_json)


def benefit(
    data: DataOption,
    test_data: TestDataOption = None,
    kind: NamesOption = None,
    seed: SeedOption = 1,
    rounds: RoundsOption = None,
    out: OutOption = Path("benefit"),
    jobs: JobsOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure what a site learns from waveforms that only other sites have seen.

    \b
    Example: pqd-lab bench benefit --data seed-pqd --kind arcing
    """
    from pqd_lab.bench.defense.benefit import build_benefit_table, run_benefit
    from pqd_lab.data import load_split
    from pqd_lab.simulation import Scenario
    from pqd_lab.testing.unseen_waveforms import UNSEEN_WAVEFORMS

    kinds, scenario = _select_names("kind", kind, UNSEEN_WAVEFORMS), Scenario(seed=seed, rounds=rounds)
    run = partial(run_benefit, load_split(data, test_data, seed), scenario, kinds, out, jobs or -1)
    _run_and_print(run, lambda results: [build_benefit_table(results)], as_json)


def _select_names(option: str, names: Sequence[str] | None, choices: Collection[str]) -> list[str]:
    for name in set(names or ()).difference(choices):
        raise InputError(f"There is no {option} named {name!r}. Choose from {', '.join(choices)}.")
    return list(dict.fromkeys(names or choices))


def _run_and_print(run: Callable[..., Any], tables: Callable[[Any], Iterable[Table]], as_json: bool) -> None:
    results = run(partial(print_json, "result") if as_json else lambda _: None)
    for table in tables(results):
        if as_json:
            print_json("table", {"title": table.title, "header": table.header, "rows": table.rows})
        else:
            print(f"\n{table.title}")
            print_table(table.header, table.rows)
