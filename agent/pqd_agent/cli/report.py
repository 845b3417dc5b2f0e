"""`pqd-agent report` and `capture`."""

from pathlib import Path
from typing import Annotated

import typer

from pqd_agent.cli.site import SiteOption, open_databases
from pqd_shared.cli.terminal import JsonFlag, print_result
from pqd_shared.files import write_atomically


def report(
    out: Annotated[Path, typer.Argument(metavar="OUT.html")],
    site: SiteOption,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="As 2027-01-01, or 30d. Default: a day before the end.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Default: now.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a site's report for a period, as one HTML file.

    \b
    Example: pqd-agent report january.html --site mg3 --since 2027-01-01 --until 2027-02-01
    """
    from pqd_agent.learning.operator_labels import OperatorLabels
    from pqd_agent.reports.event_query import parse_event_filter
    from pqd_agent.reports.html import check_report_path, render_site_report
    from pqd_agent.reports.period import Period

    check_report_path(out)
    with open_databases(site, read_only=True) as (database, store):
        event_filter = parse_event_filter({"since": since, "until": until}, database.get_timezone(), "--")
        period = Period.from_filter(database, event_filter)
        html = render_site_report(site, period, OperatorLabels.read(store), database.get_thresholds())
    write_atomically(out, html.encode(), mode=0o644)
    print_result(as_json, "report", {"path": str(out)}, f"Wrote {out}.")


def capture(
    event_id: Annotated[int, typer.Argument(metavar="EVENT", help="Its id, from `events`.")],
    site: SiteOption,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write the record.")] = Path(),
    as_json: JsonFlag = False,
) -> None:
    """Write the waveform around an event as COMTRADE.

    \b
    Example: pqd-agent capture 12 --site mg3 --out records/
    """
    from pqd_agent.formats.comtrade.writer import export_comtrade

    with open_databases(site, read_only=True) as (database, _):
        event = database.events.require_event(event_id)
        files = export_comtrade(site, event, database.captures.get_captures(event_id))
    out.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_atomically(out / name, content, mode=0o644)
    for path in (out / name for name in files if name.endswith(".cfg")):
        print_result(as_json, "capture", {"path": str(path)}, f"Wrote {path}, with its .dat and .hdr.")
