"""`pqd-lab reproduce`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from pqd_lab.cli.train import JobsOption, SeedOption, TestDataOption
from pqd_shared.cli.terminal import JsonFlag, print_result
from pqd_shared.errors import InputError
from pqd_shared.extras import require_lab_extra

_SOURCE = "Zenodo record 11843312 (https://zenodo.org/records/11843312)"


def reproduce(
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help=f"SEED-PQD's 17 CSV files, from {_SOURCE}.")
    ] = None,
    test_data: TestDataOption = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Reuse it to resume.")] = Path("reproduction"),
    quick: Annotated[bool, typer.Option("--quick", help="A few short runs, in under five minutes.")] = False,
    full: Annotated[bool, typer.Option("--full", help="Every cell of every table.")] = False,
    report_only: Annotated[bool, typer.Option("--report-only", help="Report on finished runs.")] = False,
    jobs: JobsOption = None,
    seed: SeedOption = 0,
    as_json: JsonFlag = False,
) -> None:
    """Rerun both papers' experiments, and write tables and plots with their figures beside ours.

    \b
    Example: pqd-lab reproduce --data seed-pqd --quick
    """
    if data is None or not data.is_dir():
        cause = f"{data} is not a directory" if data else "No data was given"
        raise InputError(f"{cause}. Get SEED-PQD from {_SOURCE}, and give its directory as --data.")
    if quick and full:
        raise InputError("--quick and --full are mutually exclusive. Give one, or neither.")
    require_lab_extra("`pqd-lab reproduce`", "torch", "matplotlib")
    from pqd_lab.data import load_split
    from pqd_lab.reproduction.plan import Plan
    from pqd_lab.reproduction.report import run_plan, write_report

    plan = Plan("quick" if quick else "full" if full else "standard", seed)
    split = load_split(data, test_data, seed)
    if not report_only:
        run_plan(
            plan,
            split,
            out,
            jobs or -1,
            lambda run: print_result(as_json, "result", run, _format_result(run)),
        )
    page, missing_count = write_report(plan, split, out)
    message = f"Wrote {page}." + (f" {missing_count} runs have not finished." if missing_count else "")
    print_result(as_json, "written", {"path": str(page), "missing_runs": missing_count}, message)


def _format_result(result: dict[str, Any]) -> str:
    setting = "central"
    if "defense" in result:
        attack = "{attackers} running {attack}".format(**result) if result["attackers"] else "no attack"
        setting = f"{result['sites']} sites, {attack}, {result['defense']}"
    return f"{result['model']}, {setting}: accuracy {result['accuracy']:.2%}"
