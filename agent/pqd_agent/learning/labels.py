"""Operations on the operator's labels, which become training data in the next round.

A cycle's name is its phase and its index in the event's captures, such as `B7`. If two labels name one cycle,
the later label owns its window. Deleting that label returns the window to the earlier one.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import tzinfo
from itertools import compress

import numpy as np

from pqd_agent.learning.cycle_selection import select_matching_edges, select_matching_windows
from pqd_agent.monitor.captures import Capture
from pqd_agent.monitor.events import Event
from pqd_agent.storage.labels import LabelRepository, StoredLabel
from pqd_agent.storage.site_store import SiteStore
from pqd_shared.arrays import Windows
from pqd_shared.errors import InputError, NotFoundError
from pqd_shared.formatting import format_count, format_iso_time
from pqd_shared.limits import MAX_NOTE_CHARACTERS
from pqd_shared.model.classes import CLASSES, HEALTHY, WINDOW_SAMPLES
from pqd_shared.model.classifier import Classifier
from pqd_shared.parsing import parse_choice

_RANGE = re.compile(r"([ABC]*)(\d{1,4})(?:-(\d{1,4}))?")
_RMS_KINDS = ("sag", "swell", "interruption", "undervoltage", "overvoltage")
_RMS_LAG_CYCLES = 0.75  # One-cycle RMS detects the start and end of an event about this late.


@dataclass(frozen=True)
class ClassifiedCycle:
    """One phase of one cycle, with the classifier's prediction when it was recorded."""

    phase: str
    number: int
    after_s: float  # From the event's start.
    label: str
    confidence: float
    window: Windows
    is_filled: bool  # The event spans the cycle, and affects its phase.
    in_event: bool = False  # It measures as the event's class, so it is preselected.

    @property
    def name(self) -> str:
        return f"{self.phase}{self.number}"

    def to_json(self) -> dict[str, object]:
        return {
            "cycle": self.name,
            "phase": self.phase,
            "number": self.number,
            "after_s": self.after_s,
            "label": self.label,
            "confidence": self.confidence,
            "in_event": self.in_event,
        }


class Label(StoredLabel):
    @property
    def windows(self) -> Windows:
        return np.frombuffer(self.window_bytes, "<f4").reshape(-1, WINDOW_SAMPLES)

    @property
    def training_windows(self) -> Windows:
        if not self.needs_selection:
            return self.windows
        return self.windows[select_matching_windows(self.windows, self.label)]

    def count_agreeing_windows(self, classifier: Classifier) -> int:
        """Return the number of `training_windows` for which `classifier` predicts this label."""
        if not len(windows := self.training_windows):
            return 0
        return int((classifier.predict_labels(windows) == CLASSES.index(self.label)).sum())

    def to_json(self, classifier: Classifier, zone: tzinfo) -> dict[str, object]:
        return {
            "id": self.id,
            "event_id": self.event_id,
            "label": self.label,
            "cycles": self.cycles,
            "whole_event": self.whole_event,
            "note": self.note,
            "windows": len(self.training_windows),
            "agreeing": self.count_agreeing_windows(classifier),
            "labelled_at": format_iso_time(self.labelled_at, zone),
        }

    def __str__(self) -> str:
        return f"{format_count(len(self.cycles), 'cycle')} of event {self.event_id} as {self.label}"


def list_event_cycles(event: Event, captures: Sequence[Capture]) -> list[ClassifiedCycle]:
    """Return the cycles of `captures`, ordered by time and then by phase."""
    if not captures:
        return []
    after_s = np.concatenate([capture.cycle_s for capture in captures]) - event.start_s
    spanned = _find_spanned_cycles(event, after_s)
    rows = (row for part in captures for row in zip(part.labels, part.confidence, part.windows, strict=True))
    cycles = [
        ClassifiedCycle(
            phase,
            number,
            round(float(after_s[number]), 6),
            CLASSES[label],
            round(float(confidence), 4),
            window,
            number in spanned and phase in event.phases,
        )
        for number, row in enumerate(rows)
        for phase, label, confidence, window in zip(captures[0].phases, *row, strict=True)
    ]
    if not event.label:
        return cycles
    selected = _select_cycles(cycles, event.label) or _select_edge_cycles(cycles, event.label)
    preselected = {cycle.name for cycle in selected}
    return [replace(cycle, in_event=cycle.name in preselected) for cycle in cycles]


