"""`pqd-lab`. Each command imports what it needs when it runs, so that `--help` is instant."""

import sys
from collections.abc import Callable

import typer

from pqd_lab.cli.bench_accuracy import classifier, monitor
from pqd_lab.cli.bench_defense import benefit, robustness
from pqd_lab.cli.bench_peers import peers
from pqd_lab.cli.bench_performance import commands, pages, simulation, site
from pqd_lab.cli.bench_reliability import chaos, fuzz, hostile, scale, soak
from pqd_lab.cli.demo import demo
from pqd_lab.cli.export_graphs import export_graphs
from pqd_lab.cli.reproduce import reproduce
from pqd_lab.cli.simulate import simulate
from pqd_lab.cli.train import generate, starter, train
from pqd_shared.cli.terminal import create_app, report_error, run_app
from pqd_shared.errors import InputError
from pqd_shared.extras import LAB_LIBRARIES, get_missing_extra_message

app = create_app("Train, simulate, attack and measure the product.")
command: Callable[..., None]
for command in demo, generate, train, simulate, reproduce, starter, export_graphs:
    app.command()(command)
bench = typer.Typer(callback=peers, invoke_without_command=True)
app.add_typer(bench, name="bench", short_help="Measure the product, beside its peers or alone.")
for command in classifier, monitor, robustness, benefit, simulation, chaos, fuzz, hostile, scale, soak:
    bench.command()(command)
for command in pages, commands, site:
    bench.command()(command)


def main() -> None:
    try:
        run_app(app)
    except ModuleNotFoundError as error:
        if (library := str(error.name).partition(".")[0]) not in LAB_LIBRARIES:
            raise
        sys.exit(report_error(InputError(get_missing_extra_message("This command", library))))
