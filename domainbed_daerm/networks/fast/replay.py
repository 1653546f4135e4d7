"""One recorded call of a network, and the guard that keeps its replays from giving wrong gradients.

A replay reuses its buffers. So it serves one forward at a time and one backward for each, gives out copies,
and leaves anything else, such as a second derivative, to an eager recomputation.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...core.errors import DaermError
from ...core.seeding import refusing_randomness
from . import cuda_graphs

Run = Callable[[Tensor], Tensor]

# The graphs of each recording, which outlive it until `drop_graphs_if_one_is_dead`.
_graphs: list[tuple["weakref.ref[Recording]", list[cuda_graphs.Stage]]] = []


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
            self.replays = cuda_graphs.capture(stages)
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
