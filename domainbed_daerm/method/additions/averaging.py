"""Predicting with a running mean of the weights (`weight_average`)."""

import copy

import torch
from torch import nn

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
        for mean, current in zip(self.network.parameters(), trained.parameters()):
            mean.lerp_(current, rate)
        for mean_buffer, buffer in zip(self.network.buffers(), trained.buffers()):
            if buffer.is_floating_point():
                mean_buffer.lerp_(buffer, rate)
            else:
                mean_buffer.copy_(buffer)
