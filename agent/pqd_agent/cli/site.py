"""`pqd-agent status`, `export`, `pin` and `leave`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pqd_agent.event_text import format_source_state
from pqd_shared.cli.terminal import JsonFlag, print_json, print_key_values, print_result
from pqd_shared.formatting import format_timestamp
from pqd_shared.storage.paths import require_site_directory

if TYPE_CHECKING:
    from pqd_agent.storage.monitor_database import MonitorDatabase
    from pqd_agent.storage.site_store import SiteStore

SiteOption = Annotated[str, typer.Option(metavar="NAME", help="The site's name: a-z, 0-9, _ and -.")]


@contextmanager
def open_databases(site: str, *, read_only: bool = False) -> Iterator[tuple[MonitorDatabase, SiteStore]]:
    """Open the two databases of `site`. `read_only` applies to the store; the monitor's always is."""
    from pqd_agent.storage.monitor_database import MonitorDatabase
    from pqd_agent.storage.site_store import SiteStore

    directory = require_site_directory(site)
    with MonitorDatabase(directory) as database, SiteStore(directory, read_only=read_only) as store:
        yield database, store


def status(site: SiteOption, as_json: JsonFlag = False) -> None:
    """Show a site's source, model and federation state.

    \b
    Example: pqd-agent status --site mg3
    """
    from pqd_agent.status import get_site_status

    fields = get_site_status(require_site_directory(site))
    if as_json:
        print_json("status", fields)
        return
    monitor = fields.get("monitor") or {}
    notes = [fields.get("note"), fields.get("left_out"), fields.get("problem"), *monitor.get("notices", ())]
    windows = "{labelled_windows:,} labelled windows, {corrected_windows:,} corrected"
    silences = [f"{item['kind']} until {format_timestamp(item['until'])}" for item in fields["silences"]]
    suffix = ", fine-tuned here" * fields.get("fine_tuned", 0) + ", pinned" * bool(fields.get("pinned"))
    no_source = "none; give --source" if fields["running"] else None
    print_key_values(
        Site=site,
        State=fields["summary"],
        Source=f"{monitor['source']}: {format_source_state(monitor['state'])}" if monitor else no_source,
        Storage=None if monitor.get("storing", True) else "events cannot be stored; free some disk space",
        Model=fields["model"] + suffix,
        Data=windows.format(**fields) if "labelled_windows" in fields else None,
        Alarms=_format_alarms(monitor.get("alarms")),
        Silenced=", ".join(silences) or None,
        Traffic=f"{fields.get('bytes_this_month', 0) / 1e6:.1f} MB this month",
        Notes=" ".join(filter(None, notes)) or None,
        Page=fields.get("url"),
    )


def _format_alarms(alarms: dict[str, Any] | None) -> str | None:
    if not alarms:
        return None
    dropped = f", {alarms['dropped']:,} dropped" * bool(alarms["dropped"])
    error = alarms["problem"]
    return f"{alarms['queued']:,} queued{dropped}. {error}" if error else f"on{dropped}"


def export(
    out: Annotated[Path, typer.Argument(metavar="OUT.onnx")],
    site: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the pretrained one.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Write the model that a site classifies with, as ONNX.

    \b
    Example: pqd-agent export mg3.onnx --site mg3
    """
    from pqd_agent.models import export_model

    model = export_model(site, out)
    message = f"Wrote model {model} to {out}."
    print_result(as_json, "export", {"version": model.version, "path": str(out)}, message)


def pin(
    site: SiteOption,
    version: Annotated[str | None, typer.Argument(metavar="[VERSION]", help="Default: the current.")] = None,
    off: Annotated[bool, typer.Option("--off", help="Follow the federation again.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Keep one model, whatever the federation publishes.

    \b
    Examples: pqd-agent pin 1.12 --site mg3
              pqd-agent pin --off --site mg3
    """
    from pqd_agent import operations

    if off:
        operations.unpin_model(require_site_directory(site))
        print_result(as_json, "pin", {"version": None}, f"{site} follows the federation's model again.")
    else:
        model = operations.pin_model(require_site_directory(site), version)
        print_result(as_json, "pin", {"version": model.version}, f"{site} is pinned to model {model}.")


def leave(site: SiteOption, as_json: JsonFlag = False) -> None:
    """Leave the federation. The site keeps its model, and keeps monitoring.

    \b
    Example: pqd-agent leave --site mg3
    """
    from pqd_agent import operations
    from pqd_agent.federation.leaving import notify_coordinator

    site_directory = require_site_directory(site)
    is_notified = notify_coordinator(site_directory)
    operations.leave_federation(site_directory)
    message = f"{site} has left. To come back, start it with a new invite."
    if not is_notified:
        message += (
            f" The coordinator did not respond, so its quorums still count {site}: "
            f"run `pqd-coordinator revoke {site}` there."
        )
    print_result(as_json, "left", {"site": site, "coordinator_notified": is_notified}, message)
