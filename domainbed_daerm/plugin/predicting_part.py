"""The layers with which one of DomainBed's algorithms predicts, as a module that can be copied, averaged and adapted.

An algorithm also holds optimisers, discriminators and other layers that only training uses, under names of its own.
So we run its `predict` once to see which layers that calls, and afterwards call the same `predict` with other layers
in their place.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ..adapters.layers import sharing_copy


class PredictingPart(nn.Module):
    """Maps inputs to logits, as `stock_class.predict` does.

    Parameters
    ----------
    algorithm
        An instance of `stock_class` or of a subclass. Copies of this module still read its other attributes.
    stock_class
        The class whose `predict` is meant.
    names
        The attributes of `algorithm` that are this module's layers.
    """

    def __init__(self, algorithm: nn.Module, stock_class: Any, names: Iterable[str]) -> None:
        super().__init__()
        for name in names:
            self.add_module(name, getattr(algorithm, name))
        # Copying a module leaves its functions as they are, so the optimisers are never copied.
        self._predict_with = _predicting_with_other_layers(algorithm, stock_class)

    def forward(self, x: Tensor) -> Tensor:
        """The logits."""
        return self._predict_with(self._modules, x)


@torch.no_grad()
def names_of_predicting_layers(algorithm: nn.Module, stock_class: Any, x: Tensor) -> list[str]:
    """The attributes of `algorithm` that hold a layer which `predict` calls for the batch `x`."""
    everything = sharing_copy(PredictingPart(algorithm, stock_class, algorithm._modules))
    called = set()
    with ExitStack() as hooks:
        for layer in everything.modules():
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: called.add(layer)))
        everything(x)
    children = everything._modules
    return [name for name, child in children.items() if child is not None and called.intersection(child.modules())]


def _predicting_with_other_layers(algorithm: nn.Module, stock_class: Any) -> Callable[[Mapping, Tensor], Tensor]:
    def predict_with(layers: Mapping[str, nn.Module], x: Tensor) -> Tensor:
        stand_in = object.__new__(stock_class)
        vars(stand_in).update(vars(algorithm), _modules=layers, training=False)
        return stand_in.predict(x)

    return predict_with
