"""The test-time baselines, as functions. They get a trained ERM and the same unlabelled inputs as we do."""

import copy
import functools
from typing import Any

from torch import Tensor, nn

from domainbed_daerm import register_algorithm
from domainbed_daerm.adapters.base import Reference
from domainbed_daerm.adapters.registry import adapters_named, apply_adapters
from domainbed_daerm.data.feeding.support import Support
from domainbed_daerm.method.algorithms.erm import ERM


@register_algorithm
class AveragedERM(ERM):
    """With DAMatch's averaging. It also stores its last weights, which are plain ERM's at no further cost."""

    defaults = {"weight_average": True, "average_power": 1}

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.last = copy.deepcopy(self.network).requires_grad_(False)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self.last.load_state_dict(self.network.state_dict())
        super()._save_to_state_dict(*arguments)


def norms_of(network: nn.Module) -> list[nn.BatchNorm2d]:
    return [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]


def adapted_by(name: str, network: nn.Module, support: Tensor) -> nn.Module:
    """A copy of the network that the adapter of this name has fitted to the support."""
    return apply_adapters(adapters_named(name), network, Support(support.split(64)), Reference())


t3a = functools.partial(adapted_by, "t3a")
adabn = functools.partial(adapted_by, "adabn")
tent = functools.partial(adapted_by, "tent")
