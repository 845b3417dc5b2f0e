"""Command-line flags for `BrokerOptions`. It imports no pydantic, so that `--help` starts fast."""

from pathlib import Path
from typing import Annotated

import typer


def _make_file_option(help_text: str) -> typer.models.OptionInfo:
    return typer.Option(metavar="FILE", help=help_text)  # type: ignore[no-any-return]


Ca = Annotated[Path | None, _make_file_option("The broker's CA, as PEM. Default: the system's.")]
Certificate = Annotated[Path | None, _make_file_option("A client certificate for the broker, as PEM.")]
Key = Annotated[Path | None, _make_file_option("Its key, unless that is in the same file.")]
PasswordFile = Annotated[
    Path | None, _make_file_option("Holds the password of the user in the broker's URL.")
]
