from functools import partial

import numpy as np
import pytest

from pqd_lab.data import split_dataset
from pqd_lab.grid import Experiment, run_grid
from pqd_lab.reproduction.plan import Central, Plan, build_experiments
from pqd_lab.reproduction.report import run_plan, write_report
from pqd_shared.synthesis.windows import generate_ideal_windows, make_balanced_labels
from support.machine import run_command

DATA = split_dataset(generate_ideal_windows(make_balanced_labels(5), np.random.default_rng(0)), 0)


def test_interrupted_grid_resumes_without_repeating_experiments(tmp_path):
    completed, failing = [], {2}

    def run(number):
        if number in failing:
            raise KeyboardInterrupt
        completed.append(number)
        return {"square": number**2}

    grid = [Experiment({"number": number}, partial(run, number)) for number in (0, 1, 2, 3, 1)]
    with pytest.raises(KeyboardInterrupt):
        run_grid(grid, tmp_path, jobs=1)
    failing.clear()

    assert [result["square"] for result in run_grid(grid, tmp_path, jobs=1)] == [0, 1, 4, 9, 1]
    assert completed == [0, 1, 2, 3]


def test_parallel_results_keep_the_input_order(tmp_path):
    grid = [Experiment({"number": number}, partial(dict, number=number)) for number in range(6)]

    assert [result["number"] for result in run_grid(grid, tmp_path, jobs=2)] == list(range(6))


def test_results_are_not_reused_for_other_data_or_another_seed(tmp_path):
    def get_paths(seed, data):
        return {
            experiment.get_result_path(tmp_path)
            for experiment in build_experiments(Plan("full", seed).list_runs(), data).values()
        }

    assert len(get_paths(0, DATA)) == len(Plan("full").list_runs())
    assert not get_paths(0, DATA) & (get_paths(1, DATA) | get_paths(0, split_dataset(DATA.train, 0)))


def test_report_lists_published_and_reproduced_values(tmp_path, monkeypatch):
    monkeypatch.setattr(Plan, "first_paper_rounds", 2)
    plan, results = Plan("quick"), []
    attacked = plan.build_first_paper_scenario("compact", "median", "random-labels", 40)
    monkeypatch.setattr(Plan, "list_runs", lambda _: [Central("compact", 0), attacked])
    run_plan(plan, DATA, tmp_path, 1, results.append)

    page, missing = write_report(plan, DATA, tmp_path)

    table = page.read_text().partition("Table 7")[2].splitlines()
    assert table[4] == "| accuracy | paper | 96.3 | – | – | – | 93.4 |"
    assert table[5] == f"|  | `compact` | – | – | – | – | {100 * results[1]['accuracy']:.2f} |"
    assert missing == 0 and len(list(tmp_path.glob("*.png"))) == 5


def test_missing_data_error_links_to_seed_pqd():
    result = run_command("pqd-lab", "reproduce")

    assert result.returncode == 2 and "zenodo.org/records/11843312" in result.stderr
