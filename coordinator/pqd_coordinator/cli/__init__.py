"""`pqd-coordinator`. Commands import their dependencies when they run, so that `--help` is fast."""

from pqd_coordinator.cli.backup import backup, restore
from pqd_coordinator.cli.operations import broker_config, export, invite, revoke, rollback, withdraw
from pqd_coordinator.cli.serve import serve
from pqd_coordinator.cli.status import status, versions
from pqd_shared.cli.terminal import create_app, run_app

app = create_app("Run a federation: enrol sites, filter their updates and publish the model.")
SITE_COMMANDS = (broker_config, invite, withdraw, revoke)
MODEL_COMMANDS = (versions, rollback, export)
for command in (serve, status, *SITE_COMMANDS, *MODEL_COMMANDS, backup, restore):
    app.command()(command)


def main() -> None:
    run_app(app)
