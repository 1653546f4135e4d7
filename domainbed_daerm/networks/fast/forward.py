"""How `fast` runs a backbone: channels-last, folded, in bfloat16, and replayed where that is safe."""

import weakref
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ...core.devices import at_least_float32
from . import cuda_graphs
from .folding import Pair, foldable_pairs, folded
from .recorder import Recorder


def uses_bf16(wanted: bool | None, device: torch.device) -> bool:
    """Whether to compute in bfloat16 on `device`. `wanted` is the setting `bf16`, where None asks for the faster."""
    if wanted is not None:
        return wanted
    if device.type == "cpu":
        return _processor_has_bf16()
    card_has_it = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    # Before torch 2.0, convolutions in bfloat16 do not reach cuDNN by default.
    torch_has_it = int(torch.__version__.split(".")[0]) >= 2
    return card_has_it and torch_has_it


def _processor_has_bf16() -> bool:
    """Without such instructions, bfloat16 is slower than float32. An old torch cannot tell."""
    return hasattr(torch.cpu, "_is_avx512_bf16_supported") and torch.cpu._is_avx512_bf16_supported()


def accelerate(backbone: nn.Module, bf16: bool | None) -> nn.Module:
    """Make a backbone run as `fast` asks.

    Parameters
    ----------
    backbone
        One of ours or of DomainBed's. Where it wraps a `network` and a dropout, only the network is replayed.
    bf16
        The setting `bf16`.

    Returns
    -------
    nn.Module
        The same module, with the same parameters in the same layout.
    """
    is_wrapper = hasattr(backbone, "frozen_statistics") or hasattr(backbone, "freeze_bn")
    network = backbone.get_submodule("network") if is_wrapper else backbone
    vars(network)["forward"] = FastForward(network, bf16)
    return backbone


def release_recordings(module: nn.Module, for_good: bool = False) -> None:
    """Give back the GPU memory of a network that is done, or that leaves the GPU. `for_good` stops new recordings."""
    for layer in module.modules():
        forward = vars(layer).get("forward")
        if not isinstance(forward, FastForward):
            continue
        forward.recorder.clear()
        forward.recorder.is_stopped |= for_good


def is_replayed(network: nn.Module) -> bool:
    """Whether some calls of an accelerated network, or of one within it, are replayed as CUDA graphs by now."""
    forwards = [vars(layer).get("forward") for layer in network.modules()]
    return any(forward.recorder.recordings for forward in forwards if isinstance(forward, FastForward))


class FastForward:
    """Takes the place of one network's `forward`.

    An eager call and a replay run the same operations. So results do not depend on when a call was recorded, and a
    resumed run, which starts eagerly again, equals an unbroken one.
    """

    def __init__(self, network: nn.Module, bf16: bool | None, pairs: list[Pair] | None = None) -> None:
        # Weakly, or the copies that MLDG and Fish make in each step would hold GPU memory until a garbage collection.
        self._network = weakref.ref(network)
        self.bf16 = bf16
        self.pairs = foldable_pairs(network) if pairs is None else pairs
        self.recorder = Recorder()

    @property
    def network(self) -> nn.Module:
        """The module whose `forward` this is."""
        network = self._network()
        assert network is not None
        return network

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the network gets no recordings.
        return FastForward, (self.network, self.bf16, self.pairs)

    def __call__(self, x: Tensor) -> Tensor:
        recording = None
        if cuda_graphs.can_capture(x.device) and not x.requires_grad:
            tolerance = 0.05 if uses_bf16(self.bf16, x.device) else 0.01
            recording = self.recorder.recording_for(self.network, self.run, x, tolerance)
        return self.run(x) if recording is None else recording.replay(x)

    def run(self, x: Tensor) -> Tensor:
        """One eager pass."""
        if x.dim() == 4:
            x = x.contiguous(memory_format=torch.channels_last)
        network = self.network
        with self._precision(x.device), folded(network, self.pairs):
            return at_least_float32(type(network).forward(network, x))

    def _precision(self, device: torch.device) -> AbstractContextManager[Any]:
        if not uses_bf16(self.bf16, device):
            # Older torches refuse the very name of bfloat16 on a card that lacks it.
            return torch.autocast(device.type, enabled=False, cache_enabled=False)
        # A graph must cast the weights itself, or it would keep those of the step at which it was captured.
        return torch.autocast(device.type, dtype=torch.bfloat16, cache_enabled=False)
