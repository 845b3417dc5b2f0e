"""The result of a reliability benchmark."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Measurement:
    name: str
    fields: Mapping[str, Any]  # JSON.
    template: str  # The text output, as a format string over `fields`.
    failures: Mapping[str, bool]  # Each possible violation's message, and whether it occurred.

    @property
    def violations(self) -> list[str]:
        return [message for message, has_occurred in self.failures.items() if has_occurred]

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, **self.fields, "violations": self.violations}

    def __str__(self) -> str:
        return self.template.format_map(self.fields)
