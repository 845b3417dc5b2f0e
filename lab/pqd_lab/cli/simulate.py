"""`pqd-lab simulate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pqd_coordinator.defenses import DEFAULT_DEFENSE, DEFENSE_NAMES
from pqd_lab.attacks import ATTACK_NAMES
from pqd_lab.cli.train import (
    ExportOption,
    FromScratchFlag,
    NetworkOption,
    RecipeOption,
    SeedOption,
    TestDataOption,
    check_export,
)
from pqd_shared.cli.terminal import JsonFlag, print_result
from pqd_shared.errors import InputError

if TYPE_CHECKING:
    from pqd_lab.simulation import RoundRecord

_DEFAULT_SITES = 10


def simulate(
    data: Annotated[
        list[Path], typer.Option(metavar="DIR", help="Windows to partition, or repeat it for each site.")
    ],
    test_data: TestDataOption = None,
    model: NetworkOption = "compact",
    recipe: RecipeOption = "field",
    seed: SeedOption = 0,
    from_scratch: FromScratchFlag = False,
    export: ExportOption = None,
    sites: Annotated[int | None, typer.Option(metavar="N", help=f"Default: {_DEFAULT_SITES}.")] = None,
    rounds: Annotated[
        int | None, typer.Option(min=1, max=10_000, metavar="N", help="Default: 20; 80 from scratch.")
    ] = None,
    skew: Annotated[
        float | None, typer.Option(metavar="ALPHA", help="Dirichlet label skew. Lower is more uneven.")
    ] = None,
    varied: Annotated[bool, typer.Option("--varied", help="Add per-site noise and distortion.")] = False,
    dropout: Annotated[float, typer.Option(metavar="P", help="An honest site's chance to miss a round.")] = 0,
    absent: Annotated[int, typer.Option(min=0, metavar="K", help="Honest sites that miss every round.")] = 0,
    attack: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"{', '.join(ATTACK_NAMES)}, or FILE.py:NAME.")
    ] = None,
    attackers: Annotated[int | None, typer.Option(min=0, metavar="K", help="How many sites attack.")] = None,
    redraw: Annotated[bool, typer.Option("--redraw", help="Resample the attackers each round.")] = False,
    blind: Annotated[bool, typer.Option("--blind", help="Attackers see only their own updates.")] = False,
    trigger: Annotated[
        str, typer.Option(metavar="KIND", help="The backdoor's: tone, noise, spikes, box, chirp or comb.")
    ] = "tone",
    defense: Annotated[
        str, typer.Option(metavar="NAME", help=f"{', '.join(DEFENSE_NAMES)}, oracle, or FILE.py:NAME.")
    ] = DEFAULT_DEFENSE,
    as_json: JsonFlag = False,
) -> None:
    """Run a federation in one process, with or without attackers, and report on the test split.

    \b
    Example: pqd-lab simulate --data windows --attack lie --attackers 4 --defense flaegis
    """
    from pqd_lab import simulation
    from pqd_lab.data import load_split
    from pqd_lab.results import print_result_summary
    from pqd_lab.simulation.sites import load_sites
    from pqd_shared.model.registry import load_network

    check_export(export)
    if attack and attackers is None:
        raise InputError(f"--attack {attack} does not say how many sites attack. Add --attackers K.")
    is_per_site = len(data) > 1
    if is_per_site and (skew is not None or sites not in (None, len(data))):
        raise InputError("Each --data directory is one site. Omit --sites and --skew.")
    scenario = simulation.Scenario(
        network=model,
        recipe=recipe,
        from_scratch=from_scratch,
        seed=seed,
        rounds=rounds,
        sites=len(data) if is_per_site else _DEFAULT_SITES if sites is None else sites,
        skew=skew,
        varied=varied,
        dropout=dropout,
        absent=absent,
        attack=attack,
        attackers=attackers or 0,
        redraw=redraw,
        blind=blind,
        trigger=trigger,
        defense=defense,
    )
    split, site_data = (
        load_sites(data, test_data, seed) if is_per_site else (load_split(data[0], test_data, seed), None)
    )

    def print_round(record: RoundRecord) -> None:
        print_result(as_json, "round", record.to_json(), record.result.format_summary(record.seconds))

    run = simulation.simulate(scenario, split, site_data, print_round)
    if export:
        load_network(model).export_to(export, run.weights)
    print_result_summary(run.result, as_json)
