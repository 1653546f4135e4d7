"""Making the early batch norms see a new domain as if it had the training domains' moments.

Early layers respond to style and late ones to classes. Matching the late ones too would erase a real difference in the
class mix, so only the first half is matched. After AdaBN (Li et al., 2016) and Schneider et al. (2020).
"""

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .layers import unshare

_SHARE = 0.5  # of the way from the training domains' moments to the support's
_PRIOR_INPUTS = 4  # a support of this size goes only half as far


def early_norms(network: nn.Module) -> list[Any]:
    """The first half of the network's batch norms. In a ResNet, those are the ones up to stage 2."""
    norms = [layer for layer in network.modules() if isinstance(layer, _BatchNorm) and layer.running_mean is not None]
    first_half = norms[: (len(norms) + 1) // 2]
    return [norm for norm in first_half if norm.affine]


def measure(network: nn.Module, batches: Iterable[Tensor]) -> Tensor:
    """The mean and deviation of the inputs of all early norms, side by side, in the shape (2, channels)."""
    tallies = _tally_inputs(network, batches, before_each_norm=lambda number, tally: None)
    return torch.cat([tally.moments() for tally in tallies], 1)


def match(network: nn.Module, batches: Iterable[Tensor], training_moments: Tensor) -> None:
    """Change each early norm so that it acts on m₀ + (x - m) · s₀ / s in place of its input x.

    m₀ and s₀ are the training domains' mean and deviation, and m and s lie halfway from those to the batches' own.
    A norm's input depends on the norms before it. So each norm is set from the batches so far, at the moment when the
    next batch reaches it. That takes one pass, and the memory of one batch.
    """
    norms = early_norms(network)
    moments_by_norm = training_moments.split([norm.num_features for norm in norms], 1)
    trained_weights = [norm.weight for norm in norms]
    trained_means = [norm.running_mean for norm in norms]
    for norm in norms:
        unshare(norm)

    def set_norm(number: int, tally: _Tally) -> None:
        training_mean, training_deviation = moments_by_norm[number]
        share = _SHARE * tally.inputs / (tally.inputs + _PRIOR_INPUTS)
        mean, deviation = moments_by_norm[number].lerp(tally.moments(), share)
        # A channel that never varied in training keeps its scale.
        scale = torch.where(training_deviation > 0, training_deviation / deviation, torch.ones_like(mean))
        norms[number].weight.copy_(trained_weights[number] * scale)
        norms[number].running_mean.copy_(mean + (trained_means[number] - training_mean) / scale)

    _tally_inputs(network, batches, before_each_norm=set_norm)


class _Tally:
    """The running mean and deviation of each channel of one norm's inputs."""

    def __init__(self) -> None:
        self.inputs = 0
        self.mean = torch.zeros(())
        self.variance = torch.zeros(())

    def add(self, x: Tensor) -> None:
        """The moments are merged as by Chan et al. (1979). Sums of squares would need float64, which MPS lacks."""
        all_but_channels = [0, *range(2, x.dim())]
        variance, mean = torch.var_mean(x.float(), all_but_channels, unbiased=False)
        self.inputs += len(x)
        share = len(x) / self.inputs
        gap = mean - self.mean
        self.variance = (1 - share) * self.variance + share * variance + share * (1 - share) * gap.square()
        self.mean = self.mean + share * gap

    def moments(self) -> Tensor:
        return torch.stack([self.mean, self.variance.sqrt()])


class _PassedAllEarlyNorms(Exception):
    """Ends a forward pass, since the later layers are not needed."""


def _tally_inputs(
    network: nn.Module,
    batches: Iterable[Tensor],
    before_each_norm: Callable[[int, _Tally], None],
) -> list[_Tally]:
    norms = early_norms(network)
    tallies = [_Tally() for _ in norms]

    def on_reaching(number: int, norm: nn.Module, inputs: tuple[Tensor]) -> None:
        tallies[number].add(inputs[0])
        before_each_norm(number, tallies[number])
        if all(tally.inputs == tallies[0].inputs for tally in tallies):
            raise _PassedAllEarlyNorms

    with ExitStack() as hooks:
        for number, norm in enumerate(norms):
            hooks.enter_context(norm.register_forward_pre_hook(functools.partial(on_reaching, number)))
        for x in batches:
            # In full precision, so that a stored model finds the moments that training found.
            with suppress(_PassedAllEarlyNorms), torch.autocast(x.device.type, enabled=False):
                network(x)
    return tallies
