"""What adapting gives."""

from dataclasses import dataclass

from torch import Tensor, nn

from ..core.devices import at_least_float32
from ..networks.classifiers import Classifier
from ..networks.stepper import precision
from ..settings.declared import Settings
from .prototypes import Prototype


@dataclass(frozen=True)
class Predictor:
    """Logits for the inputs of one domain. It shares the algorithm's weights and mode, so it costs nothing to make."""

    network: Classifier
    settings: Settings
    standardised: Tensor | None = None  # the prototype, as the network takes it
    prototype: Prototype | None = None  # a new domain's
    is_far: bool = False  # from every training domain

    def __call__(self, x: Tensor) -> Tensor:
        with precision(self.settings, x.device):
            return at_least_float32(self.network(x, self.standardised)[1])

    def folded(self) -> nn.Module:
        """The same function as a plain module, with weights of its own."""
        return self.network.folded(self.standardised)
