"""The networks that are trained from scratch.

They have the layers and parameter names of DomainBed's, so its model.pkl opens without it.
"""

import torch.nn.functional as F
from torch import Tensor, nn


class Perceptron(nn.Module):
    """For vectors: `depth` linear layers, with no activation after the last."""

    def __init__(self, size: int, width: int, depth: int, dropout: float) -> None:
        super().__init__()
        self.n_outputs, self.rate = width, dropout
        self.input = nn.Linear(size, width)
        self.hiddens = nn.ModuleList(nn.Linear(width, width) for _ in range(depth - 2))
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        for layer in (self.input, *self.hiddens):
            x = F.dropout(layer(x), self.rate, self.training).relu()
        return self.output(x)


class SmallConvNet(nn.Module):
    """For small images: four rounds of convolution, ReLU and group norm, then a spatial mean."""

    n_outputs = 128

    def __init__(self, channels: int) -> None:
        super().__init__()
        for i, (width, stride) in enumerate([(64, 1), (128, 2), (128, 1), (128, 1)]):
            self.add_module(f"conv{i + 1}", nn.Conv2d(channels, width, 3, stride, 1))
            self.add_module(f"bn{i}", nn.GroupNorm(8, width))
            channels = width

    def forward(self, x: Tensor) -> Tensor:
        for i in range(4):
            x = getattr(self, f"bn{i}")(getattr(self, f"conv{i + 1}")(x).relu())
        return x.mean((2, 3))


class _PreActivationBlock(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.conv1 = nn.BatchNorm2d(before), nn.Conv2d(before, after, 3, 1, 1)
        self.bn2, self.conv2 = nn.BatchNorm2d(after), nn.Conv2d(after, after, 3, stride, 1)
        self.shortcut = nn.Sequential(*([] if before == after else [nn.Conv2d(before, after, 1, stride)]))

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.bn2(self.conv1(self.bn1(x).relu())).relu()) + self.shortcut(x)


class WideResNet(nn.Sequential):
    """For 32x32 images: WRN-16-2 (Zagoruyko and Komodakis, 2016)."""

    n_outputs = 128

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, 16, 3, 1, 1)
        for i, (width, stride) in enumerate([(32, 1), (64, 2), (128, 2)], start=1):
            blocks = _PreActivationBlock(width // 2, width, stride), _PreActivationBlock(width, width, 1)
            self.add_module(f"layer{i}", nn.Sequential(*blocks))
        self.bn1 = nn.BatchNorm2d(self.n_outputs, momentum=0.9)
        self.pool = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
