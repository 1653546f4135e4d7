"""One recorded call of a network, and the guard that keeps its replays from giving wrong gradients.

A replay reuses its buffers. So it serves one forward at a time and one backward for each, gives out copies,
and leaves anything else, such as a second derivative, to an eager recomputation.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from . import cuda_graphs

Run = Callable[[Tensor], Tensor]


class Recording:
    """`run(x)` on inputs like `x`, with the gradients of `parameters` if there are any. Raises if it is unfaithful."""

    def __init__(self, network: nn.Module, run: Run, x: Tensor, parameters: list[Tensor], tolerance: float) -> None:
        self.network, self.run, self.x = network, run, torch.zeros_like(x)
        self.modes = [(layer, layer.training) for layer in network.modules()]
        self.is_spoilt = False  # by a use that needed recomputing
        self._awaited: Callable[[], Any] = lambda: None  # the call whose backward is still to come
        # Leaves of its own: those of the parameters may be tied to another stream by a live autograd graph.
        leaves = [parameter.detach().requires_grad_() for parameter in parameters]

        def forward() -> None:
            with _standing_in(network, parameters, leaves):
                self.output = run(self.x)

        def backward() -> None:
            found = torch.autograd.grad(self.output, leaves, self.upstream, allow_unused=True)
            self.used = [grad is not None for grad in found]
            self.grads = [torch.empty_like(leaf).copy_(grad) for leaf, grad in zip(leaves, found) if grad is not None]
            self.output = self.output.detach()

        stages = [forward, backward] if parameters else [forward]
        with _keeping_buffers(network):
            with _keeping_buffers(network), _refusing_randomness(x.device), _standing_in(network, parameters, leaves):
                expected = run(x)
                self.upstream = torch.linspace(-1, 2, expected.numel(), device=x.device).view(expected.shape)
                found = torch.autograd.grad(expected, leaves, self.upstream, allow_unused=True) if parameters else ()
            expected, self.grads = expected.detach(), []
            with _keeping_buffers(network):
                self.replays = cuda_graphs.capture(stages)
            self.x.copy_(x)
            for replay in self.replays:
                replay()
        for ours, eager in (([self.output], [expected]), (self.grads, [g for g in found if g is not None])):
            error, size = (sum(t.double().square().sum() for t in ts) for ts in (map(torch.sub, ours, eager), eager))
            if not error <= tolerance**2 * size:
                raise RuntimeError("its first replay differs from an eager step")

    @property
    def is_free(self) -> bool:
        return self._awaited() is None

    def __call__(self, x: Tensor, parameters: list[Tensor]) -> Tensor:
        return _Guard.apply(self, x, *parameters) if parameters else self.replay_forward(x)

    def replay_forward(self, x: Tensor) -> Tensor:
        self.x.copy_(x)
        self.replays[0]()
        return self.output.detach().clone()

    def replay_backward(self, upstream: Tensor) -> list[Tensor | None]:
        self.upstream.copy_(upstream)
        self.replays[1]()
        copies = iter(torch._foreach_mul(self.grads, 1))  # `.grad` must not be the buffer; this takes few launches
        return [next(copies) if is_used else None for is_used in self.used]

    def recompute(self, x: Tensor, parameters: list[Tensor], upstream: Tensor) -> tuple[Tensor, ...]:
        self.is_spoilt, now, again = True, [layer.training for layer, _ in self.modes], torch.is_grad_enabled()
        try:
            for layer, training in self.modes:
                layer.training = training
            with torch.enable_grad(), _keeping_buffers(self.network):
                return torch.autograd.grad(self.run(x), parameters, upstream, create_graph=again, allow_unused=True)
        finally:
            for (layer, _), training in zip(self.modes, now):
                layer.training = training


class _Call:
    """Lives as long as the autograd graph of one forward."""


class _Guard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.recording, ctx.call = recording, _Call()
        ctx.save_for_backward(x, *parameters)
        recording._awaited = weakref.ref(ctx.call)
        return recording.replay_forward(x)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        recording, (x, *parameters) = ctx.recording, ctx.saved_tensors  # raises if they have changed since
        if recording._awaited() is not ctx.call or torch.is_grad_enabled():
            return None, None, *recording.recompute(x, parameters, upstream)
        recording._awaited = lambda: None
        return None, None, *recording.replay_backward(upstream)


@contextmanager
def _standing_in(network: nn.Module, parameters: list[Tensor], leaves: list[Tensor]) -> Iterator[None]:
    stand_ins = dict(zip(map(id, parameters), leaves))
    tables: list[Any] = [(layer._parameters, dict(layer._parameters)) for layer in network.modules()]
    try:
        for table, own in tables:
            table.update({name: stand_ins.get(id(parameter), parameter) for name, parameter in own.items()})
        yield
    finally:
        for table, own in tables:
            table.update(own)


@contextmanager
def _keeping_buffers(network: nn.Module) -> Iterator[None]:
    """Extra passes must not move the batch norms' statistics."""
    kept = [(buffer, buffer.clone()) for buffer in network.buffers()]
    try:
        yield
    finally:
        for buffer, value in kept:
            buffer.data.copy_(value)  # unseen by autograd, for which they are as they were


@contextmanager
def _refusing_randomness(device: torch.device) -> Iterator[None]:
    state = torch.cuda.get_rng_state if device.type == "cuda" else torch.get_rng_state
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        before = state()
        yield
        if not torch.equal(before, state()):
            raise RuntimeError("it draws random numbers, which a recomputation could not repeat")
