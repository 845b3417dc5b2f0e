"""`pqd-agent`. Commands import their dependencies when they run, so that `--help` is fast."""

from pqd_agent.cli.analyze import analyze
from pqd_agent.cli.backup import backup, restore
from pqd_agent.cli.classify import classify
from pqd_agent.cli.doctor import doctor
from pqd_agent.cli.events import events
from pqd_agent.cli.label import label, silence
from pqd_agent.cli.report import capture, report
from pqd_agent.cli.site import export, leave, pin, status
from pqd_agent.cli.start import start
from pqd_shared.cli.terminal import create_app, run_app

app = create_app("Monitor a site's voltage, and train the federation's model on it.")
_COMMON_COMMANDS = start, status, events, label, silence, report, capture
for command in *_COMMON_COMMANDS, classify, analyze, export, pin, leave, doctor, backup, restore:
    app.command()(command)


def main() -> None:
    run_app(app)
