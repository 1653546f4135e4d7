"""Noticing that a network is no longer the one that was recorded.

A replay runs no Python, and reads the weights from fixed addresses. This check comes before every replay, while
the GPU waits. So it goes through flat lists, since torch's own `modules()` and `parameters()` take ten times as long.
"""

import operator

from torch import Tensor, nn


def is_hooked(layer: nn.Module) -> bool:
    """Whether a call of it runs more than its class's `forward`."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or "forward" in vars(layer))


class Snapshot:
    """A network's layers and tensors, and where those lie in memory."""

    def __init__(self, network: nn.Module) -> None:
        # Without the network itself, which holds this object and must be freed as soon as it is dropped.
        self.layers = list(network.modules())[1:]
        self.parameters: list[Tensor] = list(network.parameters())
        self._members = self._members_of(network)
        self._tensors = [member for member in self._members if isinstance(member, Tensor)]
        self._places = self._current_places()

    def matches(self, network: nn.Module) -> bool:
        """Whether no layer or tensor has been added, removed, replaced or moved since."""
        members = self._members_of(network)
        if len(members) != len(self._members) or not all(map(operator.is_, members, self._members)):
            return False
        return self._current_places() == self._places

    def _members_of(self, network: nn.Module) -> list[nn.Module | Tensor | None]:
        members: list[nn.Module | Tensor | None] = []
        for layer in (network, *self.layers):
            if layer._modules:
                members += layer._modules.values()
            if layer._parameters:
                members += layer._parameters.values()
            if layer._buffers:
                members += layer._buffers.values()
        return members

    def _current_places(self) -> list[tuple[int, tuple[int, ...]]]:
        return [(tensor.data_ptr(), tensor.stride()) for tensor in self._tensors]
