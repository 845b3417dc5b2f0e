"""The classifier's predictions for a cycle, and the buffer of recent cycles."""

from collections import deque
from itertools import islice
from typing import NamedTuple

from pqd_agent.monitor.dsp.cycles import Cycle
from pqd_shared.arrays import Floats
from pqd_shared.model.classes import CLASSES

FLICKER, NOTCH, IMPULSE = (CLASSES.index(name) for name in ("Flicker", "Notch", "Transient"))
_HISTORY_CYCLES = 200  # A capture must reach the onset of slow flicker, which is confirmed after 3 s.

_CONTIGUOUS_CYCLES = 17  # The current cycle, and the 16 that a detector may look back on.


class Predictions(NamedTuple):
    """The classifier's input and output for one cycle."""

    windows: Floats  # [phases, 100]: `Cycle.resampled` divided by the sliding reference
    probabilities: Floats  # [phases, classes]
    labels: list[int]  # By phase, as indices into CLASSES.

    def get_confidence(self, phase: int) -> float:
        return float(self.probabilities[phase, self.labels[phase]])


class CycleHistory:
    """Recent cycles and their predictions, ending with the current cycle. Only the pipeline appends."""

    def __init__(self) -> None:
        self.cycles: deque[Cycle] = deque(maxlen=_HISTORY_CYCLES)
        self.predictions: deque[Predictions] = deque(maxlen=_HISTORY_CYCLES)

    def get_last_cycles(self, count: int) -> list[Cycle]:
        """Return up to `count` cycles, oldest first."""
        return list(islice(reversed(self.cycles), count))[::-1]

    def get_contiguous_cycles(self, count: int = _CONTIGUOUS_CYCLES) -> list[Cycle]:
        """Return up to `count` cycles since the last gap in the samples, oldest first."""
        cycles = self.get_last_cycles(count)
        return cycles[max((i for i, cycle in enumerate(cycles) if not cycle.is_contiguous), default=0) :]
