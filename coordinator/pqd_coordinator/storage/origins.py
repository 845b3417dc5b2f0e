"""The typed form of the `models.origin` column, which is stored as text such as `rollback to 1.12`."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Self


class OriginKind(StrEnum):
    """Each value is the prefix of the stored text."""

    PRETRAINED = "shipped weights"
    RANDOM = "random weights"
    ROUND = "round "
    ROLLBACK = "rollback to "
    BACKUP = "a backup"
    OUTDATED_STATE = "an older copy of the state"
    UNKNOWN = ""  # Last, because it is a prefix of every text.


@dataclass(frozen=True)
class ModelOrigin:
    kind: OriginKind
    detail: str = ""  # The round number, the restored version, or why the weights were reinitialized.

    @classmethod
    def parse(cls, text: str) -> Self:
        kind = next(kind for kind in OriginKind if text.startswith(kind))
        return cls(kind, text.removeprefix(kind))

    def __str__(self) -> str:
        return self.kind + self.detail

    @property
    def restored_version(self) -> str | None:
        return self.detail if self.kind is OriginKind.ROLLBACK else None

    @property
    def is_initial(self) -> bool:
        return self.kind in (OriginKind.PRETRAINED, OriginKind.RANDOM)
