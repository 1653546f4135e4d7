"""The networks that are trained from scratch: for vectors, for tables and for small images."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The networks that are trained from scratch.
#
# They have the layers and parameter names of DomainBed's, so its model.pkl opens without it.


class Unchanged(nn.Identity):
    """For vectors that are their own features. A linear classifier on top makes the linear probe."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.n_outputs = size


class Perceptron(nn.Module):
    """For vectors of length `size`: `depth` linear layers, with no activation after the last."""

    def __init__(self, size: int, width: int, depth: int, dropout: float) -> None:
        super().__init__()
        self.n_outputs = width
        self.dropout_rate = dropout
        self.input = nn.Linear(size, width)
        self.hiddens = nn.ModuleList(nn.Linear(width, width) for _ in range(depth - 2))
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        """From (rows, size) to (rows, width)."""
        for layer in (self.input, *self.hiddens):
            x = F.dropout(layer(x), self.dropout_rate, self.training).relu()
        return self.output(x)


class SmallConvNet(nn.Module):
    """For small images: four rounds of convolution, ReLU and group norm, then a spatial mean."""

    n_outputs = 128

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, 64, 3, padding=1)
        self.bn0 = nn.GroupNorm(8, 64)
        self.conv2 = nn.Conv2d(64, 128, 3, stride=2, padding=1)
        self.bn1 = nn.GroupNorm(8, 128)
        self.conv3 = nn.Conv2d(128, 128, 3, padding=1)
        self.bn2 = nn.GroupNorm(8, 128)
        self.conv4 = nn.Conv2d(128, 128, 3, padding=1)
        self.bn3 = nn.GroupNorm(8, 128)

    def forward(self, x: Tensor) -> Tensor:
        """From (rows, channels, height, width) to (rows, 128)."""
        x = self.bn0(self.conv1(x).relu())
        x = self.bn1(self.conv2(x).relu())
        x = self.bn2(self.conv3(x).relu())
        x = self.bn3(self.conv4(x).relu())
        return x.mean((2, 3))


class _PreActivationBlock(nn.Module):
    """A residual block in which the norm and the ReLU come before each convolution."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(in_channels)
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, stride=stride, padding=1)
        if in_channels == out_channels:
            self.shortcut = nn.Sequential()
        else:
            self.shortcut = nn.Sequential(nn.Conv2d(in_channels, out_channels, 1, stride=stride))

    def forward(self, x: Tensor) -> Tensor:
        residual = self.conv1(self.bn1(x).relu())
        residual = self.conv2(self.bn2(residual).relu())
        return residual + self.shortcut(x)


def _two_blocks(in_channels: int, out_channels: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        _PreActivationBlock(in_channels, out_channels, stride),
        _PreActivationBlock(out_channels, out_channels, 1),
    )


class WideResNet(nn.Sequential):
    """For 32x32 images: WRN-16-2 (Zagoruyko and Komodakis, 2016). The layers run in the order in which they are set."""

    n_outputs = 128

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, 16, 3, padding=1)
        self.layer1 = _two_blocks(16, 32, stride=1)
        self.layer2 = _two_blocks(32, 64, stride=2)
        self.layer3 = _two_blocks(64, 128, stride=2)
        self.bn1 = nn.BatchNorm2d(128, momentum=0.9)
        self.pool = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())


# The network for tables and frozen features (`table_network`). It expects columns with a deviation of about 1.

# A narrow table can afford more bins. These are the most columns for each number of bins.
_MOST_COLUMNS_BY_BINS = {8: 45, 3: 130}
_BINNED_RANGE = 2.0  # the bins lie evenly between minus and plus this
_COLUMNS_TO_SPARE = 40  # with more columns than this, none is needed, and plain dropout serves


class TableNetwork(nn.Module):
    """An MLP that also gets each column as piecewise-linear bins (Gorishniy et al., 2022).

    With the bins, one layer can respond to a threshold in one column, as a tree does.

    Parameters
    ----------
    size : int
        The number of columns.
    width : int
        The number of units in each layer.
    depth : int
        The number of layers, of which the last is the head that follows this network.
    dropout : float
        The share of the first layer's units that training drops. Of the inputs it drops half that share.
    """

    edges: Tensor

    def __init__(self, size: int, width: int, depth: int, dropout: float) -> None:
        super().__init__()
        self.n_outputs = width
        self.dropout = dropout
        self.input_dropout = dropout / 2 if size > _COLUMNS_TO_SPARE else 0.0
        self.missing_share = dropout / 2 - self.input_dropout
        bins = max((bins for bins, most in _MOST_COLUMNS_BY_BINS.items() if size <= most), default=0)
        self.bins_per_unit = bins / (2 * _BINNED_RANGE)
        self.register_buffer("edges", torch.linspace(-_BINNED_RANGE, _BINNED_RANGE, bins + 1)[:-1].clone())
        self.input = nn.Linear(size * (1 + bins), width)
        self.hiddens = nn.ModuleList(nn.Linear(width, width) for _ in range(depth - 2))

    def forward(self, x: Tensor) -> Tensor:
        """From (rows, size) to (rows, width)."""
        if self.training and self.missing_share:
            # A missing cell is 0. So the network learns to do without a column, as it must where a site lacks it.
            x = x * torch.rand_like(x).ge_(self.missing_share)
        filled_bins = ((x[:, :, None] - self.edges) * self.bins_per_unit).clamp(0, 1) - 0.5
        inputs = self._thinned(torch.cat([x, filled_bins.flatten(1)], 1), self.input_dropout)
        units = self._thinned(self.input(inputs).relu(), self.dropout)
        for layer in self.hiddens:
            units = layer(units).relu()
        return units

    def _thinned(self, x: Tensor, share: float) -> Tensor:
        """Dropout. On a CPU, torch's own takes longer than the layer that it follows."""
        if not self.training or share == 0:
            return x
        return x * (torch.rand_like(x).ge_(share) / (1 - share))
