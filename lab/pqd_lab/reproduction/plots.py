"""The papers' figures, as PNG files."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pqd_lab.reproduction import published
from pqd_lab.reproduction.experiment_results import NETWORKS, ExperimentResults, is_empty
from pqd_lab.reproduction.plan import BASELINES, FIRST_PAPER_ATTACKS, FLAEGIS_ATTACKS, PERCENTS, WITH_FFT
from pqd_lab.reproduction.published import Row
from pqd_shared.model.classes import CLASSES

_PAPER_STYLE = {"color": "black", "linestyle": ":", "marker": "x"}
_MARKERS = "os^Dv"
_X_LABEL = "sites attacking (%)"


def plot_per_class(results: ExperimentResults) -> bytes:
    """The first paper's Figures 6 and 12."""
    build_scenario = results.plan.build_first_paper_scenario
    networks = [name for name in NETWORKS if build_scenario(name, "fedavg", None, 0) in results.by_run]
    figure, panels = _create_panels(max(len(networks), 1), 2)
    classes = np.arange(1, len(CLASSES) + 1)
    for row, network in zip(panels, networks, strict=False):
        for axes, (defense, paper_row) in zip(row, published.TARGET_RECALL.items(), strict=True):
            runs = {p: build_scenario(network, defense, "targeted-replacement", p) for p in PERCENTS}
            finished = {p: results.by_run[run] for p, run in runs.items() if run in results.by_run}
            for index, (percent, result) in enumerate(finished.items()):
                width = 0.8 / len(finished)
                recall = [100 * result["recall"].get(name, np.nan) for name in CLASSES]
                positions = classes - 0.4 + (index + 0.5) * width
                axes.bar(positions, recall, width, color=f"C{percent // 10}", label=f"{percent} % attacking")
            paper_recall = min(value for value in paper_row if value is not None)
            axes.plot(8, paper_recall, "kx", clip_on=False, label="paper, class 8 attacked")
            axes.set(title=f"{network}, {defense}", xticks=classes, xlabel="class", ylabel="recall (%)")
    return _render_png(figure)


def plot_untargeted(results: ExperimentResults) -> bytes:
    """The first paper's Figures 7 to 11 and 13 to 16, by F1, which it tabulates for every point."""
    figure, panels = _create_panels(2, len(FIRST_PAPER_ATTACKS) - 1)
    for axes, ((_, attack, defense), rows) in zip(panels.flat, published.TABLES.items(), strict=True):
        reproduced = {name: results.get_first_paper_row(name, defense, attack, "f1") for name in NETWORKS}
        _plot_rows(axes, reproduced)
        _plot_row(axes, rows["f1"], label="paper", **_PAPER_STYLE)
        axes.set(title=f"{attack}, {defense}", xlabel=_X_LABEL, ylabel="F1 (%)")
    return _render_png(figure)


def plot_flaegis_detection(results: ExperimentResults) -> bytes:
    """FLAegis's Figure 3."""
    paper_rows = published.DETECTION["flaegis"]
    return _plot_by_attack(results, "detection_accuracy", ["flaegis", *BASELINES], paper_rows)


def plot_flaegis_accuracy(results: ExperimentResults) -> bytes:
    """FLAegis's Figure 4."""
    return _plot_by_attack(results, "accuracy", ["flaegis", *BASELINES, "fedavg"], {})


def plot_flaegis_with_fft(results: ExperimentResults) -> bytes:
    """FLAegis's Figure 5, with 40 % of the sites attacking."""
    defenses = ["flaegis", *WITH_FFT]
    figure, panels = _create_panels(1, 1)
    axes, positions, width = panels[0, 0], np.arange(len(FLAEGIS_ATTACKS)), 0.8 / len(defenses)
    for index, defense in enumerate(defenses):
        row = tuple(results.get_flaegis_row(defense, attack, "accuracy")[-1] for attack in FLAEGIS_ATTACKS)
        if not is_empty(row):
            centers = positions - 0.4 + (index + 0.5) * width
            axes.bar(centers, np.array(row, float), width, color=f"C{index}", label=defense)
    axes.set(title="40 % attacking", ylabel="accuracy (%)", ylim=(0, 100))
    axes.set_xticks(positions, FLAEGIS_ATTACKS)
    return _render_png(figure)


def _plot_by_attack(
    results: ExperimentResults, metric: str, defenses: Sequence[str], paper_rows: Mapping[str, Row]
) -> bytes:
    figure, panels = _create_panels(2, len(FLAEGIS_ATTACKS) // 2)
    for axes, attack in zip(panels.flat, FLAEGIS_ATTACKS, strict=True):
        _plot_rows(axes, {defense: results.get_flaegis_row(defense, attack, metric) for defense in defenses})
        if paper_rows:
            _plot_row(axes, paper_rows[attack], label="flaegis in the paper (FEMNIST)", **_PAPER_STYLE)
        axes.set(title=attack, xlabel=_X_LABEL, ylabel=f"{metric.replace('_', ' ')} (%)")
    return _render_png(figure)


def _create_panels(rows: int, columns: int) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(12, 2.8 * rows + 0.5), layout="constrained")
    return figure, figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False)


def _plot_rows(axes: Axes, rows: Mapping[str, Row]) -> None:
    for index, (label, row) in enumerate(rows.items()):
        _plot_row(axes, row, label=label, color=f"C{index}", marker=_MARKERS[index])
    axes.set(xticks=PERCENTS, ylim=(-3, 103))


def _plot_row(axes: Axes, row: Row, **style: str) -> None:
    is_known = ~np.isnan(values := np.array(row, float))
    if is_known.any():
        axes.plot(np.array(PERCENTS)[is_known], values[is_known])[0].set(**style)


def _render_png(figure: Figure) -> bytes:
    entries: dict[str, Artist] = {}
    for axes in figure.axes:
        axes.label_outer()
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    if entries:
        handles = [entries[label] for label in sorted(entries)]
        figure.legend(handles=handles, loc="outside lower center", ncols=6)
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=90, metadata={"Software": None})
    return content.getvalue()
