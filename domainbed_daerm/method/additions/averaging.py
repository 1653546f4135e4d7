"""Predicting with a running mean of the weights (`weight_average`)."""

import copy
from collections import defaultdict

import torch
from torch import Tensor, nn

from ...networks.classifiers import Classifier


class WeightAverage(nn.Module):
    """Polynomial-decay averaging (Shamir and Zhang, 2013).

    Parameters
    ----------
    network : Classifier
        The network that is trained. The attribute of this name is a copy, which holds the mean.
    power : int
        The weights of step t count in proportion to about t to this power. With 0, all steps count alike.
    """

    def __init__(self, network: Classifier, power: int) -> None:
        super().__init__()
        self.power = power
        self.network = copy.deepcopy(network).requires_grad_(False)
        self.network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.no_grad()
    def update(self, trained: nn.Module, step: int) -> None:
        """Take in the weights that `trained` has after this step."""
        rate = (self.power + 1) / (step + self.power + 1)
        means = [*self.network.parameters(), *self.network.buffers()]
        currents = [*trained.parameters(), *trained.buffers()]
        pairs_by_type = defaultdict(list)
        for mean, current in zip(means, currents):
            pairs_by_type[mean.dtype].append((mean, current))
        for pairs in pairs_by_type.values():
            own_means, own_currents = zip(*pairs)
            _move_towards(own_means, own_currents, rate)


def _move_towards(means: tuple[Tensor, ...], currents: tuple[Tensor, ...], rate: float) -> None:
    """Tensors of one type move together, in a few launches. Integers, such as a batch norm's count, are copied."""
    are_counts = not means[0].is_floating_point()
    if not hasattr(torch, "_foreach_copy_"):  # before torch 2.1
        for mean, current in zip(means, currents):
            mean.copy_(current if are_counts else mean.lerp(current, rate))
    elif are_counts:
        torch._foreach_copy_(means, currents)
    else:
        torch._foreach_lerp_(means, currents, rate)
