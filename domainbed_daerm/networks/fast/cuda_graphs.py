"""Capturing CUDA graphs: the only code of `fast` that cannot run on a CPU. The tests put a stand-in in its place."""

import functools
import gc
import inspect
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch

from ...core.errors import DaermError

Stage = Callable[[], None]

_WARM_UP_PASSES = 2  # cuDNN sets itself up in the first calls, which cannot be captured


def can_capture(device: torch.device) -> bool:
    """Whether calls on this device may be replayed."""
    return device.type == "cuda" and os.environ.get("DAERM_GRAPHS") != "0"


def capture(stages: Sequence[Stage]) -> list[Stage]:
    """A replay of each stage's kernels. The stages share their memory, so they must be replayed in order."""
    usual_stream = torch.cuda.current_stream()
    side_stream = _side_stream(torch.cuda.current_device())
    random_state = torch.cuda.get_rng_state()
    options: dict[str, Any] = {"pool": torch.cuda.graph_pool_handle(), "stream": side_stream}
    if "capture_error_mode" in inspect.signature(torch.cuda.graph).parameters:
        options["capture_error_mode"] = "thread_local"  # other threads, such as NCCL's, may go on calling CUDA

    gc.collect()  # freeing a dead graph during a capture would break it
    replays: list[Stage] = []
    try:
        _warm_up(stages, side_stream)
        for stage in stages:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, **options):
                stage()
            replays.append(graph.replay)
    except Exception:
        _recover(usual_stream)
        raise
    finally:
        with suppress(RuntimeError):
            torch.cuda.set_rng_state(random_state)
    return replays


@functools.cache
def _side_stream(device_number: int) -> torch.cuda.Stream:
    """One for all captures, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device_number)


def _warm_up(stages: Sequence[Stage], stream: torch.cuda.Stream) -> None:
    # Torch caches freed memory for each stream apart. Unless that is given back before and after, the activations
    # are reserved twice over, and `parallel` shares a card by what its jobs have reserved.
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UP_PASSES):
            for stage in stages:
                stage()
        _refuse_waits(stages)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def _refuse_waits(stages: Sequence[Stage]) -> None:
    """A stage that waits for the device is better found before a capture, which it would leave broken."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            for stage in stages:
                stage()
        finally:
            torch.cuda.set_sync_debug_mode(mode)


def _recover(stream: torch.cuda.Stream) -> None:
    """A failed capture leaves its stream current, and the generator in capture mode until another capture ends."""
    try:
        torch.cuda.set_stream(stream)
        probe = torch.zeros(1, device="cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            probe.add_(1)
            graph.capture_end()
        probe.normal_().item()
    except RuntimeError as error:
        raise DaermError(f"A failed graph capture left the GPU unusable ({error}). Set DAERM_GRAPHS=0.") from error
