"""`pqd-agent doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from pqd_agent.cli import signal_options as flags
from pqd_agent.cli.site import SiteOption
from pqd_shared.cli.terminal import JsonFlag, print_result


def doctor(
    site: SiteOption,
    join: Annotated[Path | None, typer.Option(metavar="FILE", help="An invite to try.")] = None,
    source: Annotated[str | None, typer.Option(metavar="SPEC", help="A source to try.")] = None,
    rate: flags.Rate = None,
    nominal: flags.Nominal = None,
    as_json: JsonFlag = False,
) -> None:
    """Check the source, clock, disk, broker, certificate, enrolment and alarms. Exits 1 if any fails.

    \b
    Examples: pqd-agent doctor --site mg3
              pqd-agent doctor --site mg3 --join mg3.invite
    """
    from pqd_agent.doctor import run_checks

    failed = False
    for result in run_checks(site, {"join": join, "source": source, "rate": rate, "nominal": nominal}):
        print_result(as_json, "check", result.to_json(), f"{result.check:13}{result.state:9}{result.advice}")
        failed |= result.state == "failed"
    raise typer.Exit(failed)
