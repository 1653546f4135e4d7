"""What an adapter is, and the registry from which `calibrate` names them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

from torch import Tensor, nn

from ..core.errors import DaermError, choices_hint
from ..core.extensions import IMPORT_VARIABLE, import_extensions
from ..data.feed import Support
from .layers import independent_copy

# What an adapter is, and what it may know of the training domains.


@dataclass(frozen=True)
class Reference:
    """Statistics of the training domains. One that was not measured is None.

    Attributes
    ----------
    class_mix : Tensor of shape (classes,)
        The share of each class in training.
    moments : Tensor of shape (2, channels)
        The mean and the standard deviation of the inputs of the early batch norms.
    column_moments : Tensor of shape (3, columns)
        For vectors, each column's mean, its variance within a domain, and the variance of the domains' means.
    class_means : Tensor of shape (classes, columns)
        For vectors, the mean input of each class, with each training domain's offset taken out.
    offset_noise : float
        The variance of a vector within its class and domain, over the variance of the domains' offsets.
    """

    class_mix: Tensor | None = None
    moments: Tensor | None = None
    column_moments: Tensor | None = None
    class_means: Tensor | None = None
    offset_noise: float | None = None


class Adapter:
    """A step that fits a trained network to the unlabelled inputs of one domain. It knows no algorithm.

    A subclass has a `name`, overrides `fit`, and is built without arguments. `register_adapter` makes it known.

    Examples
    --------
    >>> import torch
    >>> from domainbed_daerm import Adapter
    >>> class Centring(Adapter):
    ...     name = "centring"
    ...
    ...     def fit(self, network, support, reference):
    ...         network.bias -= torch.cat([network(x) for x in support]).mean(0)
    ...         return network
    >>> x = torch.randn(50, 4) + 3
    >>> with torch.no_grad():
    ...     adapted = Centring().fit(torch.nn.Linear(4, 2), [x], reference=None)
    >>> bool(adapted(x).mean(0).abs().max() < 1e-5)
    True
    """

    name: ClassVar[str]
    # True promises that `fit` calls `unshare` on each layer before it changes that layer. It then gets a copy that
    # shares its weights with the trained network, which costs almost no time or memory.
    unshares_layers: ClassVar[bool] = False

    def fit(self, network: nn.Module, support: Support, reference: Reference) -> nn.Module:
        """Adapt `network` to the domain that `support` comes from.

        Parameters
        ----------
        network : torch.nn.Module
            Maps a batch of inputs to logits. It is a copy in eval mode, so the adapter may change it.
        support : Support
            Yields the unlabelled inputs in batches on the network's device, as often as it is iterated.
        reference : Reference
            Statistics of the training domains.

        Returns
        -------
        torch.nn.Module
            Maps a batch of inputs to logits. It may be `network` itself.
        """
        raise NotImplementedError


# The names that the setting `calibrate` takes.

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
