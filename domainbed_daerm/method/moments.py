"""Matching a new domain's early moments to the training domains' (after AdaBN, Li et al. 2016; Schneider et al. 2020).

Early layers hold style and late ones hold classes, so matching them all would collapse when the class mix differs.
"""

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

_SHARE, _PRIOR_INPUTS = 0.5, 4  # of the way to the new domain's moments; and less with about this few inputs
Moments = Tensor  # (2, channels): the mean and the deviation of a norm's input


def early_norms(network: nn.Module) -> list[Any]:
    """The first half of its batch norms: in a ResNet, those up to stage 2."""
    norms = [layer for layer in network.modules() if isinstance(layer, _BatchNorm) and layer.running_mean is not None]
    return [norm for norm in norms[: (len(norms) + 1) // 2] if norm.affine]


def measure(network: nn.Module, batches: Iterable[Tensor]) -> Moments:
    """Of all early norms, side by side."""
    return torch.cat([tally.moments() for tally in _tally(network, batches, lambda *_: None)], 1)


def match(network: nn.Module, batches: Iterable[Tensor], reference: Moments) -> None:
    """Change each early norm as if its input x were m₀ + (x - m)·s₀/s, with m and s halfway to those of `batches`.

    A norm's input depends on the norms before it. So each is set from the batches so far as the next one reaches it,
    which takes one pass and the memory of one batch.
    """
    norms = early_norms(network)
    references = reference.split([norm.num_features for norm in norms], 1)
    originals = [(norm.weight.clone(), norm.running_mean.clone()) for norm in norms]

    def move(number: int, tally: _Tally) -> None:
        (weight, centre), known = originals[number], references[number]
        mean, deviation = known.lerp(tally.moments(), _SHARE * tally.inputs / (tally.inputs + _PRIOR_INPUTS))
        scale = torch.where(known[1] > 0, known[1] / deviation, torch.ones_like(mean))
        norms[number].weight.copy_(weight * scale)
        norms[number].running_mean.copy_(mean + (centre - known[0]) / scale)

    _tally(network, batches, move)


class _Tally:
    def __init__(self) -> None:
        self.inputs, self.sums = 0, torch.zeros((), dtype=torch.float64)

    def add(self, x: Tensor) -> None:
        variance, mean = torch.var_mean(x.float(), [0, *range(2, x.dim())], unbiased=False)
        self.sums = self.sums + len(x) * torch.stack([mean.double(), variance + mean.double().square()])
        self.inputs += len(x)

    def moments(self) -> Moments:
        mean, square = self.sums / self.inputs
        return torch.stack([mean, (square - mean.square()).clamp(min=0).sqrt()]).float()


class _FarEnough(Exception):
    """Ends a forward pass at the last early norm."""


def _tally(network: nn.Module, batches: Iterable[Tensor], then: Callable[[int, _Tally], None]) -> list[_Tally]:
    norms = early_norms(network)
    tallies = [_Tally() for _ in norms]

    def hook(number: int, _: nn.Module, inputs: tuple[Tensor]) -> None:
        tallies[number].add(inputs[0])
        then(number, tallies[number])
        if len({tally.inputs for tally in tallies}) == 1:
            raise _FarEnough

    with ExitStack() as hooks:
        for number, norm in enumerate(norms):
            hooks.enter_context(norm.register_forward_pre_hook(functools.partial(hook, number)))
        for x in batches:
            with suppress(_FarEnough):
                network(x)
    return tallies
