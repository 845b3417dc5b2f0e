"""Selection of the phases to monitor while a merging unit marks some of them invalid."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pqd_agent.samples import PHASE_TIMEOUT_S
from pqd_agent.signals import SampleBlock


class PhaseSelector:
    """Selects the valid columns, once that set has been unchanged for `PHASE_TIMEOUT_S`."""

    def __init__(self, columns: tuple[int, ...]) -> None:
        self._all_columns = self._columns = self._candidate = columns
        self._candidate_since_s = 0.0
        self._deferred: list[SampleBlock] = []  # Unusable now, but usable if the selection changes.

    def get_invalid_columns(self) -> list[int]:
        return [column for column in self._all_columns if column not in self._columns]

    def select_columns(self, block: SampleBlock) -> Iterator[tuple[tuple[int, ...], SampleBlock]]:
        """Yield the selected columns, and a block of those alone. An invalid sample stays NaN."""
        is_valid = np.isfinite(block.values[-1])
        valid = tuple(column for column in self._all_columns if is_valid[column]) or self._columns
        blocks = [block]
        if valid != self._candidate:
            self._candidate, self._candidate_since_s, self._deferred = valid, block.start_s, []
        if valid != self._columns and block.end_s - self._candidate_since_s >= PHASE_TIMEOUT_S:
            self._columns, blocks, self._deferred = valid, [*self._deferred, block], []
        elif not np.isfinite(block.values[:, self._columns]).all(axis=1).any():
            self._deferred += [block] if valid != self._columns else []
            return
        else:
            self._deferred = []
        for selected in blocks:
            yield self._columns, replace(selected, values=selected.values[:, self._columns])