def _select_cycles(cycles: Sequence[ClassifiedCycle], label: str) -> list[ClassifiedCycle]:
    """Return those of `cycles` that the event fills and that measure as `label`."""
    filled = [cycle for cycle in cycles if cycle.is_filled]
    return list(compress(filled, select_matching_windows(_stack_windows(filled), label)))


def _select_edge_cycles(cycles: Sequence[ClassifiedCycle], label: str) -> list[ClassifiedCycle]:
    """Return those of `cycles` that are adjacent to a filled cycle and that measure as `label`."""
    filled = [cycle for cycle in cycles if cycle.is_filled]
    adjacent = {(cycle.phase, cycle.number + offset) for cycle in filled for offset in (-1, 1)}
    edges = [cycle for cycle in cycles if not cycle.is_filled and (cycle.phase, cycle.number) in adjacent]
    return list(compress(edges, select_matching_edges(_stack_windows(edges), _stack_windows(filled), label)))


def _stack_windows(cycles: Sequence[ClassifiedCycle]) -> Windows:
    return np.array([cycle.window for cycle in cycles]).reshape(-1, WINDOW_SAMPLES)


def _find_spanned_cycles(event: Event, after_s: Windows) -> set[int]:
    """Return the indices of the cycles that `event` spans or, failing that, of the largest overlap."""
    cycle_s = float(np.median(np.diff(after_s))) if len(after_s) > 1 else event.duration_s
    start_s = -_RMS_LAG_CYCLES * cycle_s * (event.kind in _RMS_KINDS)
    end_s = start_s + event.duration_s
    overlap_s = np.minimum(after_s + cycle_s, end_s) - np.maximum(after_s, start_s)
    return set(np.flatnonzero(overlap_s >= 0.99 * cycle_s).tolist()) or {int(overlap_s.argmax())}


def add_label(
    store: SiteStore,
    event: Event,
    captures: Sequence[Capture],
    label: str | None = None,
    cycles: Iterable[str] | None = None,
    note: str = "",
) -> Label:
    """Store and return a label for `event`. `label` defaults to the event's class.

    `cycles` defaults to those that the event fills and that measure as `label`. If none does, it defaults to
    the preselected cycles or, for a correction, to the filled cycles that do not measure as healthy.
    """
    all_cycles = list_event_cycles(event, captures)
    if not all_cycles:
        raise InputError(f"Event {event.id} has no stored waveform, so it has no cycles to label.")
    note = _parse_note(note)
    if not (label := label or event.label):
        raise InputError(f"Event {event.id} has no class of its own to confirm. Give a class.")
    label = parse_choice(CLASSES, label, "The class")
    preselected = [cycle for cycle in all_cycles if cycle.in_event]
    filled = [cycle for cycle in all_cycles if cycle.is_filled]
    if cycles is not None:
        selected = _parse_cycle_ranges(cycles, event, all_cycles)
    elif not (selected := _select_cycles(filled, label) or preselected) and label != event.label:
        healthy_names = {cycle.name for cycle in _select_cycles(filled, CLASSES[HEALTHY])}
        selected = [cycle for cycle in filled if cycle.name not in healthy_names]
    if not selected:
        cause = (
            f"No cycle of event {event.id} measures as {label}" if cycles is None else "No cycle is chosen"
        )
        raise InputError(f"{cause}. Choose the cycles that the label is for.")
    windows = {cycle.name: cycle.window for cycle in selected}
    event_cycles = {cycle.name for cycle in preselected or filled}
    is_whole_event = cycles is None or 2 * len(event_cycles & windows.keys()) > len(event_cycles)
    with store.transaction():
        all_windows = _load_cycle_windows(store, event.id) | windows
        LabelRepository(store, Label).insert_label(event.id, label, list(windows), note, is_whole_event)
        _reassign_windows(store, event.id, all_windows)
        return get_latest_label(store, event.id)


