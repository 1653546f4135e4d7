"""What adapting gives: a function from the inputs of one domain to their logits."""

import copy
from dataclasses import dataclass

from torch import Tensor, nn

from ..core.devices import at_least_float32
from ..networks.classifiers import Classifier
from ..networks.stepper import precision
from ..settings.declared import Settings
from .encoder import DomainCode


class BoundNetwork(nn.Module):
    """A network with the prototype of one domain, as a module from inputs to logits."""

    prototype: Tensor | None

    def __init__(self, network: Classifier, prototype: Tensor | None) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("prototype", prototype)

    def forward(self, x: Tensor) -> Tensor:
        """The logits."""
        _, logits = self.network(x, self.prototype)
        return logits


@dataclass(frozen=True)
class Predictor:
    """Gives the logits for inputs of one domain. It shares the algorithm's weights, so it costs nothing to make."""

    module: nn.Module  # a BoundNetwork, or what adapters have made of one
    settings: Settings
    code: DomainCode

    @classmethod
    def of(cls, network: Classifier, settings: Settings, code: DomainCode) -> "Predictor":
        """The predictor of `network` for the domain with this code."""
        return cls(BoundNetwork(network, code.vector), settings, code)

    def __call__(self, x: Tensor) -> Tensor:
        with precision(self.settings, x.device):
            return at_least_float32(self.module(x))

    def folded(self) -> nn.Module:
        """The same function as a plain module with weights of its own, and the prototype folded into them."""
        bound_networks = [layer for layer in self.module.modules() if isinstance(layer, BoundNetwork)]
        replacements = {id(bound): bound.network.folded(bound.prototype) for bound in bound_networks}
        return copy.deepcopy(self.module, replacements)
