"""`pqd-coordinator status` and `versions`."""

import sys
from collections import Counter
from typing import Annotated, Any

import typer

from pqd_shared.cli.terminal import JsonFlag, print_json, print_key_values, print_table
from pqd_shared.formatting import format_count, format_timestamp
from pqd_shared.storage.paths import require_coordinator_directory

_SITE_ROWS = 40  # About a screenful.


def status(
    every_site: Annotated[bool, typer.Option("--all", help=f"List more than {_SITE_ROWS} sites.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show the federation's state, its model and its sites.

    \b
    Example: pqd-coordinator status
    """
    from pqd_coordinator.status import get_federation_status, sort_by_priority
    from pqd_coordinator.storage.queries import HistoryQueries

    report = get_federation_status(directory := require_coordinator_directory())
    if as_json:
        print_json("status", report)
        return
    sites = sort_by_priority(report["sites"])
    accused_names = ""
    if sites:
        with HistoryQueries(directory) as queries:
            accused = [row["site"] for row in queries.list_accused_sites() if not row["revoked"]]
        accused_names = _format_names(accused)
    state_counts = Counter(site["state"] for site in sites)
    print_key_values(
        State=report["summary"],
        Model=report["model"] and "{model} ({network}, from {origin})".format(**report),
        Rounds=report["rounds"],
        Sites=", ".join(f"{count:,} {state}" for state, count in state_counts.items()) or None,
        Accused=f"{accused_names}; read why, then `pqd-coordinator revoke SITE`" if accused_names else None,
        Storage=report.get("disk_problem") and "rounds cannot be stored; free some disk space",
        Defense=report.get("defense"),
        Broker=report.get("broker") and f"{report['broker']}: {report['broker_problem'] or 'connected'}",
        Page=report.get("url"),
    )
    print()
    if not sites:
        print("No site has joined. Start one on this host, or run `pqd-coordinator invite SITE --out FILE`.")
        return
    shown = sites if every_site else sites[:_SITE_ROWS]
    print_table(["site", "state", "data", "model", "last round", "notes"], map(_format_site_row, shown))
    if len(shown) < len(sites):
        print(f"Showing {len(shown)} of {len(sites):,} sites, by priority. Use --all.", file=sys.stderr)


def versions(
    limit: Annotated[int, typer.Option(min=1, max=10**9, metavar="N", help="The newest N.")] = 20,
    as_json: JsonFlag = False,
) -> None:
    """List the model's versions, to choose one to roll back to.

    The last column names the sites, now accused or revoked, whose updates that version's round used. Later
    versions build on it.

    \b
    Example: pqd-coordinator versions --limit 50
    """
    from pqd_coordinator.storage.queries import HistoryQueries
    from pqd_coordinator.storage.schema import DATABASE
    from pqd_shared.errors import InputError

    directory = require_coordinator_directory()
    if not (directory / DATABASE).exists():
        raise InputError(f"{directory} has no model yet. Run `pqd-coordinator serve` first.")
    with HistoryQueries(directory) as queries:
        rows, total = queries.list_versions(limit)[::-1], queries.count_rows("models")
    if as_json:
        for version in rows:
            print_json("version", version)
        return
    headers = ["version", "from", "published", "accuracy", "accused or revoked sites used"]
    print_table(headers, map(_format_version_row, rows))
    if len(rows) < total:
        print(f"These are the newest of {format_count(total, 'version')}. Use --limit.", file=sys.stderr)


def _format_site_row(site: dict[str, Any]) -> list[str]:
    return [
        site["name"],
        site["state"],
        "yes" if site["has_data"] else "no",
        site["model"] or "-",
        f"{site['round']}: {site['standing'].replace('_', ' ')}" if site["round"] else "-",
        " ".join(" ".join(filter(None, (site["reason"], site["note"]))).split()),
    ]


def _format_version_row(version: dict[str, Any]) -> list[str]:
    return [
        version["version"],
        version["origin"] + ", no longer kept" * (not version["kept"]),
        format_timestamp(version["published_at"]),
        "-" if version["accuracy"] is None else f"{version['accuracy']:.1%}",
        _format_names(version["doubted"]) or "-",
    ]


def _format_names(names: list[str], limit: int = 5) -> str:
    return ", ".join(names[:limit]) + f" and {len(names) - limit:,} more" * (len(names) > limit)
