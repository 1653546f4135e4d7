"""The network for tables and frozen features (`table_network`). It expects columns with a deviation of about 1."""

import torch
from torch import Tensor, nn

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
