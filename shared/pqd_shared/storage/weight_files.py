"""Content-addressed storage of model weights: each file is named by its SHA-256 digest."""

import hashlib
from collections.abc import Collection
from pathlib import Path

from pqd_shared.errors import PqdError
from pqd_shared.files import write_atomically


class WeightFiles:
    def __init__(self, state_directory: Path) -> None:
        self.directory = state_directory / "models"

    def write(self, content: bytes) -> str:
        digest = hashlib.sha256(content).hexdigest()
        self.directory.mkdir(mode=0o700, exist_ok=True)
        write_atomically(self.directory / f"{digest}.weights", content)
        return digest

    def read(self, digest: str) -> bytes:
        path = self.directory / f"{digest}.weights"
        if not path.exists() or hashlib.sha256(content := path.read_bytes()).hexdigest() != digest:
            raise PqdError(f"{path} is missing or damaged. Choose another version, or restore a backup.")
        return content

    def prune_except(self, digests: Collection[str]) -> None:
        """Delete all files but `digests`, including partial writes. Do not call concurrently with `write`."""
        for path in self.directory.glob("*"):
            if path.stem not in digests:
                path.unlink(missing_ok=True)
