"""Wall-clock timing of several workloads under the same conditions."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

Workload = tuple[str, Callable[[], object]]  # A name, and the function to time.


@dataclass(frozen=True)
class Series:
    """Repeated measurements of one quantity."""

    name: str
    runs: Sequence[float]

    @property
    def median(self) -> float:
        return median(self.runs)

    def to_json(self) -> dict[str, object]:
        return {"name": self.name, "runs": self.runs}

    def __str__(self) -> str:
        low, middle, high = map(_format_number, (min(self.runs), self.median, max(self.runs)))
        return f"{middle} ({low}–{high})" if len(self.runs) > 1 else middle


def time_interleaved(repeats: int, unit_s: float, *workloads: Workload, warm_ups: int = 1) -> list[Series]:
    """Time `workloads` in rotation, so that load changes affect all equally. Times are in `unit_s`."""
    runs: list[list[float]] = [[] for _ in workloads]
    for _ in range(warm_ups + repeats):
        for durations, (_, function) in zip(runs, workloads, strict=True):
            start_s = time.perf_counter()
            function()
            durations.append((time.perf_counter() - start_s) / unit_s)
    return [Series(name, durations[warm_ups:]) for (name, _), durations in zip(workloads, runs, strict=True)]


def _format_number(value: float) -> str:
    return f"{value:.3g}" if value < 999.5 else f"{value:,.0f}"
