"""`compact`'s fixed features: local amplitudes, and the residuals of sine fits."""

import numpy as np
import torch
from torch import Tensor, nn

from pqd_shared.arrays import Floats
from pqd_shared.model.classes import WINDOW_SAMPLES

PATCHES = 25  # Of four samples each, so that every later layer is one matrix product.
_ANGLE = 2 * np.pi * np.arange(WINDOW_SAMPLES) / WINDOW_SAMPLES
# (fit width, reference level, gain, stride). Short fits locate edges, and long fits reject noise. A low gain
# resolves deep sags, a high gain resolves flicker, and level 0.1 separates sags from interruptions.
_AMPLITUDES = ((3, 1, 3, 1), (3, 1, 60, 2), (11, 1, 2, 2), (11, 1, 20, 4), (25, 1, 20, 4), (9, 0.1, 60, 4))


def _build_local_fit(width: int) -> Floats:
    """Return the matrices that give the value and quadrature of a sine fitted to `width` nearby samples."""
    maps = np.zeros((2, WINDOW_SAMPLES, WINDOW_SAMPLES))
    for centre in range(WINDOW_SAMPLES):
        neighbours = np.arange(width) + np.clip(centre - width // 2, 0, WINDOW_SAMPLES - width)
        angle = _ANGLE[neighbours] - _ANGLE[centre]
        maps[:, neighbours, centre] = np.linalg.pinv(np.stack([np.cos(angle), np.sin(angle)], axis=1))
    return maps


def _build_residual_map(*orders: int) -> Floats:
    """Return the matrix that removes the harmonics of `orders` from a window."""
    basis = np.stack([wave(order * _ANGLE) for order in orders for wave in (np.sin, np.cos)], axis=1)
    residual_map: Floats = np.eye(WINDOW_SAMPLES) - basis @ np.linalg.pinv(basis)
    return residual_map


def _group_by_patch(maps: list[tuple[Floats, int]]) -> Tensor:
    """Return one matrix for all the (matrix, stride) pairs in `maps`, with its columns grouped by patch."""
    strided = [m[:, stride // 2 :: stride].reshape(WINDOW_SAMPLES, PATCHES, -1) for m, stride in maps]
    return torch.tensor(np.concatenate(strided, axis=2).reshape(WINDOW_SAMPLES, -1), dtype=torch.float32)


class FrontEnd(nn.Module):
    polarity: Tensor
    linear: Tensor
    in_phase: Tensor
    quadrature: Tensor
    level: Tensor

    def __init__(self) -> None:
        super().__init__()
        identity = np.eye(WINDOW_SAMPLES)
        curvature = identity - _build_local_fit(3)[0]  # A second difference that is zero for any clean sine.
        linear = [
            (identity, 2),
            (15 * curvature, 1),
            (400 * curvature, 1),
            (30 * (identity - _build_local_fit(21)[0]), 1),
            (8 * _build_residual_map(1), 1),
            (20 * _build_residual_map(1, 3, 5, 7), 2),
        ]
        amplitudes = [
            (gain * _build_local_fit(width), np.full_like(identity, gain * level), stride)
            for width, level, gain, stride in _AMPLITUDES
        ]
        # A positional channel that rises towards the window's end, where disturbances are truncated.
        near_end = 4 * np.exp((np.arange(WINDOW_SAMPLES) - WINDOW_SAMPLES) / 5) * np.ones_like(identity)
        amplitudes.append((np.zeros((2, *identity.shape)), -near_end, 4))
        buffers = {
            # Off zero phase, so that windows cut at a crest or a crossing have a stable sign.
            "polarity": torch.tensor(np.sin(_ANGLE + 0.3)[:, None], dtype=torch.float32),
            "linear": _group_by_patch(linear),
            "in_phase": _group_by_patch([(fit[0], stride) for fit, _, stride in amplitudes]),
            "quadrature": _group_by_patch([(fit[1], stride) for fit, _, stride in amplitudes]),
            "level": _group_by_patch([(level, stride) for _, level, stride in amplitudes])[0],
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor.clone())
        self._linear_width = self.linear.shape[1] // PATCHES
        self._amplitude_width = len(self.level) // PATCHES
        self.width = self._linear_width + self._amplitude_width

    def forward(self, windows: Tensor) -> Tensor:
        # A window and its negative have the same class, so normalize the sign.
        windows = torch.where(windows @ self.polarity < 0, -windows, windows)
        value, quadrature = windows @ self.in_phase, windows @ self.quadrature
        # 1e-12 keeps the gradient finite for an all-zero window.
        amplitude = (value * value + quadrature * quadrature + 1e-12).sqrt() - self.level
        features = [
            (windows @ self.linear).view(-1, PATCHES, self._linear_width),
            amplitude.view(-1, PATCHES, self._amplitude_width),
        ]
        bounded: Tensor = nn.functional.softsign(torch.cat(features, dim=2))
        return bounded
