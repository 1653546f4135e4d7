"""The adapters by name, and the function that applies several in turn."""

import copy
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import nn

from ..data.feeding.support import Support
from .base import Adapter, Reference
from .layers import sharing_copy

AdapterClass = TypeVar("AdapterClass", bound=type[Adapter])

_SHORTHANDS = {"none": [], "both": ["moments", "classes"]}
_registered: dict[str, type[Adapter]] = {}


def register_adapter(adapter: AdapterClass) -> AdapterClass:
    """A class decorator that makes an adapter known by its name."""
    _registered[adapter.name] = adapter
    return adapter


def adapters_named(recipe: str) -> list[Adapter]:
    """The adapters that a value of the setting `calibrate` stands for, in the order in which they run."""
    return [_registered[name]() for name in _SHORTHANDS.get(recipe, [recipe])]


@torch.no_grad()
def apply_adapters(
    adapters: Sequence[Adapter],
    network: nn.Module,
    support: Support,
    reference: Reference,
) -> nn.Module:
    """A copy of `network` that each adapter in turn has fitted to `support`. `network` is left as it is."""
    adapted = sharing_copy(network)
    for adapter in adapters:
        if not adapter.unshares_layers:
            adapted = copy.deepcopy(adapted)
        adapted = adapter.fit(adapted, support, reference)
    return adapted
