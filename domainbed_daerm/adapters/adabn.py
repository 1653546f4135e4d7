"""AdaBN (Li et al., 2016), a test-time baseline: every batch norm takes the statistics of the new domain."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..core.errors import DaermError
from ..data.feeding.support import Support
from .base import Adapter, Reference
from .layers import unshare
from .registry import register_adapter

_BATCH = 128


@register_adapter
class AdaBN(Adapter):
    """Replaces the running statistics of all batch norms with the support's."""

    name = "adabn"
    unshares_layers = True

    def fit(self, network: nn.Module, support: Support, reference: Reference) -> nn.Module:
        """See `Adapter.fit`."""
        if not batch_norms(network):
            raise DaermError("adabn needs a network with batch norms, and this one has none. Choose another adapter.")
        take_statistics(network, support)
        return network


def batch_norms(network: nn.Module) -> list[Any]:
    """The network's batch norms that keep running statistics."""
    return [layer for layer in network.modules() if isinstance(layer, _BatchNorm) and layer.running_mean is not None]


def take_statistics(network: nn.Module, support: Support) -> None:
    """Set each batch norm's statistics to their mean over the support's batches."""
    norms = batch_norms(network)
    for norm in norms:
        unshare(norm)
        norm.reset_running_stats()
        norm.momentum = None  # which asks torch for a plain mean
    with batch_statistics(norms):
        for x in even_batches(support, _BATCH):
            network(x)


@contextmanager
def batch_statistics(norms: Sequence[nn.Module]) -> Iterator[None]:
    """Within this block, the norms use and record each batch's own statistics. Dropout stays off."""

    def turn_on(norm: nn.Module, inputs: object) -> None:
        norm.training = True

    with ExitStack() as hooks:
        # This is done at each call, since the network's own forward may call eval() first.
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(turn_on))
        yield
    for norm in norms:
        norm.training = False


def even_batches(support: Support, most_rows: int) -> Sequence[Tensor]:
    """The support in batches of about equal size, since the statistics of a short last one would be noise."""
    x = torch.cat(list(support))
    if len(x) < 2:
        raise DaermError("adabn and tent take statistics of the support, which needs two inputs or more. Give more.")
    return x.tensor_split(math.ceil(len(x) / most_rows))
