"""Tent (Wang et al., 2021), a test-time baseline: lower the predictions' entropy through the normalisation layers."""

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..core.errors import DaermError
from ..data.feeding.support import Support
from .adabn import batch_norms, batch_statistics, even_batches, take_statistics
from .base import Adapter, Reference
from .entropy import entropy
from .registry import register_adapter

_NORMS = (_BatchNorm, nn.GroupNorm, nn.LayerNorm)
_BATCH = 64
_MOMENTUM = 0.9


@register_adapter
class Tent(Adapter):
    """One pass of SGD over the support, on the scales and shifts of the batch, group and layer norms.

    The paper goes on using each test batch's statistics. Here the batch norms keep the support's, so that a
    prediction does not depend on the other inputs that are scored.
    """

    name = "tent"
    lr = 2.5e-4  # with the optimiser and the batch size, the paper's choice for ImageNet

    def fit(self, network: nn.Module, support: Support, reference: Reference) -> nn.Module:
        """See `Adapter.fit`."""
        norms = [layer for layer in network.modules() if isinstance(layer, _NORMS)]
        trained = [parameter for norm in norms for parameter in norm.parameters(recurse=False)]
        if not trained:
            raise DaermError(
                "tent needs a network with batch, group or layer norms, and this one has none. Choose another adapter."
            )
        network.requires_grad_(False)
        for parameter in trained:
            parameter.requires_grad_()

        optimizer = torch.optim.SGD(trained, self.lr, momentum=_MOMENTUM)
        with torch.enable_grad(), batch_statistics(batch_norms(network)):
            for x in even_batches(support, _BATCH):
                optimizer.zero_grad()
                entropy(network(x).float()).mean().backward()
                optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        network.requires_grad_(False)

        if batch_norms(network):
            take_statistics(network, support)
        return network
