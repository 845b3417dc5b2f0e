"""Runs a plan, and writes its tables and plots."""

from collections.abc import Callable
from pathlib import Path

from pqd_lab.data import Split
from pqd_lab.grid import Result, run_grid
from pqd_lab.reproduction import plots
from pqd_lab.reproduction.experiment_results import ExperimentResults
from pqd_lab.reproduction.plan import FIRST_PAPER_SITES, FLAEGIS_SITES, Plan, build_experiments
from pqd_lab.reproduction.tables import build_first_paper_tables, build_flaegis_tables
from pqd_shared.files import write_atomically

_RUNS_DIRECTORY = "runs"


def run_plan(
    plan: Plan, data: Split, output_directory: Path, jobs: int, on_result: Callable[[Result], None]
) -> None:
    experiments = build_experiments(plan.list_runs(), data)
    run_grid(experiments.values(), output_directory / _RUNS_DIRECTORY, jobs, on_result)


def write_report(plan: Plan, data: Split, output_directory: Path) -> tuple[Path, int]:
    """Write the report from the finished runs. Return its path, and the number of unfinished runs."""
    experiments = build_experiments(plan.list_runs(), data)
    stored = {run: experiments[run].load_result(output_directory / _RUNS_DIRECTORY) for run in experiments}
    results = ExperimentResults(plan, {run: result for run, result in stored.items() if result})
    output_directory.mkdir(parents=True, exist_ok=True)

    def write_plot(name: str, caption: str, plot: Callable[[ExperimentResults], bytes]) -> str:
        write_atomically(output_directory / f"{name}.png", plot(results), mode=0o644)
        return f"![{caption}]({name}.png)"

    cpu_minutes = sum(result["cpu_s"] for result in results.by_run.values()) / 60
    blocks = [
        "# Results",
        f"Written by `pqd-lab reproduce`, in its {plan.form} form: {len(results.by_run)} of {len(stored)} "
        f"runs, seed {plan.seed}, data {data.digest}, {cpu_minutes:.0f} CPU minutes. Figures are per cent, "
        "on the test split. A dash is a run that was not made, or a figure that the paper does not state.",
        "## Robust Federated-Learning-Based Classifier for Smart Grid Power Quality Disturbances",
        f"{FIRST_PAPER_SITES} sites, {plan.first_paper_rounds} rounds. Columns from 0 to 40 % are the "
        "share of sites attacking. The paper's federated figures are for its CNN-LSTM.",
        *build_first_paper_tables(results),
        write_plot("per-class", "Each class's recall under the targeted attack", plots.plot_per_class),
        write_plot("untargeted", "F1 under the four untargeted attacks", plots.plot_untargeted),
        "## FLAegis: A Two-Layer Defense Framework for Federated Learning Against Poisoning Attacks",
        f"`compact`, {FLAEGIS_SITES} sites with skewed labels, {plan.flaegis_rounds} rounds, attackers "
        "drawn anew in each. The paper's figures, in brackets, are for FEMNIST. At 0 %, one run of ours "
        "stands in every column.",
        *build_flaegis_tables(results),
        write_plot("flaegis-detection", "Detection accuracy by attack", plots.plot_flaegis_detection),
        write_plot("flaegis-accuracy", "Accuracy by attack", plots.plot_flaegis_accuracy),
        write_plot("flaegis-fft", "Accuracy of the defenses that end in `fft`", plots.plot_flaegis_with_fft),
    ]
    report_path = output_directory / "results.md"
    write_atomically(report_path, ("\n\n".join(filter(None, blocks)) + "\n").encode(), mode=0o644)
    return report_path, len(stored) - len(results.by_run)
