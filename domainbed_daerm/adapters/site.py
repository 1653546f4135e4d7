"""Fitting any network to a site with care: the support is screened, and `class_mix` is honoured."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ..core.errors import warn
from ..data.feeding.support import Support
from .base import Adapter, Reference
from .classes import ClassStep
from .coverage import Coverage
from .layers import sharing_copy
from .offset import OffsetStep
from .registry import apply_adapters
from .screening import Screened


@torch.no_grad()
def fit_to_site(
    adapters: Sequence[Adapter],
    network: nn.Module,
    support: Support,
    reference: Reference,
    class_mix: str = "support",
) -> nn.Module:
    """A copy of `network`, fitted to the site. An algorithm with prototypes does this in `Calibration`.

    Parameters
    ----------
    adapters : sequence of Adapter
    network : torch.nn.Module
        Maps a batch of inputs to logits.
    support : Support
        It must bear being read more than once.
    reference : Reference
    class_mix : str
        The setting of this name.
    """
    support = screened(support, reference.input_size)
    if class_mix == "training":
        adapters = for_training_mix(adapters, sharing_copy(network), support, reference)
    return apply_adapters(adapters, network, support, reference)


def screened(support: Support, input_size: float | None) -> Support:
    """The support without junk and copies. A training domain's stays whole, since the network learnt from all of it."""
    if support.position is not None or isinstance(support, Screened):
        return support
    kept = Screened(support, input_size)
    if kept.junk:
        warn(
            f"Of one domain's inputs to adapt to, {len(kept.junk)} look like junk, such as a code for a missing value "
            "or a blank picture, and were left out. `daerm predict` names them."
        )
    return kept


def for_training_mix(
    adapters: Sequence[Adapter],
    predict: Callable[[Tensor], Tensor],
    support: Support,
    reference: Reference,
) -> list[Adapter]:
    """The adapters for a site whose inputs will have the training mix of classes, whatever the support has.

    The class step then learns no mix. It and the offset step also fade as the support lacks classes, since they would
    move the classes that it has at the cost of the others.
    """
    assert reference.class_mix is not None
    likeness = Coverage.of(predict, support, reference.class_mix).likeness
    faded: list[Adapter] = []
    for adapter in adapters:
        if isinstance(adapter, ClassStep):
            faded.append(dataclasses.replace(adapter, strength=likeness * adapter.strength, learns_mix=False))
        elif isinstance(adapter, OffsetStep):
            faded.append(dataclasses.replace(adapter, strength=likeness * adapter.strength))
        else:
            faded.append(adapter)
    return faded
