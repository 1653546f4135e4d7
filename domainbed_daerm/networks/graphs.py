"""Replaying a network's frequent calls as CUDA graphs."""

import functools
import os
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..core.errors import DaermError, warn
from ..core.seeding import refusing_randomness

# Capturing CUDA graphs: the only code of `fast` that cannot run on a CPU. The tests put a stand-in in its place.
#
# torch's `make_graphed_callables` does not serve. It gives out its own buffers as outputs and gradients, and goes wrong
# in silence when a second forward comes before the backward, as in DomainBed's CORAL.

Stage = Callable[[], None]

_WARM_UP_PASSES = 2  # cuDNN sets itself up in the first calls, which cannot be captured


def can_capture(device: torch.device) -> bool:
    """Whether calls on this device may be replayed."""
    return device.type == "cuda" and torch.__version__ >= "2.1" and os.environ.get("DAERM_GRAPHS") != "0"


def capture(stages: Sequence[Stage]) -> list[Stage]:
    """A replay of each stage's kernels. The stages share their memory, so they must be replayed in order."""
    stream = _side_stream(torch.cuda.current_device())
    _warm_up(stages, stream)
    pool = torch.cuda.graph_pool_handle()
    replays: list[Stage] = []
    for stage in stages:
        graph = torch.cuda.CUDAGraph()
        try:
            # Other threads, such as NCCL's, may go on calling CUDA.
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                stage()
        except RuntimeError as error:  # which leaves the GPU in no state to go on
            raise DaermError(f"This network cannot be captured as a graph ({error}). Set DAERM_GRAPHS=0.") from error
        replays.append(graph.replay)
    return replays


@functools.cache
def _side_stream(device_number: int) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device_number)


