"""The papers' tables in Markdown, with the published and the reproduced values."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product

from pqd_lab.reproduction import published
from pqd_lab.reproduction.experiment_results import NETWORKS, TARGET_RECALL, ExperimentResults, is_empty
from pqd_lab.reproduction.plan import (
    ABLATIONS,
    BASELINES,
    FLAEGIS_ATTACKS,
    FURTHER_ATTACKS,
    PERCENTS,
    WITH_FFT,
    Central,
    Run,
)
from pqd_lab.reproduction.published import Row
from pqd_shared.model.registry import load_network

_TITLES = {
    "accuracy": "accuracy",
    "precision": "precision",
    "f1": "F1",
    "macro_recall": "recall",
    "false_alarm": "FA",
    "hd": "HD",
    "healthy_called_disturbed": "healthy called disturbed",
    "disturbed_called_healthy": "disturbed called healthy",
}
_COLUMNS = [f"{percent} %" for percent in PERCENTS]
_FLAEGIS_DEFENSES = ("fedavg", "flaegis", *ABLATIONS, *BASELINES, *WITH_FFT)
_FILTERS = ("flaegis", "flaegis-no-sax", *BASELINES)


def build_first_paper_tables(results: ExperimentResults) -> Iterator[str]:
    yield _build_clean_table(results)
    yield _build_targeted_table(results)
    for (number, attack, defense), rows in published.TABLES.items():
        lines = []
        for metric, paper_row in rows.items():
            lines += _build_comparison_rows(results, _TITLES[metric], paper_row, defense, attack, metric)
        yield _format_table(f"Table {number}: `{attack}` against `{defense}`", ["", "", *_COLUMNS], lines)
    yield _build_further_table(results)


def build_flaegis_tables(results: ExperimentResults) -> Iterator[str]:
    yield _build_table(results, "Detection accuracy", "detection_accuracy", _FILTERS, published.DETECTION)
    yield _build_table(results, "Honest sites accused", "honest_accused", _FILTERS, {})
    title = "Accuracy (the paper's is on FEMNIST, and not comparable)"
    yield _build_table(results, title, "accuracy", _FLAEGIS_DEFENSES, published.FEMNIST_ACCURACY)


def _build_clean_table(results: ExperimentResults) -> str:
    lines = []

    def add_rows(label: str, network: str, run: Run, paper_row: Row | None) -> None:
        if run in results.by_run:
            if paper_row:
                weight_count = f"{published.WEIGHTS[network]:,}"
                lines.append([label, "paper", weight_count, *_format_general(paper_row), "", ""])
            reproduced = _format_fixed(results.get_percent(run, metric) for metric in _TITLES)
            lines.append(["" if paper_row else label, "ours", f"{load_network(network).size:,}", *reproduced])

    for network in (*published.CENTRAL, "compact"):
        central = Central(network, results.plan.seed)
        add_rows(f"`{network}`, central", network, central, published.CENTRAL.get(network))
    for network in NETWORKS:
        paper_row = published.FEDERATED if network in published.WEIGHTS else None
        scenario = results.plan.build_first_paper_scenario(network, "fedavg", None, 0)
        add_rows(f"`{network}`, federated", network, scenario, paper_row)
    return _format_table("Table 2, and the clean federation", ["", "", "weights", *_TITLES.values()], lines)


def _build_targeted_table(results: ExperimentResults) -> str:
    lines = []
    for defense, paper_row in published.TARGET_RECALL.items():
        for title, metric, row in ("class 8", TARGET_RECALL, paper_row), ("accuracy", "accuracy", ()):
            label = f"{title}, `{defense}`"
            lines += _build_comparison_rows(results, label, row, defense, "targeted-replacement", metric)
    return _format_table("Figures 6 and 12: `targeted-replacement`", ["", "", *_COLUMNS], lines)


def _build_further_table(results: ExperimentResults) -> str:
    lines = []
    for attack, defense, network in product(FURTHER_ATTACKS, ("fedavg", "median"), NETWORKS):
        run = results.plan.build_first_paper_scenario(network, defense, attack, 40)
        if run in results.by_run:
            values = (results.get_percent(run, metric) for metric in ("accuracy", "backdoor_success"))
            lines.append([f"`{attack}`", f"`{defense}`", f"`{network}`", *_format_fixed(values)])
    header = ["attack", "defense", "network", "accuracy", "backdoor success"]
    return _format_table("Attacks from neither paper, at 40 %", header, lines)


def _build_table(
    results: ExperimentResults,
    title: str,
    metric: str,
    defenses: Sequence[str],
    paper_tables: Mapping[str, Mapping[str, Row]],
) -> str:
    lines = []
    for column, percent in enumerate(PERCENTS):
        for defense in defenses:
            row = tuple(results.get_flaegis_row(defense, name, metric)[column] for name in FLAEGIS_ATTACKS)
            if is_empty(row):
                continue
            values = _format_fixed(row)
            if defense in paper_tables:
                paper_row = _format_general(paper_tables[defense][name][column] for name in FLAEGIS_ATTACKS)
                values = list(map("{} ({})".format, values, paper_row, strict=True))
            lines.append([f"{percent} %", f"`{defense}`", *values])
    header = ["attacking", "defense", *(f"`{attack}`" for attack in FLAEGIS_ATTACKS)]
    return _format_table(title, header, lines)


def _build_comparison_rows(
    results: ExperimentResults, label: str, paper_row: Row, defense: str, attack: str, metric: str
) -> list[list[str]]:
    lines = [] if is_empty(paper_row) else [["paper", *_format_general(paper_row)]]
    for network in NETWORKS:
        if not is_empty(row := results.get_first_paper_row(network, defense, attack, metric)):
            lines.append([f"`{network}`", *_format_fixed(row)])
    return [["" if index else label, *line] for index, line in enumerate(lines)]


def _format_fixed(values: Iterable[float | None]) -> list[str]:
    return ["–" if value is None else f"{value:.2f}" for value in values]


def _format_general(values: Iterable[float | None]) -> list[str]:
    return ["–" if value is None else f"{value:g}" for value in values]


def _format_table(title: str, header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    rows = [header, ["---"] * len(header), *lines]
    return f"### {title}\n\n" + "\n".join(f"| {' | '.join(row)} |" for row in rows) if lines else ""
