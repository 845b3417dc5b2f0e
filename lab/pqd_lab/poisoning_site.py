"""A real site with a poisoning trainer: `python -m pqd_lab.poisoning_site NAME DATA_DIR [ATTACK]`."""

from pathlib import Path
from typing import Annotated

import typer

from pqd_shared.cli.terminal import create_app, print_listening, run_app, stop_on_signals

app = create_app("Run a site that poisons the federation under this PQD_HOME.")


@app.command()
def poison(site: str, data: Path, attack: Annotated[str, typer.Argument()] = "label-flip") -> None:
    stop = stop_on_signals()
    from pqd_agent.service import run_agent
    from pqd_agent.settings import StartSettings
    from pqd_lab.attacks import load_poisoner

    settings, trainer = StartSettings(data=data), load_poisoner(attack)
    run_agent(site, settings, stop, lambda url: print_listening(True, url), lambda _: None, trainer)


if __name__ == "__main__":
    run_app(app)
