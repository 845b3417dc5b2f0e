"""Random parameters, shaped [window_count, 1] so that they broadcast over samples."""

from typing import Self

import numpy as np

from pqd_shared.arrays import Floats, Mask
from pqd_shared.model.classes import WINDOW_SAMPLES

SAMPLE = np.arange(WINDOW_SAMPLES, dtype=np.float32)
ANGLE = SAMPLE * np.float32(2 * np.pi / WINDOW_SAMPLES)


class ParameterSampler:
    def __init__(self, is_realistic: Mask, rng: np.random.Generator) -> None:
        self.is_realistic, self.rng = is_realistic[:, None], rng

    @classmethod
    def from_count(cls, window_count: int, rng: np.random.Generator) -> Self:
        return cls(np.ones(window_count, bool), rng)

    def sample_uniform(self, low: float | Floats, high: float | Floats) -> Floats:
        return low + (high - low) * self.rng.random(self.is_realistic.shape, np.float32)

    def sample_log_uniform(self, low: float, high: float) -> Floats:
        return low * (high / low) ** self.sample_uniform(0, 1)

    def sample_angle(self) -> Floats:
        return self.sample_uniform(0, 2 * np.pi)

    def sample_sign(self) -> Floats:
        return np.copysign(np.float32(1), self.sample_uniform(-1, 1))

    def sample_realistic_mask(self, probability: float) -> Mask:
        """Select each realistic window with `probability`."""
        return self.is_realistic & (self.sample_uniform(0, 1) < probability)

    def sample_error(self, max_error: float) -> Floats:
        """Return 0 for ideal windows, and otherwise `max_error` times a cubed uniform(-1, 1) value."""
        return self.is_realistic * self.sample_sign() * max_error * self.sample_uniform(0, 1) ** 3