def delete_label(store: SiteStore, label_id: int) -> Label | None:
    """Delete and return label `label_id`, or return None if there is none. Ids are never reused."""
    repository = LabelRepository(store, Label)
    with store.transaction():
        if label := repository.find_label(label_id):
            windows = _load_cycle_windows(store, label.event_id)
            repository.delete_label(label_id)
            _reassign_windows(store, label.event_id, windows)
    return label


def set_note(store: SiteStore, label_id: int, note: str) -> Label:
    repository = LabelRepository(store, Label)
    with store.transaction():
        if not (label := repository.find_label(label_id)):
            raise NotFoundError(f"There is no label {label_id}. `pqd-agent label` lists them.")
        repository.set_note(label_id, note := _parse_note(note))
    return replace(label, note=note)


def get_latest_label(store: SiteStore, event_id: int) -> Label:
    if not (labels := list_event_labels(store, event_id)):
        raise NotFoundError(f"Event {event_id} has no label of yours. Give it a class, or confirm its own.")
    return labels[0]


def list_event_labels(store: SiteStore, event_id: int) -> list[Label]:
    """Return the labels of event `event_id`, newest first."""
    return LabelRepository(store, Label).list_event_labels(event_id)


def list_newest_labels(store: SiteStore, limit: int = -1, offset: int = 0) -> list[Label]:
    return LabelRepository(store, Label).list_labels(limit, offset)


def _parse_note(note: str) -> str:
    if len(note) > MAX_NOTE_CHARACTERS:
        raise InputError(f"The note is over {MAX_NOTE_CHARACTERS} characters. Shorten it.")
    return note.strip().encode(errors="replace").decode()  # Arguments may hold surrogate escapes.


def _parse_cycle_ranges(
    ranges: Iterable[str], event: Event, cycles: Sequence[ClassifiedCycle]
) -> list[ClassifiedCycle]:
    """Return the `cycles` that `ranges` name: `A7`, `BC6-9`, or `6-9` on the phases of `event`."""
    known_names, selected_names = {cycle.name for cycle in cycles}, set()
    for text in ranges:
        match = _RANGE.fullmatch(text.strip().upper())
        numbers = range(int(match[2]), int(match[3] or match[2]) + 1) if match else ()
        names = {f"{phase}{number}" for number in numbers for phase in (match and match[1]) or event.phases}
        if not names or names - known_names:
            raise InputError(
                f"{text[:40]!r} does not name cycles of event {event.id}, which has {cycles[0].name} to "
                f"{cycles[-1].name}. Write them as 6-9, or with phases as A7,BC6-9."
            )
        selected_names |= names
    return [cycle for cycle in cycles if cycle.name in selected_names]


def _resolve_cycle_owners(store: SiteStore, event_id: int) -> Iterator[tuple[Label, list[str]]]:
    """Yield each label of event `event_id`, with those of its cycles that no later label names."""
    owned_names = set[str]()
    for label in list_event_labels(store, event_id):
        yield label, [name for name in label.cycles if name not in owned_names]
        owned_names.update(label.cycles)


def _load_cycle_windows(store: SiteStore, event_id: int) -> dict[str, Windows]:
    owners = _resolve_cycle_owners(store, event_id)
    return {
        name: window for label, names in owners for name, window in zip(names, label.windows, strict=True)
    }


def _reassign_windows(store: SiteStore, event_id: int, windows: dict[str, Windows]) -> None:
    """Store each of `windows`, keyed by cycle name, with the label that owns its cycle."""
    for label, names in _resolve_cycle_owners(store, event_id):
        window_bytes = b"".join(windows[name].astype("<f4").tobytes() for name in names)
        LabelRepository(store, Label).set_windows(label.id, window_bytes)
