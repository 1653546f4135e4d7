"""One recorded call of a network, and the guard that keeps its replays from giving wrong gradients.

A replay reuses its buffers. So it serves one forward at a time and one backward for each, gives out copies,
and leaves anything else, such as a second derivative, to an eager recomputation.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import cuda_graphs
from .isolation import in_modes, keeping_buffers, refusing_randomness, standing_in

Run = Callable[[Tensor], Tensor]


class Recording:
    """A network's pass as a CUDA graph, and its backward pass as another.

    Parameters
    ----------
    network
        The module whose parameters and buffers `run` uses.
    run
        Its eager pass.
    x
        An input like those that will be replayed.
    parameters
        Those that need gradients. Without any, no backward pass is recorded.
    tolerance
        The relative error by which the first replay may differ from an eager pass. A larger one raises.
    """

    # The graphs read `_x` and `_upstream`, the gradient with respect to the output, and write the other two.
    _x: Tensor
    _upstream: Tensor
    _output: Tensor
    _gradients: dict[int, Tensor]  # by the parameter's position; one that the pass does not use has none

    def __init__(self, network: nn.Module, run: Run, x: Tensor, parameters: list[Tensor], tolerance: float) -> None:
        self.needed_recomputing = False
        self._network = network
        self._run = run
        self._parameters = parameters
        self._modes = {layer: layer.training for layer in network.modules()}
        self._awaited: weakref.ref[_Call] | None = None  # the call whose backward is still to come
        # Leaves of its own: those of the parameters may be tied to another stream by a live autograd graph.
        self._leaves = [parameter.detach().requires_grad_() for parameter in parameters]
        self._gradients = {}

        self._x = x.clone()
        with keeping_buffers(network), refusing_randomness(network, x.device):
            self._forward_stage()
            self._upstream = torch.linspace(-1, 2, self._output.numel(), device=x.device).view(self._output.shape)
            if parameters:
                self._backward_stage()
        eager_output = self._output
        eager_gradients = list(self._gradients.values())

        # On another input than the one that is checked, so that a graph which ignores its input is found out.
        self._x.zero_()
        stages = [self._forward_stage, self._backward_stage] if parameters else [self._forward_stage]
        with keeping_buffers(network):
            self._replays = cuda_graphs.capture(stages)

        self._x.copy_(x)
        with keeping_buffers(network):
            for replay in self._replays:
                replay()
        _check_close([self._output], [eager_output], tolerance)
        _check_close(list(self._gradients.values()), eager_gradients, tolerance)

    @property
    def is_free(self) -> bool:
        """Whether no backward pass still needs what the last forward left in the buffers."""
        return self._awaited is None or self._awaited() is None

    def __call__(self, x: Tensor) -> Tensor:
        if not self._parameters:
            return self._replay_forward(x)
        return _Guard.apply(self, x, *self._parameters)

    def _forward_stage(self) -> None:
        with standing_in(self._network, self._parameters, self._leaves):
            self._output = self._run(self._x)

    def _backward_stage(self) -> None:
        found = torch.autograd.grad(self._output, self._leaves, self._upstream, allow_unused=True)
        self._output = self._output.detach()
        self._gradients = {}
        for position, (gradient, leaf) in enumerate(zip(found, self._leaves)):
            if gradient is None:
                continue
            # Autograd would lay it out like its parameter anyway, but outside the graph, with a launch for each.
            if gradient.stride() != leaf.stride():
                gradient = torch.empty_like(leaf).copy_(gradient)
            self._gradients[position] = gradient

    def _replay_forward(self, x: Tensor) -> Tensor:
        self._x.copy_(x)
        self._replays[0]()
        return self._output.detach().clone()

    def _replay_backward(self, upstream: Tensor) -> Sequence[Tensor | None]:
        self._upstream.copy_(upstream)
        self._replays[1]()
        # A `.grad` must not be the graph's own buffer. Multiplying by 1 copies them all in a few launches.
        copies = torch._foreach_mul(list(self._gradients.values()), 1)
        by_position = dict(zip(self._gradients, copies))
        return [by_position.get(position) for position in range(len(self._parameters))]

    def _recompute(self, x: Tensor, upstream: Tensor) -> Sequence[Tensor | None]:
        self.needed_recomputing = True
        needs_second_derivative = torch.is_grad_enabled()
        with torch.enable_grad(), in_modes(self._modes), keeping_buffers(self._network):
            return torch.autograd.grad(
                self._run(x),
                self._parameters,
                upstream,
                create_graph=needs_second_derivative,
                allow_unused=True,
            )


class _Call:
    """Lives as long as the autograd graph of one forward."""


class _Guard(torch.autograd.Function):
    """Replays the backward pass if the buffers still hold this call's forward, and recomputes it otherwise."""

    @staticmethod
    def forward(ctx: Any, recording: Recording, x: Tensor, *parameters: Tensor) -> Tensor:
        output = recording._replay_forward(x)
        ctx.recording = recording
        ctx.call = _Call()
        ctx.save_for_backward(x, *parameters)
        recording._awaited = weakref.ref(ctx.call)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        recording = ctx.recording
        x = ctx.saved_tensors[0]  # raises if the input or a parameter has changed since the forward
        buffers_hold_this_call = recording._awaited is not None and recording._awaited() is ctx.call
        needs_second_derivative = torch.is_grad_enabled()
        if buffers_hold_this_call and not needs_second_derivative:
            recording._awaited = None
            gradients = recording._replay_backward(upstream)
        else:
            gradients = recording._recompute(x, upstream)
        return None, None, *gradients


def _check_close(replayed: list[Tensor], eager: list[Tensor], tolerance: float) -> None:
    """Raise unless ‖replayed − eager‖ ≤ tolerance · ‖eager‖, over all the tensors together."""
    squared_error = sum((ours - theirs).double().square().sum() for ours, theirs in zip(replayed, eager))
    squared_norm = sum(theirs.double().square().sum() for theirs in eager)
    if not squared_error <= tolerance**2 * squared_norm:  # a NaN fails too
        raise RuntimeError("its first replay differs from an eager step")
