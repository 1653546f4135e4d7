"""How `fast` runs a backbone: channels-last, folded, in bfloat16, and replayed where that is safe."""

import functools
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.fx
from torch import Tensor, nn

from ..core.devices import at_least_float32
from ..core.seeding import refusing_randomness
from . import graphs
from .graphs import Recorder, is_hooked

# Frozen batch norms, folded into the convolutions before them. The parameters stay, and so do their gradients.
#
# A frozen norm computes γ · (y − mean) / √(variance + ε) + β from the convolution's output y = W ∗ x + b. That is one
# convolution, with the kernel s · W and the bias β − s · (mean − b), where s = γ / √(variance + ε).

Pair = tuple[str, str]  # the names of a convolution and of the batch norm after it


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


# How `fast` runs a backbone: channels-last, folded, in bfloat16, and replayed where that is safe.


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
        if graphs.can_capture(x.device) and not x.requires_grad:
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
