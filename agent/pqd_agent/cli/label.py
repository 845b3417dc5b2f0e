"""`pqd-agent label` and `silence`."""

import sys
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from pqd_agent import event_text
from pqd_agent.cli.site import SiteOption, open_databases
from pqd_shared.cli.terminal import JsonFlag, escape_control_characters, print_json, print_result, print_table
from pqd_shared.errors import InputError
from pqd_shared.events import EventKind
from pqd_shared.formatting import format_count, format_timestamp
from pqd_shared.parsing import parse_choice, parse_duration


def label(
    site: SiteOption,
    event: Annotated[int | None, typer.Argument(metavar="[EVENT]", help="Its id, from `events`.")] = None,
    name: Annotated[str | None, typer.Argument(metavar="[CLASS]", help="The correct class.")] = None,
    confirm: Annotated[bool, typer.Option("--confirm", help="The detected class is correct.")] = False,
    cycles: Annotated[
        str | None, typer.Option(metavar="LIST", help="As 6-9 or A7,BC6-9. Default: those of that class.")
    ] = None,
    note: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Stored with the label. Alone, it replaces a note.")
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Delete the event's latest label.")] = False,
    label_id: Annotated[
        int | None, typer.Option("--id", metavar="N", help="For --undo or --note, instead of EVENT.")
    ] = None,
    export: Annotated[Path | None, typer.Option(metavar="DIR", help="Write all, for --data.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Confirm or correct an event's class. The next round trains on it.

    \b
    Examples: pqd-agent label --site mg3 12                  show its cycles
              pqd-agent label --site mg3 12 --confirm
              pqd-agent label --site mg3 12 Sag_with_Harmonics --cycles B6-9
              pqd-agent label --site mg3 12 --undo
              pqd-agent label --site mg3 --id 4 --note "drive on feeder 2"
              pqd-agent label --site mg3                     list your labels
              pqd-agent label --site mg3 --export labels/
    """
    is_adding = bool(name or confirm)
    if sum(map(bool, (name, confirm, undo, export))) > 1 or (export and event is not None):
        raise InputError("A class, --confirm, --undo and --export are mutually exclusive. Give one.")
    is_editing = undo or (note is not None and not is_adding)
    if label_id is not None and (event is not None or not is_editing):
        raise InputError("--id names a label for --undo or --note. Give one of those, and no event.")
    if event is None and label_id is None and (confirm or is_editing):
        raise InputError("Specify which event, by its id. `pqd-agent events` lists them.")
    if (cycles is not None and not is_adding) or (note is not None and (undo or export)):
        raise InputError("--cycles and --note go with a label. Give a class, or --confirm.")
    if export:
        _export_labels(site, export, as_json)
    elif is_editing:
        _edit_label(site, event, label_id, note, as_json)
    elif event is None:
        _list_labels(site, None, as_json)
    elif is_adding:
        _add_label(site, event, name, cycles, note or "", as_json)
    else:
        _show_cycles(site, event, as_json)
        _list_labels(site, event, as_json)


def _add_label(
    site: str, event_id: int, name: str | None, cycles: str | None, note: str, as_json: bool
) -> None:
    from pqd_agent.learning.labels import add_label
    from pqd_agent.models import load_classifier

    selection = None if cycles is None else cycles.split(",")
    with open_databases(site) as (database, store):
        event = database.events.require_event(event_id)
        added = add_label(store, event, database.captures.get_captures(event_id), name, selection, note)
        fields = added.to_json(load_classifier(site=site), database.get_timezone())
    print_result(as_json, "label", fields, f"Labelled {added}. The model agrees on {fields['agreeing']}.")


def _edit_label(
    site: str, event_id: int | None, label_id: int | None, note: str | None, as_json: bool
) -> None:
    """Set the note of label `label_id`, or of the latest of event `event_id`. With no `note`, delete it."""
    from pqd_agent.learning.labels import delete_label, get_latest_label, set_note
    from pqd_agent.models import load_classifier

    with open_databases(site) as (database, store):
        if label_id is None:
            label_id = get_latest_label(store, database.events.require_event(event_id or 0).id).id
        if note is not None:
            updated = set_note(store, label_id, note)
            fields = updated.to_json(load_classifier(site=site), database.get_timezone())
            print_result(as_json, "label", fields, f"Saved the note of label {label_id}.")
        elif deleted := delete_label(store, label_id):
            fields = {"id": deleted.id, "event_id": deleted.event_id}
            print_result(as_json, "undone", fields, f"No longer labelled: {deleted}.")
        else:
            print(f"There is no label {label_id} to undo.", file=sys.stderr)


def _show_cycles(site: str, event_id: int, as_json: bool) -> None:
    from pqd_agent.learning.labels import list_event_cycles

    with open_databases(site, read_only=True) as (database, _):
        event, captures = database.events.require_event(event_id), database.captures.get_captures(event_id)
    cycles = list_event_cycles(event, captures)
    if as_json:
        for cycle in cycles:
            print_json("cycle", cycle.to_json())
        return
    summary = event_text.format_summary(event_text.attach_circuit(event, *captures))
    lines = [f"Event {event.id}, {event_text.format_start_time(event)}: {summary}."]
    lines += [f"Source: {event.source}"] * bool(event.source) + event_text.list_warnings([event])
    print(*map(escape_control_characters, lines), sep="\n")
    if not cycles:
        print("It has no stored waveform.")
        return
    groups = [list(phases) for _, phases in groupby(cycles, lambda cycle: cycle.number)]
    rows = (
        [group[0].number, f"{group[0].after_s * 1000:.0f} ms", *(c.label + " *" * c.in_event for c in group)]
        for group in groups
    )
    print_table(["cycle", "from start", *(cycle.phase for cycle in groups[0])], rows)
    print("* Gets the label, unless you give --cycles.\n")


def _list_labels(site: str, event_id: int | None, as_json: bool) -> None:
    from pqd_agent.learning.labels import list_event_labels, list_newest_labels
    from pqd_agent.models import load_classifier

    with open_databases(site, read_only=True) as (database, store):
        labels = (list_newest_labels(store) if event_id is None else list_event_labels(store, event_id))[::-1]
        events, zone = [database.events.get_event(item.event_id) for item in labels], database.get_timezone()
    if not labels:
        command = f"pqd-agent label --site {site} {event_id or 'EVENT'} CLASS"
        print(f"No labels yet. Add one: {command}", file=sys.stderr)
        return
    classifier = load_classifier(site=site)
    if as_json:
        for item in labels:
            print_json("label", item.to_json(classifier, zone))
        return
    rows = (
        [
            *(item.id, item.event_id, event_text.get_circuit_name(event) if event else "-", item.label),
            f"on {item.count_agreeing_windows(classifier)} of {len(item.training_windows)}"
            if len(item.windows)
            else "(replaced)",
            format_timestamp(item.labelled_at, zone=zone),
            " ".join(item.note.split()),
        ]
        for item, event in zip(labels, events, strict=True)
    )
    print_table(["id", "event", "circuit", "your label", "the model agrees", "labelled", "note"], rows)


def _export_labels(site: str, output_directory: Path, as_json: bool) -> None:
    from pqd_agent.learning.training_data import load_corrections
    from pqd_shared.tables.window_files import write_data_directory

    with open_databases(site) as (_, store):
        data = load_corrections(store)
    if not len(data):
        raise InputError(f"Site {site} has no labels to export. Label an event first.")
    write_data_directory(output_directory, data)
    message = f"Wrote {format_count(len(data), 'window')} to {output_directory}."
    print_result(as_json, "export", {"path": str(output_directory), "windows": len(data)}, message)


def silence(
    site: SiteOption,
    kind: Annotated[str | None, typer.Argument(metavar="[KIND]", help="Without it, list silences.")] = None,
    length: Annotated[str, typer.Option("--for", metavar="LENGTH", help="As 30m, 8h or 7d.")] = "1h",
    circuit: Annotated[int | None, typer.Option(min=0, metavar="N", help="Default: all circuits.")] = None,
    off: Annotated[bool, typer.Option("--off", help="End the kind's silences, or --circuit's.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Silence one kind of alarm for a while. Its events are still stored.

    \b
    Examples: pqd-agent silence --site mg3 flicker --for 8h
              pqd-agent silence --site mg3 flicker --off
    """
    from pqd_agent.alarms import silences

    with open_databases(site) as (database, store):
        if off:
            circuits = [] if circuit is None else [circuit]
            silences.end_silence(store, parse_choice(EventKind, kind or "", "The kind"), *circuits)
        elif kind:
            duration, kind = parse_duration(length, "--for"), parse_choice(EventKind, kind, "The kind")
            silences.add_silence(store, kind, circuit, duration, database.events.get_last_event_id())
        active = silences.list_silences(store)
        zone, circuit_names = database.get_timezone(), database.get_circuit_names()
    for item in active:
        print_result(as_json, "silence", item.to_json(zone), item.describe(zone, circuit_names))
    if not active:
        print("No alarm is silenced.", file=sys.stderr)
