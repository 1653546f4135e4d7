"""The test-time baselines: T3A, AdaBN and Tent."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize
from torch.nn.modules.batchnorm import _BatchNorm

from ..core.errors import DaermError
from ..data.feed import Support
from .base import Adapter, Reference, register_adapter
from .layers import LastLayer, unshare

# How unsure a network is of each input, which T3A and Tent both go by.


def entropy(logits: Tensor) -> Tensor:
    """H = -Σ_c p_c log p_c for each row of logits."""
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


# T3A (Iwasawa and Matsuo, 2021), a test-time baseline: classify by the mean direction of each class's features.


@register_adapter
class T3A(Adapter):
    """Replaces the last linear layer with one template for each class.

    The paper updates the templates as test batches arrive. Here they come from the support, and then stay fixed.
    """

    name = "t3a"
    unshares_layers = True
    kept = 100  # the paper's M: a class's template comes from at most this many of its surest inputs

    def fit(self, network: nn.Module, support: Support, reference: Reference) -> nn.Module:
        """See `Adapter.fit`."""
        last = LastLayer.of(network, support)
        weight, bias = last.matrix[:, :-1], last.matrix[:, -1]
        with torch.autocast("cpu", enabled=False):
            # The rows of the trained weights count as inputs too, so that a class which the support lacks has one.
            features = torch.cat([weight, last.features])
            templates = self._templates(features, linear(features, weight, bias))
        return last.replaced_by(torch.column_stack([templates, torch.zeros_like(bias)]))

    def _templates(self, features: Tensor, logits: Tensor) -> Tensor:
        """Rows of unit length, in the shape (classes, width)."""
        surest_first = entropy(logits).argsort()
        directions = normalize(features)[surest_first]
        predicted = logits.argmax(1)[surest_first]
        sums = [directions[predicted == label][: self.kept].sum(0) for label in range(logits.shape[1])]
        return normalize(torch.stack(sums))


# AdaBN (Li et al., 2016), a test-time baseline: every batch norm takes the statistics of the new domain.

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


# Tent (Wang et al., 2021), a test-time baseline: lower the predictions' entropy through the normalisation layers.

_NORMS = (_BatchNorm, nn.GroupNorm, nn.LayerNorm)
_TENT_BATCH = 64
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
            for x in even_batches(support, _TENT_BATCH):
                optimizer.zero_grad()
                entropy(network(x).float()).mean().backward()
                optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        network.requires_grad_(False)

        if batch_norms(network):
            take_statistics(network, support)
        return network
