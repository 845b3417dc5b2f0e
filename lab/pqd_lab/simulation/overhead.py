"""What a simulated round costs beyond training: sealing, signing, verifying and aggregating."""

from dataclasses import dataclass
from time import process_time

from pqd_lab.data import Split
from pqd_lab.simulation.rounds import RoundRecord, simulate
from pqd_lab.simulation.scenario import Scenario
from pqd_shared.arrays import Dataset, Vector
from pqd_shared.learning.local import run_local_training
from pqd_shared.learning.task import Task


@dataclass(frozen=True)
class RoundCost:
    """CPU seconds of a mean round."""

    training_s: float
    total_s: float

    @property
    def ratio(self) -> float:
        return self.total_s / self.training_s


def measure_round_cost(scenario: Scenario, data: Split) -> RoundCost:
    """Average over all rounds but the first, which includes import time."""
    training_s = 0.0
    cumulative_s: list[tuple[float, float]] = []

    def train_timed(task: Task, local_data: Dataset) -> Vector:
        nonlocal training_s
        start_s = process_time()
        update = run_local_training(task, local_data)
        training_s += process_time() - start_s
        return update

    def record_times(_: RoundRecord) -> None:
        cumulative_s.append((training_s, process_time()))

    simulate(scenario, data, on_round=record_times, trainer=train_timed)
    first, last = cumulative_s[0], cumulative_s[-1]
    return RoundCost(*((last[index] - first[index]) / (len(cumulative_s) - 1) for index in (0, 1)))
