"""Checks the durability invariants against the state on disk, from outside the services."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pqd_agent.storage.monitor_database import MonitorDatabase
from pqd_agent.storage.site_store import SiteStore
from pqd_coordinator.storage.store import CoordinatorStore
from pqd_lab.storage.coordinator import get_digests_by_version, get_published_rounds
from pqd_lab.storage.site import get_label_notes
from pqd_shared.errors import PqdError


class Audit:
    """Accumulates `violations` over repeated checks, with the digest of every version observed."""

    def __init__(self) -> None:
        self.violations: set[str] = set()
        self.digests: dict[str, str] = {}
        self.expected_versions: set[str] = set()  # The versions that the coordinator must still have.

    def record_version(self, version: str, digest: str) -> None:
        if self.digests.setdefault(version, digest) != digest:
            self.violations.add(f"Two models share version {version}.")

    def check_coordinator(self, directory: Path, announced: Iterable[int] = ()) -> None:
        """Check that no model is lost or replaced, and that each round in `announced` is stored."""
        with CoordinatorStore(directory) as store:
            published, stored = get_published_rounds(store), get_digests_by_version(store)
            for version, digest in stored.items():
                self.record_version(version, digest)
                try:
                    store.files.read(digest)
                except PqdError:
                    self.violations.add(f"The file of model {version} is lost.")
        self.violations |= {f"Model {version} is lost." for version in self.expected_versions - stored.keys()}
        self.violations |= {f"Round {number} is lost." for number in set(announced) - published}
        self.expected_versions |= stored.keys()

    def check_site(self, directory: Path, labels: set[str]) -> None:
        """Check the site's model digests, and that it has a label for each note in `labels`."""
        with SiteStore(directory) as store:
            for model in store.list_models():
                self.record_version(model.version, model.digest or "")
            lost = labels - get_label_notes(store)
        self.violations |= {f"Label {note} of {directory.name} is lost." for note in lost}


def find_unstored_events(directory: Path, reported: Iterable[Mapping[str, Any]]) -> set[int]:
    """Return the IDs of `reported` event lines that are not stored, or are stored as open after closing."""
    with MonitorDatabase(directory) as store:
        stored = {event.id: event for event in store.events.list_events()}
    return {
        line["id"]
        for line in reported
        if not (event := stored.get(line["id"])) or event.kind != line["kind"] or event.open > line["open"]
    }
