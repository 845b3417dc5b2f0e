"""`pqd-agent events`, and the event lines and tables that other commands print."""

import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from pqd_agent import event_text
from pqd_agent.cli.site import open_databases
from pqd_agent.monitor.events import Event
from pqd_shared.cli.terminal import JsonFlag, escape_control_characters, print_json, print_result, print_table
from pqd_shared.errors import InputError
from pqd_shared.events import CurveResult, EventKind, get_itic_region

_TABLE_ROWS = 50  # About one screen.
_LIMIT_HELP = f"The newest N; 0 for all. A table shows {_TABLE_ROWS}, CSV and JSON all."
_HEADER = ("id", "start", "kind", "phases", "duration", "magnitude", "label", "IEEE 1159", "ITIC", "SEMI F47")


def events(
    site: Annotated[str, typer.Option(metavar="NAME", help="The site whose events to list.")],
    kind: Annotated[list[str] | None, typer.Option(help=f"One or more of: {', '.join(EventKind)}.")] = None,
    phase: Annotated[str | None, typer.Option(metavar="A|B|C", help="Only events on this phase.")] = None,
    label: Annotated[str | None, typer.Option(metavar="CLASS", help="Only events of this class.")] = None,
    circuit: Annotated[int | None, typer.Option(min=0, max=9999, help="Only this circuit's events.")] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="As 2027-01-31T22:00, or 12h.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Only events that began before.")] = None,
    min_duration: Annotated[float | None, typer.Option(metavar="SECONDS", help="Only those as long.")] = None,
    outside_itic: Annotated[bool, typer.Option("--outside-itic", help="Only those past the curve.")] = False,
    still_open: Annotated[bool, typer.Option("--open", help="Only events in progress.")] = False,
    limit: Annotated[int | None, typer.Option(min=0, max=10**9, help=_LIMIT_HELP)] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """List a site's events, oldest first.

    \b
    Examples: pqd-agent events --site mg3 --kind sag,interruption --since 12h
              pqd-agent events --site mg3 --since 2027-01-01 --csv > events.csv
    """
    from pqd_agent.learning.operator_labels import OperatorLabels
    from pqd_agent.reports.csv import iter_csv_chunks
    from pqd_agent.reports.event_query import parse_event_filter

    if as_csv and as_json:
        raise InputError("--csv and --json are two forms of one list. Give one.")
    flags: dict[str, object] = {"kind": ",".join(kind or ()), "phase": phase, "label": label}
    flags |= {"circuit": circuit, "since": since, "until": until, "min-duration": min_duration}
    flags |= {"open": still_open, "itic": CurveResult.OUTSIDE if outside_itic else None}
    with open_databases(site) as (database, store):
        event_filter = parse_event_filter(flags, database.get_timezone(), "--")
        labels, stored = OperatorLabels.read(store), database.events
        if as_json or as_csv:
            matches = stored.list_events(event_filter, limit) if limit else stored.iter_events(event_filter)
            rows = map(labels.to_event_json, matches)
            if as_csv:
                sys.stdout.buffer.writelines(iter_csv_chunks(rows))
            else:
                for row in rows:
                    print_json("event", row)
            return
        newest = stored.list_events(event_filter, _TABLE_ROWS if limit is None else limit)
        match_count, total = stored.count_events(event_filter), stored.count_events()
    print_events(newest, labels.get_label)
    for warning in event_text.list_warnings(newest):
        print(escape_control_characters(warning))
    if len(newest) < match_count:
        print(
            f"These are the newest {len(newest):,} of {match_count:,}. Use --limit 0 for all.",
            file=sys.stderr,
        )
    elif not newest:
        print(f"None of the {total:,} events matches." if total else "No events yet.", file=sys.stderr)


def print_event(event: Event, as_json: bool) -> None:
    """Print one line for a live event's start, end or withdrawal."""
    if event.withdrawn:
        start = event_text.format_start_time(event)
        message = f"{start}  #{event.id} gap was withdrawn: the samples were late, not lost"
        print_result(as_json, "event", event.to_json(), message)
        return
    state = (
        "was in progress when the record ended" if event.end_unknown else "began" if event.open else "ended"
    )
    timestamp = event_text.format_start_time(event, event.duration_s if event.is_final else 0)
    parts = [
        f"{timestamp}  #{event.id} {event.kind} on {event_text.format_location(event)} {state}",
        event_text.format_duration(event) if event.is_final else None,
        event_text.format_magnitude(event),
        event.label if event.label and event.label.lower() != event.kind else None,
        f"in the ITIC {get_itic_region(event.kind)}" if event.itic == CurveResult.OUTSIDE else None,
        "outside SEMI F47" if event.semi_f47 == CurveResult.OUTSIDE else None,
        f"from {event_text.format_source(event)}" if event.source else None,
    ]
    print_result(as_json, "event", event.to_json(), ", ".join(filter(None, parts)))


def print_events(events: Sequence[Event], get_label: Callable[[Event], str | None] = lambda _: None) -> None:
    """Print `events` as a table, if there are any. `get_label` returns the operator's label of an event."""
    if events:
        has_origin = any(event.circuit or event.circuit_name or event.source for event in events)
        header = [*_HEADER, "circuit", "source"] if has_origin else [*_HEADER]
        print_table(header, [_build_row(event, get_label(event))[: len(header)] for event in events])


def _build_row(event: Event, operator_label: str | None) -> list[object]:
    cells = [
        *(event.id, event_text.format_start_time(event), event.kind, event_text.format_phases(event)),
        *(event_text.format_duration(event), event_text.format_magnitude(event)),
        f"{operator_label} (yours)" if operator_label else event.label,
        event.category,
        get_itic_region(event.kind) if event.itic == CurveResult.OUTSIDE else event.itic,
        event.semi_f47,
        f"{event.circuit} {event.circuit_name or ''}".strip(),
        event_text.format_source(event),
    ]
    return [cell or "-" for cell in cells]
