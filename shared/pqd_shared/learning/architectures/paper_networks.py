"""The networks of "Robust Federated-Learning-Based Classifier for Smart Grid Power Quality Disturbances".

The paper gives the kinds of layer and each network's total of weights. The widths here match those totals.
"""

import torch
from torch import Tensor, nn

from pqd_shared.model.classes import CLASSES, WINDOW_SAMPLES

_KERNEL = 5
_CHANNELS, _STEPS = 64, 6  # The shape of the convolutions' output.
_PLAIN_FILTERS = 8
_RIPPLE_GAIN = 100.0  # Scales a 1 % ripple into the nonlinear range of tanh.


def _build_input_filters() -> nn.Conv1d:
    """Initialize all but `_PLAIN_FILTERS` filters to reject the fundamental, which speeds convergence."""
    filters = _build_convolution(1, 24, _KERNEL, padding=0)
    angle = 2 * torch.pi * torch.arange(_KERNEL) / WINDOW_SAMPLES
    fundamental = torch.stack([angle.sin(), angle.cos()], dim=1)
    rejecting = filters.weight.data[_PLAIN_FILTERS:]
    rejecting.copy_(_RIPPLE_GAIN * (rejecting - rejecting @ fundamental @ torch.linalg.pinv(fundamental)))
    return filters


def _build_convolution(input_width: int, output_width: int, kernel: int = 3, padding: int = 1) -> nn.Conv1d:
    layer = nn.Conv1d(input_width, output_width, kernel, padding=padding)
    nn.init.kaiming_normal_(layer.weight)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def _build_convolutions() -> nn.Sequential:
    """Return layers from [n, 1, samples] to [n, channels, steps]."""
    return nn.Sequential(
        *(_build_input_filters(), nn.MaxPool1d(4), nn.Tanh()),
        *(_build_convolution(24, 48), nn.MaxPool1d(2), nn.ReLU()),
        *(_build_convolution(48, _CHANNELS), nn.MaxPool1d(2), nn.ReLU()),
    )


def _build_head(input_width: int, hidden_width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_width, hidden_width), nn.ReLU(), nn.Linear(hidden_width, len(CLASSES))
    )


class _LstmEncoder(nn.Module):
    """An LSTM over [n, steps, features] max-pooled over the steps."""

    def __init__(self, input_width: int, units: int, layers: int = 1) -> None:
        super().__init__()
        self.lstm = nn.LSTM(input_width, units, layers, batch_first=True)
        for layer in range(layers):
            # The forget gates start open, so that the state persists over a window.
            self.lstm.get_parameter(f"bias_ih_l{layer}").data[units : 2 * units] = 1
        self.norm = nn.LayerNorm(units)

    def forward(self, steps: Tensor) -> Tensor:
        pooled: Tensor = self.norm(self.lstm(steps)[0].amax(dim=1))
        return pooled


class Cnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolutions = _build_convolutions()
        self.head = _build_head(_CHANNELS * _STEPS, 236)

    def forward(self, windows: Tensor) -> Tensor:
        logits: Tensor = self.head(self.convolutions(windows.unsqueeze(1)).flatten(1))
        return logits


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.memory = _LstmEncoder(1, 64, layers=2)
        self.head = _build_head(64, 130)

    def forward(self, windows: Tensor) -> Tensor:
        logits: Tensor = self.head(self.memory(windows.unsqueeze(2)))
        return logits


class CnnLstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolutions = _build_convolutions()
        self.memory = _LstmEncoder(_CHANNELS, 144)
        self.head = _build_head(144, 70)

    def forward(self, windows: Tensor) -> Tensor:
        logits: Tensor = self.head(self.memory(self.convolutions(windows.unsqueeze(1)).transpose(1, 2)))
        return logits
