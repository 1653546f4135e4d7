"""How `fast` runs a backbone: channels-last, folded, in bfloat16, and replayed where that is safe."""

import itertools
import weakref
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from ...core.devices import at_least_float32
from ...core.errors import DaermError, warn
from . import cuda_graphs
from .folding import foldable_pairs, folded, is_hooked
from .replay import Recording

PATIENCE = 16  # eager calls of one kind before it is recorded. Some algorithms make a new network in each step.
_MOST_RECORDINGS = 16  # of one network


def uses_bf16(wanted: bool | None, device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8 if wanted is None else wanted


def accelerate(backbone: nn.Module, bf16: bool | None) -> nn.Module:
    """The same module, with the same parameters in the same layout. Dropout around its `network` stays outside."""
    network = backbone.network if hasattr(backbone, "frozen_statistics") or hasattr(backbone, "freeze_bn") else backbone
    vars(network)["forward"] = FastForward(network, bf16)  # type: ignore[arg-type]
    return backbone


def release_recordings(module: nn.Module, for_good: bool = False) -> None:
    """Give back the GPU memory of a network that is done, or that leaves the GPU."""
    for layer in module.modules():
        if isinstance(forward := vars(layer).get("forward"), FastForward):
            forward.recordings.clear()
            forward.may_record &= not for_good


class FastForward:
    """Takes the place of one network's `forward`."""

    def __init__(self, network: nn.Module, bf16: bool | None, pairs: list[tuple[str, str]] | None = None) -> None:
        # Weakly, or the copies that MLDG and Fish make in each step would hold GPU memory until a garbage collection.
        self._network, self.bf16 = weakref.ref(network), bf16
        self.pairs = foldable_pairs(network) if pairs is None else pairs
        self.recordings: dict[Any, list[Recording]] = {}  # by kind of call; several, if forwards overlap
        self.calls: Counter[Any] = Counter()
        self.places: Any = None
        self.may_record = True

    @property
    def network(self) -> Any:
        return self._network()

    def __reduce__(self) -> tuple[Any, ...]:
        return FastForward, (self.network, self.bf16, self.pairs)  # a copy of the network gets no recordings

    def __call__(self, x: Tensor) -> Tensor:
        if self.may_record and cuda_graphs.can_capture(x.device) and not x.requires_grad:
            parameters: list[Any] = [
                p for p in self.network.parameters() if p.requires_grad and torch.is_grad_enabled()
            ]
            if recording := self._recording_for(x, parameters):
                return recording(x, parameters)
        # In bfloat16 an eager GPU waits for Python, and folding takes more launches than it saves.
        return self.run(x, fold=not (x.is_cuda and uses_bf16(self.bf16, x.device)))

    def run(self, x: Tensor, fold: bool = True) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
        # Older torches refuse the very name of bfloat16 on a card that lacks it.
        options: Any = {"dtype": torch.bfloat16} if uses_bf16(self.bf16, x.device) else {"enabled": False}
        precision = torch.autocast(x.device.type, cache_enabled=False, **options)
        with precision, folded(self.network, self.pairs if fold else []):
            return at_least_float32(type(self.network).forward(self.network, x))

    def _recording_for(self, x: Tensor, parameters: list[Tensor]) -> Recording | None:
        layers = list(self.network.modules())
        if any(map(is_hooked, layers[1:])):  # a replay runs no Python
            return None
        tensors = itertools.chain.from_iterable((*m._parameters.values(), *m._buffers.values()) for m in layers)
        places = list(map(id, layers)), [(t.data_ptr(), t.stride()) for t in tensors if t is not None]
        if places != self.places:
            self.places, self.recordings, self.calls = places, {}, Counter()
        kind = x.shape, x.dtype, tuple(map(id, parameters)), tuple(layer.training for layer in layers)
        self.calls[kind] += 1
        own = self.recordings.setdefault(kind, [])
        if any(recording.is_spoilt for recording in own):  # this algorithm would pay for every pass twice
            self.may_record, self.recordings = False, {}
            return None
        if free := next((recording for recording in own if recording.is_free), None):
            return free
        if self.calls[kind] <= PATIENCE or sum(map(len, self.recordings.values())) >= _MOST_RECORDINGS:
            return None
        try:
            own.append(
                Recording(self.network, self.run, x, parameters, 0.05 if uses_bf16(self.bf16, x.device) else 0.01)
            )
        except DaermError:
            raise
        except Exception as error:
            self.may_record, self.recordings = False, {}
            warn(f"`fast` goes on without CUDA graphs for this network: {str(error)[:300]}")
            return None
        return own[-1]
