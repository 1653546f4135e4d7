"""Finding and copying the layers that adapters change, in a network of any architecture."""

import copy
import itertools
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..core.errors import DaermError
from ..networks.fast import release_recordings


def sharing_copy(network: nn.Module) -> nn.Module:
    """A copy in eval mode, with layers of its own but the very same weights, so that each domain can have one."""
    tensors = itertools.chain(network.parameters(), network.buffers())
    already_copied = {id(tensor): tensor for tensor in tensors}
    shared = copy.deepcopy(network, already_copied | _computed_weights(network))
    # The copy lives too briefly to repay the capture of a CUDA graph.
    release_recordings(shared, for_good=True)
    shared.eval()
    return shared


def independent_copy(network: nn.Module) -> nn.Module:
    """A copy with weights of its own."""
    return copy.deepcopy(network, _computed_weights(network))


def _computed_weights(network: nn.Module) -> dict[int, Tensor]:
    """Stand-ins for the weights that the older form of weight_norm computes, and that torch refuses to copy."""
    attributes = (value for layer in network.modules() for value in vars(layer).values())
    return {id(value): value.detach() for value in attributes if isinstance(value, Tensor) and not value.is_leaf}


def unshare(layer: nn.Module) -> None:
    """Give one layer of a sharing copy its own weights, so that changing them leaves the trained network alone."""
    for name, parameter in list(layer.named_parameters(recurse=False)):
        setattr(layer, name, nn.Parameter(parameter.detach().clone(), parameter.requires_grad))
    for name, buffer in list(layer.named_buffers(recurse=False)):
        setattr(layer, name, buffer.clone())


class NoLastLayer(DaermError):
    """The network's logits are not the output of a linear layer."""


@dataclass(frozen=True)
class LastLayer:
    """The linear layer that gives a network's logits, with its inputs and outputs on some batches.

    Attributes
    ----------
    network : torch.nn.Module
    layer : torch.nn.Linear
    features : Tensor of shape (inputs, width)
    logits : Tensor of shape (inputs, classes)
        Both are in float32, and on the CPU. A layer with one output counts as having a first logit that is 0.
    """

    network: nn.Module
    layer: nn.Linear
    features: Tensor
    logits: Tensor

    @classmethod
    def of(cls, network: nn.Module, batches: Iterable[Tensor]) -> "LastLayer":
        """Run the network, and see which layer its logits come from."""
        calls: list[tuple[nn.Linear, Tensor, Tensor]] = []

        def note_call(layer: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> None:
            calls[:] = [(layer, inputs[0], output)]

        features = []
        logits = []
        with ExitStack() as hooks:
            for module in network.modules():
                # A subclass with a forward of its own, such as a cosine head, is not linear in its weights.
                if type(module).forward is nn.Linear.forward:
                    hooks.enter_context(module.register_forward_hook(note_call))
            for x in batches:
                final = network(x)
                if not calls or not _predict_alike(calls[0][2], final):
                    raise NoLastLayer(
                        "This adapter needs a network whose logits are the output of a torch.nn.Linear, and these are "
                        "not. Remove what follows the last linear layer, such as a softmax, or set `calibrate` to none."
                    )
                layer, layer_input, output = calls.pop()
                features.append(layer_input)
                logits.append(two_logits_from_one(output))
        return cls(network, layer, torch.cat(features).float().cpu(), torch.cat(logits).float().cpu())

    @property
    def matrix(self) -> Tensor:
        """The layer's weights and then its bias, in the shape (classes, width + 1)."""
        weight = self.layer.weight.detach()
        bias = weight.new_zeros(len(weight)) if self.layer.bias is None else self.layer.bias.detach()
        return two_logits_from_one(torch.column_stack([weight, bias]).T).T.float().cpu()

    def replaced_by(self, matrix: Tensor) -> nn.Module:
        """The network, which must be a `sharing_copy`, with a plain linear layer of this `matrix` at its end.

        Writing into the old layer would be lost where it computes its weight, as with weight_norm.
        """
        if self.layer.out_features == 1:
            matrix = matrix[1:] - matrix[:1]
        matrix = matrix.to(self.layer.weight)
        # On the meta device, building it draws no random numbers.
        plain = nn.Linear(self.layer.in_features, self.layer.out_features, device="meta").eval()
        is_trainable = any(parameter.requires_grad for parameter in self.layer.parameters())
        plain.weight = nn.Parameter(matrix[:, :-1].clone(), is_trainable)
        plain.bias = nn.Parameter(matrix[:, -1].clone(), is_trainable)
        for parent in list(self.network.modules()):
            for name, child in parent._modules.items():
                if child is self.layer:
                    parent._modules[name] = plain
        return plain if self.network is self.layer else self.network


def two_logits_from_one(logits: Tensor) -> Tensor:
    """A single column is the log odds of the second of two classes. Logits of several columns stay as they are."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def _predict_alike(output: Tensor, logits: Tensor) -> bool:
    """Whether they differ by no more than a constant in each row, as after a log-softmax."""
    if output is logits:
        return True
    if output.dim() != 2 or two_logits_from_one(output).shape != logits.shape:
        return False
    own = two_logits_from_one(output).float().log_softmax(1)
    return torch.allclose(own, logits.float().log_softmax(1), atol=1e-4, equal_nan=True)
