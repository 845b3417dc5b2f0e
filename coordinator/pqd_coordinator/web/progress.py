"""The trend of the global model's validation accuracy, and its chart."""

from collections.abc import Sequence
from dataclasses import dataclass

from pqd_coordinator.storage.queries import Row
from pqd_shared.web.charts import Chart, Line, Marker, build_number_axis

_ACCURACY_NOISE = 0.01  # Under two standard errors of an accuracy on the 1,700 validation windows.
_MAX_DOT_COUNT = 60


@dataclass(frozen=True)
class Progress:
    rounds: Sequence[Row]  # From `HistoryQueries.list_accuracies`.
    accuracy: float | None  # Of the current model, which a rollback may have restored from any round.
    start: float | None  # The accuracy of the federation's initial model.

    @property
    def published(self) -> list[Row]:
        return [row for row in self.rounds if row["version"]]

    @property
    def direction(self) -> str | None:
        """`better`, `worse` or `steady`, relative to `start`. None if either accuracy is unknown."""
        if self.accuracy is None or self.start is None:
            return None
        change = self.accuracy - self.start
        return "better" if change > _ACCURACY_NOISE else "worse" if change < -_ACCURACY_NOISE else "steady"

    def build_chart(self) -> Chart:
        numbers, published = [row["number"] for row in self.rounds], self.published
        min_percent = min(self.start or 1, *(row["accuracy"] for row in self.rounds)) * 100
        x_range = numbers[0] - 0.5, numbers[-1] + 0.5
        percents = [row["accuracy"] * 100 for row in published]
        lines = [Line([row["number"] for row in published], percents, "A")]
        legend = [("A", "published")] + [("cross", "failed validation")] * (len(published) < len(numbers))
        if self.start is not None:
            lines.append(Line(x_range, [self.start * 100] * 2, "limit"))
            legend.append(("limit", "at the start"))
        dotted = published if len(published) <= _MAX_DOT_COUNT else []
        markers = [
            Marker(
                row["number"],
                row["accuracy"] * 100,
                "dot" if row["version"] else "cross",
                f"Round {row['number']}: {row['accuracy']:.1%}, {row['version'] or 'not published'}",
            )
            for row in (*dotted, *(row for row in self.rounds if not row["version"]))
        ]
        return Chart(
            "The model's accuracy after each round",
            build_number_axis("Round", *x_range, 8, 1),
            build_number_axis("Accuracy on generated windows, %", max(min(min_percent - 2, 90), 0), 100),
            lines,
            markers,
            legend=legend,
        )
