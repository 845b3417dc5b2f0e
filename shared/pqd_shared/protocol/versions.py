"""A model's version."""

import re
from typing import NamedTuple, Self

from pqd_shared.errors import InputError


class Version(NamedTuple):
    epoch: int  # Incremented when a backup is restored, so that no version is reused.
    counter: int

    def __str__(self) -> str:
        return f"{self.epoch}.{self.counter}"

    @classmethod
    def parse(cls, text: str, epoch: int) -> Self:
        """Parse `1.12`, or `12` as that counter in `epoch`."""
        if not (match := re.fullmatch(r"v?(?:(\d{1,18})\.)?(\d{1,18})", text.strip())):
            raise InputError(f"{text!r} is not a version. Write one as `status` shows it, such as 1.12.")
        return cls(int(match[1] or epoch), int(match[2]))
