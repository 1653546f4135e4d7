"""Polynomial-decay averaging (Shamir and Zhang, 2013): step t counts as t to the power `average_power`."""

import torch
from torch import nn


@torch.no_grad()
def update_average(average: nn.Module, network: nn.Module, step: int, power: int) -> None:
    if step == 0:
        average.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    rate = (power + 1) / (step + power + 1)
    for mean, current in zip(average.parameters(), network.parameters()):
        mean.lerp_(current, rate)
    for mean_buffer, buffer in zip(average.buffers(), network.buffers()):
        mean_buffer.copy_(mean_buffer.lerp(buffer, rate) if buffer.is_floating_point() else buffer)
