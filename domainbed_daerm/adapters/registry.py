"""The names that the setting `calibrate` takes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch import nn

from ..core.errors import DaermError, choices_hint
from ..core.extensions import IMPORT_VARIABLE, import_extensions
from ..data.feeding.support import Support
from .base import Adapter, Reference
from .layers import independent_copy

AdapterClass = TypeVar("AdapterClass", bound=type[Adapter])

_SHORTHANDS = {"none": [], "both": ["moments", "classes"], "auto": ["moments", "classes"]}
_CORRECTIONS = {"offset": "offset", "moments": "moments", "classes": "classes", "safe_classes": "classes"}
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
    taken = [*_SHORTHANDS, *_CORRECTIONS]
    if not isinstance(name, str) or not re.fullmatch(r"\w+", name) or name in taken:
        raise DaermError(
            f"The adapter {adapter.__name__} needs a `name` of its own, made of letters, digits and underscores. "
            f"It cannot be one of {', '.join(taken)}."
        )
    namesake = _registered.get(name, adapter)
    if namesake.__module__ != adapter.__module__:  # the same module may be reloaded
        raise DaermError(f"{namesake.__module__} already has an adapter {name!r}. Give yours another name.")
    _registered[name] = adapter
    return adapter


@dataclass(frozen=True)
class Steps:
    """What a value of the setting `calibrate` stands for.

    Attributes
    ----------
    offset, moments, classes : bool
        Which of the `Calibrator`'s own corrections are on.
    before, after : list of Adapter
        The adapters that are named before `classes`, and after it.
    """

    offset: bool
    moments: bool
    classes: bool
    before: list[Adapter]
    after: list[Adapter]


def steps_named(calibrate: str) -> Steps:
    """Read a value of the setting `calibrate`.

    Parameters
    ----------
    calibrate : str
        `none`, `both`, `auto`, or names joined by `+`. Anything else raises a DaermError.
    """
    names = _SHORTHANDS[calibrate] if calibrate in _SHORTHANDS else [name.strip() for name in calibrate.split("+")]
    import_extensions()
    joinable = [*_CORRECTIONS, *_registered]
    for name in names:
        if name in _SHORTHANDS:
            raise DaermError(f"In calibrate={calibrate!r}, {name!r} must stand alone. Join only {', '.join(joinable)}.")
        if name not in joinable:
            raise DaermError(
                f"Unknown adapter {name!r} in `calibrate`. {choices_hint(name.lower(), [*_SHORTHANDS, *joinable])} "
                f"Join several with +. If a module of yours registers it, name that module in {IMPORT_VARIABLE}."
            )
    corrections = [_CORRECTIONS.get(name) for name in names]
    cut = corrections.index("classes") if "classes" in corrections else len(names)
    return Steps(
        offset="offset" in corrections,
        moments="moments" in corrections,
        classes="classes" in corrections,
        before=[_registered[name]() for name in names[:cut] if name in _registered],
        after=[_registered[name]() for name in names[cut:] if name in _registered],
    )


def apply_adapters(
    adapters: Sequence[Adapter],
    network: nn.Module,
    support: Support,
    reference: Reference,
) -> nn.Module:
    """`network` after each adapter in turn has fitted it to `support`. It must be a `sharing_copy`."""
    for adapter in adapters:
        if not adapter.unshares_layers:
            network = independent_copy(network)
        network = adapter.fit(network, support, reference)
    return network
