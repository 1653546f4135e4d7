"""Blocks in which a network can make extra passes that leave no trace in the job."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...core.seeding import seeded

_GENERATOR_TYPES = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


@contextmanager
def keeping_buffers(network: nn.Module) -> Iterator[None]:
    """Afterwards the buffers, such as the batch norms' statistics, are as they were."""
    kept = [(buffer, buffer.clone()) for buffer in network.buffers()]
    try:
        yield
    finally:
        for buffer, value in kept:
            buffer.data.copy_(value)  # through `data`, so that autograd sees no change


@contextmanager
def in_modes(modes: Mapping[nn.Module, bool]) -> Iterator[None]:
    """Within this block, each layer's `training` is as given."""
    before = {layer: layer.training for layer in modes}
    try:
        for layer, training in modes.items():
            layer.training = training
        yield
    finally:
        for layer, training in before.items():
            layer.training = training


@contextmanager
def standing_in(network: nn.Module, parameters: list[Tensor], stand_ins: list[Tensor]) -> Iterator[None]:
    """Within this block, the network uses each stand-in in the place of its parameter."""
    by_id: dict[int, Any] = dict(zip(map(id, parameters), stand_ins))
    originals = {layer: dict(layer._parameters) for layer in network.modules()}
    try:
        for layer, own in originals.items():
            for name, parameter in own.items():
                layer._parameters[name] = by_id.get(id(parameter), parameter)
        yield
    finally:
        for layer, own in originals.items():
            layer._parameters.update(own)


@contextmanager
def refusing_randomness(network: nn.Module, device: torch.device) -> Iterator[None]:
    """Raise if the network draws random numbers in this block. The job's generators stay where they were.

    A replay would repeat for ever the branch that a draw on the host once chose. Draws on the GPU would be new in
    each replay, but a recomputation could not repeat them.
    """
    for layer in network.modules():
        if any(isinstance(member, _GENERATOR_TYPES) for member in vars(layer).values()):
            raise RuntimeError("it has a generator of random numbers of its own")
    with seeded(0, device):
        before = _random_states(device)
        yield
        if _random_states(device) != before:
            raise RuntimeError("it draws random numbers")


def _random_states(device: torch.device) -> list[object]:
    _, numpy_key, *numpy_rest = np.random.get_state()
    states: list[object] = [random.getstate(), list(numpy_key), numpy_rest, torch.get_rng_state().tolist()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device).tolist())
    return states