def _warm_up(stages: Sequence[Stage], stream: torch.cuda.Stream) -> None:
    """This also raises for a stage that waits for the device, while the job can still go on without a graph."""
    # Torch caches freed memory for each stream apart. Unless that is given back first, the activations are reserved
    # twice over, and `parallel` shares a card by what its jobs have reserved.
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    usual_mode = torch.cuda.get_sync_debug_mode()
    modes: list[int | str] = [usual_mode] * _WARM_UP_PASSES
    try:
        with torch.cuda.stream(stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            for mode in [*modes, "error"]:
                torch.cuda.set_sync_debug_mode(mode)
                for stage in stages:
                    stage()
    finally:
        torch.cuda.set_sync_debug_mode(usual_mode)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


# One recorded call of a network, and the guard that keeps its replays from giving wrong gradients.
#
# A replay reuses its buffers. So it serves one forward at a time and one backward for each, gives out copies,
# and leaves anything else, such as a second derivative, to an eager recomputation.

Run = Callable[[Tensor], Tensor]

# The graphs of each recording, which outlive it until `drop_graphs_if_one_is_dead`.
_graphs: list[tuple["weakref.ref[Recording]", list[Stage]]] = []


def drop_graphs_if_one_is_dead() -> None:
    """Graphs go all at once or not at all. Freeing one frees a cuBLAS workspace that all use (pytorch 193402)."""
    if any(recording() is None for recording, _ in _graphs):
        for _, replays in _graphs:
            replays.clear()
        _graphs.clear()


class Recording(nn.Module):
    """A network's pass as a CUDA graph, and its backward pass as another. `replay` takes the place of a call.

    Parameters
    ----------
    network, run
        A module, and its eager pass.
    x
        An input like those that will be replayed. With gradients turned off, no backward pass is recorded.
    tolerance
        The relative error by which the first replay may differ from an eager pass. A larger one raises.
    """

    def __init__(self, network: nn.Module, run: Run, x: Tensor, tolerance: float) -> None:
        super().__init__()
        self.network = network
        self.forward = run
        self.needed_recomputing = False
        self.awaited: weakref.ref[Any] | None = None  # the call whose backward is still to come
        self.modes = [layer.training for layer in network.modules()]
        self.trained = {name: p for name, p in self.named_parameters() if p.requires_grad and torch.is_grad_enabled()}
        # Leaves of its own: those of the parameters may be tied to another stream by a live autograd graph.
        self.leaves = {name: parameter.detach().requires_grad_() for name, parameter in self.trained.items()}
        self.gradients: dict[str, Tensor] = {}
        self.x = x.clone()

        with _keeping_buffers(network), refusing_randomness(network, x.device):
            self._forward_stage()
            self.upstream = torch.linspace(-1, 2, self.output.numel(), device=x.device).view(self.output.shape)
            if self.trained:
                self._backward_stage()
        eager_output = self.output
        eager_gradients = list(self.gradients.values())

        # On another input than the one that is checked, so that a graph which ignores its input is found out.
        self.x.zero_()
        stages = [self._forward_stage, self._backward_stage] if self.trained else [self._forward_stage]
        with _keeping_buffers(network):
            self.replays = capture(stages)
        _graphs.append((weakref.ref(self), self.replays))
        self.x.copy_(x)
        with _keeping_buffers(network):
            for replay in self.replays:
                replay()
        _check_close([self.output], [eager_output], tolerance)
        _check_close(list(self.gradients.values()), eager_gradients, tolerance)

    @property
    def is_free(self) -> bool:
        """Whether no backward pass still needs what the last forward left in the buffers."""
        return self.awaited is None or self.awaited() is None

    def replay(self, x: Tensor) -> Tensor:
        """What `run(x)` gives."""
        return _Guard.apply(self, x, *self.trained.values())

    def _forward_stage(self) -> None:
        self.output = torch.func.functional_call(self, self.leaves, (self.x,))

    def _backward_stage(self) -> None:
        found = torch.autograd.grad(self.output, list(self.leaves.values()), self.upstream, allow_unused=True)
        self.output = self.output.detach()
        # Autograd would lay each out like its parameter anyway, but outside the graph, with a launch for each.
        self.gradients = {
            name: gradient if gradient.stride() == leaf.stride() else torch.empty_like(leaf).copy_(gradient)
            for (name, leaf), gradient in zip(self.leaves.items(), found)
            if gradient is not None
        }

    def replayed_gradients(self, upstream: Tensor) -> Sequence[Tensor | None]:
        """Those of the last forward, for the gradient `upstream` of its output."""
        self.awaited = None
        self.upstream.copy_(upstream)
        self.replays[1]()
        # A `.grad` must not be the graph's own buffer. Multiplying by 1 copies them all in a few launches.
        copies = dict(zip(self.gradients, torch._foreach_mul(list(self.gradients.values()), 1)))
        return [copies.get(name) for name in self.trained]

    def recomputed_gradients(self, x: Tensor, upstream: Tensor) -> Sequence[Tensor | None]:
        """The same for any forward of `x`, and with a graph for a second derivative if one is asked for."""
        if self.modes != [layer.training for layer in self.network.modules()]:
            raise DaermError("The network changed its mode between a forward and its backward. Set DAERM_GRAPHS=0.")
        self.needed_recomputing = True
        needs_second_derivative = torch.is_grad_enabled()
        parameters = list(self.trained.values())
        with torch.enable_grad(), _keeping_buffers(self.network):
            output = self(x)
            return torch.autograd.grad(
                output, parameters, upstream, create_graph=needs_second_derivative, allow_unused=True
            )


class _Guard(torch.autograd.Function):
    """Replays the backward pass if the buffers still hold this call's forward, and recomputes it otherwise."""

    @staticmethod
    def forward(ctx: Any, recording: Recording, x: Tensor, *parameters: Tensor) -> Tensor:
        recording.x.copy_(x)
        recording.replays[0]()
        ctx.recording = recording
        ctx.save_for_backward(x, *parameters)
        recording.awaited = weakref.ref(ctx) if parameters else None
        return recording.output.detach().clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        recording = ctx.recording
        x = ctx.saved_tensors[0]  # raises if the input or a parameter has changed since the forward
        buffers_hold_this_call = recording.replays and recording.awaited and recording.awaited() is ctx
        if buffers_hold_this_call and not torch.is_grad_enabled():
            return None, None, *recording.replayed_gradients(upstream)
        return None, None, *recording.recomputed_gradients(x, upstream)


@contextmanager
def _keeping_buffers(network: nn.Module) -> Iterator[None]:
    """Afterwards the buffers, such as the batch norms' statistics, are as they were."""
    kept = [(buffer, buffer.clone()) for buffer in network.buffers()]
    try:
        yield
    finally:
        for buffer, value in kept:
            buffer.data.copy_(value)  # through `data`, so that autograd sees no change


def _check_close(replayed: list[Tensor], eager: list[Tensor], tolerance: float) -> None:
    """Raise unless ‖replayed − eager‖ ≤ tolerance · ‖eager‖, over all the tensors together."""
    squared_error = sum((ours - theirs).double().square().sum() for ours, theirs in zip(replayed, eager))
    squared_norm = sum(theirs.double().square().sum() for theirs in eager)
    if not squared_error <= tolerance**2 * squared_norm:  # a NaN fails too
        raise RuntimeError("its first replay differs from an eager step")


# Which calls of a network are recorded, and which recording serves a call.

# A kind of call is recorded once it makes more than PATIENCE of a network's last _WINDOW calls. Rarer kinds would not
# repay a capture: the short last batch of a split, or the calls of a network that is made anew in each step.
PATIENCE = 16
_WINDOW = 128
_MOST_RECORDINGS = 16  # of one network


class Recorder:
    """The `recordings` of one network, each with its kind of call. With `is_stopped`, it makes no more."""

    def __init__(self) -> None:
        self.recordings: list[tuple[Hashable, Recording]] = []  # several of a kind, if its forwards overlap
        self.is_stopped = False
        self._layout: object = None
        self._failed: set[Hashable] = set()
        self._recent: deque[Hashable] = deque(maxlen=_WINDOW)

    def clear(self) -> None:
        """Drop the recordings, and start counting calls again."""
        self.recordings.clear()
        self._recent.clear()
        drop_graphs_if_one_is_dead()

    def recording_for(self, network: nn.Module, run: Run, x: Tensor, tolerance: float) -> Recording | None:
        """A recording that can replay `run(x)` now, or None if this call is to run eagerly. See `Recording`."""
        layers = list(network.modules())
        if self.is_stopped or any(map(is_hooked, layers[1:])):
            return None
        # A replay runs no Python, and reads the weights from fixed addresses.
        members = [member for layer in layers for member in (*layer._parameters.values(), *layer._buffers.values())]
        tensors = [member for member in members if member is not None]
        layout = (layers[1:], [(id(tensor), tensor.data_ptr(), tensor.stride()) for tensor in tensors])
        drop_graphs_if_one_is_dead()
        # An algorithm that needs recomputing would pay for every pass twice.
        self.is_stopped = any(recording.needed_recomputing and recording.replays for _, recording in self.recordings)
        if self.is_stopped or layout != self._layout or not all(recording.replays for _, recording in self.recordings):
            self.clear()
            self._layout = layout

        needs_gradient = tuple(tensor.requires_grad for tensor in tensors) if torch.is_grad_enabled() else ()
        kind = (x.shape, x.dtype, needs_gradient, tuple(layer.training for layer in layers))
        self._recent.append(kind)
        for recorded_kind, recording in self.recordings:
            if recorded_kind == kind and recording.is_free:
                return recording
        is_wanted = self._recent.count(kind) > PATIENCE and kind not in self._failed and not self.is_stopped
        if not is_wanted or len(self.recordings) >= _MOST_RECORDINGS:
            return None
        try:
            self.recordings.append((kind, Recording(network, run, x, tolerance)))
        except DaermError:
            raise
        except Exception as error:  # a network may raise anything
            # Other kinds still get graphs: what fails in training, such as dropout, may well work in evaluation.
            self._failed.add(kind)
            phase = "training" if any(needs_gradient) else "evaluation"
            warn(f"`fast` goes on without CUDA graphs for this network's {phase}: {str(error)[:300]}")
            return None
        return self.recordings[-1][1]


def is_hooked(layer: nn.Module) -> bool:
    """Whether a call of it runs more than its class's `forward`."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or "forward" in vars(layer))
