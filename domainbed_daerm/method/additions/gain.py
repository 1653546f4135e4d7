"""Letting the prototype scale each hidden unit as well as shift it (`proto_gain`). After FiLM (Perez et al., 2018).

With a gain, a domain can change how a feature is read, and not only which classes are likely.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...settings.declared import Settings


class NoGain(nn.Module):
    """The paper's network: the prototype scales nothing."""

    def forward(self, units: Tensor, prototypes: Tensor, for_each_row: Callable[[Tensor], Tensor]) -> Tensor:
        """`for_each_row` turns a row for each prototype into a row for each input."""
        return units

    def fold_into(self, layer: nn.Linear, prototype: Tensor) -> None:
        """Change the layer before so that it does this one's work too, for one domain."""


class Gain(NoGain):
    """`units * (1 + G · prototype)`, where G starts at zero."""

    def __init__(self, prototype_width: int, units: int) -> None:
        super().__init__()
        self.linear = nn.Linear(prototype_width, units, bias=False)
        nn.init.zeros_(self.linear.weight)

    def forward(self, units: Tensor, prototypes: Tensor, for_each_row: Callable[[Tensor], Tensor]) -> Tensor:
        """See `NoGain.forward`."""
        return units * for_each_row(1 + self.linear(prototypes))

    def fold_into(self, layer: nn.Linear, prototype: Tensor) -> None:
        """g · (W · f + b) = (gW) · f + gb"""
        gain = 1 + self.linear(prototype)
        layer.weight.mul_(gain[:, None])
        layer.bias.mul_(gain)


def make_gain(shift: nn.Linear, settings: Settings) -> NoGain:
    """The gain that the settings ask for, beside the layer by which the prototype shifts the units."""
    if settings.proto_gain or settings.proto_sketch:
        # From zero, so that a direction in which no training prototype pointed never has an effect.
        with torch.no_grad():
            shift.weight.zero_()
    if settings.proto_gain:
        return Gain(shift.in_features, shift.out_features)
    return NoGain()
