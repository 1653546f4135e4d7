"""The adapters by name, and the function that applies several in turn."""

import copy
import re
from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import nn

from ..core.devices import device_of
from ..core.errors import DaermError, choices_hint
from ..core.extensions import IMPORT_VARIABLE, import_extensions
from ..core.seeding import seeded
from ..data.feeding.support import Support
from .base import Adapter, Reference
from .layers import sharing_copy

AdapterClass = TypeVar("AdapterClass", bound=type[Adapter])

_SHORTHANDS = {"none": [], "both": ["moments", "classes"], "auto": ["moments", "safe_classes"]}
_registered: dict[str, type[Adapter]] = {}


def register_adapter(adapter: AdapterClass) -> AdapterClass:
    """A class decorator that lets the setting `calibrate` name an adapter.

    Parameters
    ----------
    adapter : type
        A subclass of `Adapter`, with a `name` of letters, digits and underscores.

    Returns
    -------
    type
        The same class.

    Examples
    --------
    >>> import torch
    >>> from domainbed_daerm import ERM, Adapter, register_adapter
    >>> @register_adapter
    ... class Undecided(Adapter):
    ...     name = "undecided"
    ...
    ...     def fit(self, network, support, reference):
    ...         return torch.nn.Sequential(network, torch.nn.Threshold(float("inf"), 0.0))
    >>> ERM((4,), 2, 1, {"calibrate": "classes+undecided"}).predict(torch.randn(1, 4)).tolist()
    [[0.0, 0.0]]
    """
    if not isinstance(adapter, type) or not issubclass(adapter, Adapter):
        raise DaermError(f"{adapter!r} cannot be registered as an adapter. Derive it from Adapter.")
    name = vars(adapter).get("name")
    if not isinstance(name, str) or not re.fullmatch(r"\w+", name) or name in _SHORTHANDS:
        raise DaermError(
            f"The adapter {adapter.__name__} needs a `name` of its own, made of letters, digits and underscores. "
            f"It cannot be one of {', '.join(_SHORTHANDS)}."
        )
    namesake = _registered.get(name, adapter)
    if namesake.__module__ != adapter.__module__:  # the same module may be reloaded
        raise DaermError(f"{namesake.__module__} already has an adapter {name!r}. Give yours another name.")
    _registered[name] = adapter
    return adapter


def adapters_named(recipe: str) -> list[Adapter]:
    """The adapters that a value of the setting `calibrate` stands for, in the order in which they run.

    Parameters
    ----------
    recipe : str
        `none`, `both`, `auto`, or names of adapters joined by `+`. Anything else raises a DaermError. For `auto`
        these are the steps that run where nothing could be chosen.
    """
    names = _SHORTHANDS[recipe] if recipe in _SHORTHANDS else [name.strip() for name in recipe.split("+")]
    import_extensions()
    for name in names:
        if name in _SHORTHANDS:
            raise DaermError(f"In calibrate={recipe!r}, {name!r} must stand alone. Join only {', '.join(_registered)}.")
        if name not in _registered:
            raise DaermError(
                f"Unknown adapter {name!r} in `calibrate`. {choices_hint(name.lower(), [*_SHORTHANDS, *_registered])} "
                f"Join several with +. If a module of yours registers it, name that module in {IMPORT_VARIABLE}."
            )
    return [_registered[name]() for name in names]


@torch.no_grad()
def apply_adapters(
    adapters: Sequence[Adapter],
    network: nn.Module,
    support: Support,
    reference: Reference,
) -> nn.Module:
    """A copy of `network` that each adapter in turn has fitted to `support`. `network` is left as it is."""
    adapted = sharing_copy(network)
    # An adapter may draw random numbers, if only to build a layer. That must not change the training around it.
    with seeded(0, device_of(network)):
        for adapter in adapters:
            if not adapter.unshares_layers:
                adapted = copy.deepcopy(adapted)
            adapted = adapter.fit(adapted, support, reference)
    return adapted
