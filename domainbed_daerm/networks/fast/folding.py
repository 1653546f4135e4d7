"""Frozen batch norms, folded into the convolutions before them. The parameters stay, and so do their gradients.

A frozen norm computes γ · (y − mean) / √(variance + ε) + β from the convolution's output y = W ∗ x + b. That is one
convolution, with the kernel s · W and the bias β − s · (mean − b), where s = γ / √(variance + ε).
"""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.fx
from torch import Tensor, nn

from ...core.seeding import refusing_randomness

Pair = tuple[str, str]  # the names of a convolution and of the batch norm after it


def is_hooked(layer: nn.Module) -> bool:
    """Whether a call of it runs more than its class's `forward`."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or "forward" in vars(layer))


def foldable_pairs(network: nn.Module) -> list[Pair]:
    """Each convolution and batch norm of which the first feeds the second and nothing else."""
    try:
        with refusing_randomness(network, torch.device("cpu")):
            graph = torch.fx.Tracer().trace(network)
    except Exception:  # its path depends on its input or on chance, so what feeds what is unknown
        return []
    calls = [node for node in graph.nodes if node.op == "call_module"]
    times_called = Counter(node.target for node in calls)
    layer_types = {
        node: type(network.get_submodule(str(node.target))) for node in calls if times_called[node.target] == 1
    }
    pairs = []
    for node, layer_type in layer_types.items():
        if layer_type is nn.Conv2d and len(node.users) == 1:
            (user,) = node.users
            if layer_types.get(user) is nn.BatchNorm2d:
                pairs.append((str(node.target), str(user.target)))
    return pairs


@contextmanager
def folded(network: nn.Module, pairs: list[Pair]) -> Iterator[None]:
    """Within this block, those of the pairs whose norm is frozen run as one convolution, for one pass."""
    convolutions: list[Any] = []
    norms: list[Any] = []
    for convolution_name, norm_name in pairs:
        convolution = _layer(network, convolution_name)
        norm = _layer(network, norm_name)
        is_frozen = not norm.training and norm.running_var is not None
        if is_frozen and not is_hooked(convolution) and not is_hooked(norm):
            convolutions.append(convolution)
            norms.append(norm)

    scales, biases = _scales_and_biases(convolutions, norms) if norms else ((), ())
    for convolution, norm, scale, bias in zip(convolutions, norms, scales, biases):
        vars(convolution)["forward"] = functools.partial(_convolve, convolution, scale, bias)
        vars(norm)["forward"] = _unchanged
    try:
        yield
    finally:
        for layer in (*convolutions, *norms):
            del vars(layer)["forward"]


def _layer(network: nn.Module, name: str) -> Any:
    """As `get_submodule`, in a fifth of its time."""
    layer: Any = network
    for part in name.split("."):
        layer = layer._modules[part]
    return layer


def _scales_and_biases(convolutions: list[Any], norms: list[Any]) -> tuple[list[Tensor], list[Tensor]]:
    """s and the bias of each pair. All channels are computed as one vector, which takes a few launches in all."""
    gammas = []
    betas = []
    means = []
    for convolution, norm in zip(convolutions, norms):
        mean = norm.running_mean
        gammas.append(norm.weight if norm.affine else torch.ones_like(mean))
        betas.append(norm.bias if norm.affine else torch.zeros_like(mean))
        means.append(mean if convolution.bias is None else mean - convolution.bias)
    variances = torch._foreach_add([norm.running_var for norm in norms], [norm.eps for norm in norms])

    scale = torch.cat(variances).rsqrt() * torch.cat(gammas)
    bias = torch.cat(betas) - scale * torch.cat(means)
    channels = [len(mean) for mean in means]
    return list(scale.view(-1, 1, 1, 1).split(channels)), list(bias.split(channels))


def _convolve(convolution: nn.Conv2d, scale: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    return convolution._conv_forward(x, convolution.weight * scale, bias)


def _unchanged(x: Tensor) -> Tensor:
    return x
