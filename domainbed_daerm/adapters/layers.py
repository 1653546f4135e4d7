"""Finding and copying the layers that adapters change, in a network of any architecture."""

import copy
import itertools
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..core.errors import DaermError
from ..data.feeding.support import Support
from ..networks.fast.forward import release_recordings


def sharing_copy(network: nn.Module) -> nn.Module:
    """A copy in eval mode, with layers of its own but the very same weights, so that each domain can have one."""
    tensors = itertools.chain(network.parameters(), network.buffers())
    already_copied = {id(tensor): tensor for tensor in tensors}
    shared = copy.deepcopy(network, already_copied)
    # The copy lives too briefly to repay the capture of a CUDA graph.
    release_recordings(shared, for_good=True)
    shared.eval()
    return shared


def unshare(layer: nn.Module) -> None:
    """Give one layer of a sharing copy its own weights, so that changing them leaves the trained network alone."""
    for name, parameter in list(layer.named_parameters(recurse=False)):
        setattr(layer, name, nn.Parameter(parameter.detach().clone(), parameter.requires_grad))
    for name, buffer in list(layer.named_buffers(recurse=False)):
        setattr(layer, name, buffer.clone())


@dataclass(frozen=True)
class LastLayer:
    """The linear layer that gives a network's logits, with its inputs and outputs on a support."""

    layer: nn.Linear
    features: Tensor  # (inputs, width)
    logits: Tensor  # (inputs, classes)

    @classmethod
    def of(cls, network: nn.Module, support: Support) -> "LastLayer":
        """Run the network on the support, and see which layer its logits come from."""
        latest: dict[str, LastLayer] = {}

        def note_call(layer: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> None:
            latest["call"] = cls(layer, inputs[0], output)

        calls = []
        with ExitStack() as hooks:
            for layer in network.modules():
                # A subclass with a forward of its own, such as a cosine head, is not linear in its weights.
                if type(layer).forward is nn.Linear.forward:
                    hooks.enter_context(layer.register_forward_hook(note_call))
            for x in support:
                logits = network(x)
                call = latest.pop("call", None)
                if call is None or not _are_same(call.logits, logits):
                    raise DaermError(
                        "This adapter needs a network whose logits are the output of a torch.nn.Linear, and these are "
                        "not. Remove what follows the last linear layer, such as a softmax, or set `calibrate` to none."
                    )
                calls.append(call)
        features = torch.cat([call.features for call in calls])
        logits = torch.cat([call.logits for call in calls])
        return cls(calls[0].layer, features, logits)

    def add(self, weight: Tensor, bias: Tensor) -> None:
        """Add the function `features @ weight.T + bias` to the logits, by changing the layer."""
        unshare(self.layer)
        if self.layer.bias is None:
            self.layer.bias = nn.Parameter(self.layer.weight.new_zeros(self.layer.out_features))
        self.layer.weight.add_(weight.to(self.layer.weight))
        self.layer.bias.add_(bias.to(self.layer.bias))

    def scale(self, factor: float) -> None:
        """Multiply the logits by `factor`, by changing the layer."""
        unshare(self.layer)
        for parameter in self.layer.parameters(recurse=False):
            parameter.mul_(factor)


def _are_same(output: Tensor, logits: Tensor) -> bool:
    if output is logits:
        return True
    return output.shape == logits.shape and torch.allclose(output.to(logits), logits, equal_nan=True)
