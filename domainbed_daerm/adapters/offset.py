"""The offset step, for vectors: subtract the constant by which a domain differs from the training domains.

A new microphone or sensor often adds about the same vector o to every input. The mean of a support is then

    mean(x) = o + Σ_c p_c · M_c

where M_c is the mean of class c in training and p is the support's class mix. Centring the support would assume that
p is the training mix. This step instead estimates p from the predictions, solves for o, and repeats.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..core.errors import DaermError
from ..data.feeding.support import Support
from .base import Adapter, Reference
from .coverage import Coverage
from .registry import register_adapter

_ROUNDS = 6


@register_adapter
@dataclass(frozen=True)
class OffsetStep(Adapter):
    """Puts a layer before the network that subtracts the domain's offset.

    Parameters
    ----------
    strength : float
        The share of the offset that is subtracted.
    """

    name = "offset"
    unshares_layers = True

    strength: float = 1.0

    def fit(self, network: nn.Module, support: Support, reference: Reference) -> nn.Module:
        """See `Adapter.fit`."""
        return self.estimate(network, support, reference).before(network)

    def estimate(self, predict: Callable[[Tensor], Tensor], support: Support, reference: Reference) -> "Offset":
        """The offset of the support's domain, by the predictions of `predict`, a function from inputs to logits."""
        x = torch.cat(list(support))
        if x.dim() != 2:
            raise DaermError("The offset step is for vectors, and these inputs are not. Remove it from `calibrate`.")
        if reference.class_means is None or reference.class_mix is None or reference.offset_noise is None:
            raise DaermError(
                "The offset step needs the mean of each class in training, which this model does not hold. "
                "Train it with `calibrate` set to auto or to a recipe with offset, or remove offset from the recipe."
            )
        # The mean of a small support is mostly noise. That of a single class cannot be told from an offset at all.
        trust = len(x) / (len(x) + reference.offset_noise)
        breadth = Coverage.of(predict, [x], reference.class_mix).breadth
        share = self.strength * trust * breadth

        class_means = reference.class_means.to(x)
        offset = torch.zeros_like(x[0])
        for _ in range(_ROUNDS):
            class_mix = predict(x - offset).softmax(1).mean(0).to(x)
            offset = share * (x.mean(0) - (class_mix[:, None] * class_means).sum(0))
        return Offset(offset)


class Offset(nn.Module):
    """Subtracts one vector from every input."""

    vector: Tensor

    def __init__(self, vector: Tensor) -> None:
        super().__init__()
        self.register_buffer("vector", vector)

    def forward(self, x: Tensor) -> Tensor:
        """`x` without the offset."""
        return x - self.vector

    def before(self, network: nn.Module) -> nn.Module:
        """`network`, for inputs that still have the offset."""
        return nn.Sequential(self, network)

    def taken_from(self, support: Support) -> Support:
        """The support without the offset. It no longer counts as that of a training domain."""
        return Support([self(x) for x in support])
