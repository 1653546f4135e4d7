"""Frozen batch norms, folded into the convolutions before them. The parameters stay, and so do their gradients."""

import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.fx
from torch import Tensor, nn


def foldable_pairs(network: nn.Module) -> list[tuple[str, str]]:
    """The names of each convolution and batch norm of which the first feeds the second and nothing else."""
    try:
        nodes = [node for node in torch.fx.Tracer().trace(network).nodes if node.op == "call_module"]
    except Exception:  # its path depends on its input, so what feeds what is unknown
        return []
    calls = Counter(node.target for node in nodes)
    kinds = {node: type(network.get_submodule(str(node.target))) for node in nodes if calls[node.target] == 1}
    sole = [(node, *node.users) for node in kinds if kinds[node] is nn.Conv2d and len(node.users) == 1]
    return [(str(conv.target), str(user.target)) for conv, user in sole if kinds.get(user) is nn.BatchNorm2d]


def is_hooked(layer: nn.Module) -> bool:
    """Whether a call of it runs more than its class's `forward`."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or "forward" in vars(layer))


@contextmanager
def folded(network: nn.Module, pairs: list[tuple[str, str]]) -> Iterator[None]:
    """Within this block, those of the pairs whose norm is frozen run as one convolution."""
    layers: list[Any] = [tuple(map(network.get_submodule, pair)) for pair in pairs]
    layers = [(c, n) for c, n in layers if not (n.training or n.running_var is None or is_hooked(c) or is_hooked(n))]
    for conv, norm in layers:
        vars(conv)["forward"], vars(norm)["forward"] = functools.partial(_convolve, conv, norm), _unchanged
    try:
        yield
    finally:
        for conv, norm in layers:
            del vars(conv)["forward"], vars(norm)["forward"]


def _convolve(conv: Any, norm: Any, x: Tensor) -> Tensor:
    scale = torch.rsqrt(norm.running_var + norm.eps)
    scale = scale * norm.weight if norm.affine else scale
    bias = (-norm.running_mean if conv.bias is None else conv.bias - norm.running_mean) * scale
    return conv._conv_forward(x, conv.weight * scale[:, None, None, None], bias + norm.bias if norm.affine else bias)


def _unchanged(x: Tensor) -> Tensor:
    return x
