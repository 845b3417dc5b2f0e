"""`compact`, the default network: three convolutions after a fixed front end."""

import torch
from torch import Tensor, nn

from pqd_shared.learning.architectures.front_end import PATCHES, FrontEnd
from pqd_shared.model.classes import CLASSES


class _Convolution(nn.Module):
    """A convolution as a gather and one matrix product, which at this size is much faster than Conv1d."""

    taps: Tensor

    def __init__(self, length: int, input_width: int, output_width: int, kernel: int, stride: int) -> None:
        super().__init__()
        taps = torch.arange(length).unfold(0, kernel, stride)
        self.register_buffer("taps", taps.flatten().clone())
        self.length = len(taps)
        self.mix = nn.Linear(kernel * input_width, output_width)
        nn.init.kaiming_normal_(self.mix.weight)

    def forward(self, features: Tensor) -> Tensor:
        spans = features.index_select(1, self.taps).view(-1, self.mix.in_features)
        return torch.relu(self.mix(spans)).view(-1, self.length, self.mix.out_features)


class Compact(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.front_end = FrontEnd()
        first = _Convolution(PATCHES, self.front_end.width, 48, kernel=2, stride=1)
        second = _Convolution(first.length, 48, 48, kernel=4, stride=2)
        third = _Convolution(second.length, 48, 64, kernel=3, stride=2)
        self.convolutions = nn.Sequential(first, second, third)
        # LayerNorm, because BatchNorm's running statistics are invalid after federated averaging.
        self.head = nn.Sequential(
            nn.LayerNorm(128), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, len(CLASSES))
        )

    def forward(self, windows: Tensor) -> Tensor:
        features = self.convolutions(self.front_end(windows))
        logits: Tensor = self.head(torch.cat([features.mean(dim=1), features.amax(dim=1)], dim=1))
        return logits
