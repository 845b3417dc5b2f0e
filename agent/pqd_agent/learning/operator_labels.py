"""The operator's class and notes for each event. Listings use it, so it loads no waveform."""

from dataclasses import dataclass, field

from pqd_agent.monitor.events import Event
from pqd_agent.storage.labels import iter_annotations
from pqd_agent.storage.site_store import SiteStore


@dataclass(frozen=True)
class OperatorLabels:
    classes: dict[int, str] = field(default_factory=dict)  # By event id: its latest whole-event label.
    notes: dict[int, list[str]] = field(default_factory=dict)  # By event id, oldest first.

    @classmethod
    def read(cls, store: SiteStore) -> OperatorLabels:
        labels = cls()
        for event_id, label, note, is_whole_event in iter_annotations(store):
            if is_whole_event:
                labels.classes[event_id] = label
            if note:
                labels.notes.setdefault(event_id, []).append(note)
        return labels

    def get_label(self, event: Event) -> str | None:
        return self.classes.get(event.id)

    def get_note(self, event: Event) -> str | None:
        """Return the notes of all the labels of `event`, as one string."""
        return " | ".join(dict.fromkeys(self.notes.get(event.id, ()))) or None

    def to_event_json(self, event: Event) -> dict[str, object]:
        return event.to_json() | {"operator_label": self.get_label(event), "note": self.get_note(event)}
