"""Capturing CUDA graphs: the only code of `fast` that cannot run on a CPU. The tests put a stand-in in its place."""

import gc
import inspect
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from ...core.errors import DaermError

Replay = Callable[[], None]


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda" and os.environ.get("DAERM_GRAPHS") != "0"


def capture(stages: list[Callable[[], None]]) -> list[Replay]:
    """A replay of each stage's kernels. The stages share their memory, so they must be replayed in order."""
    before, side, random_state = torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.get_rng_state()
    graphs, pool = [torch.cuda.CUDAGraph() for _ in stages], torch.cuda.graph_pool_handle()
    options: dict[str, Any] = {"pool": pool, "stream": side}
    if "capture_error_mode" in inspect.signature(torch.cuda.graph).parameters:
        options["capture_error_mode"] = "thread_local"  # other threads, such as NCCL's, may go on calling CUDA
    gc.collect()  # freeing a dead graph during a capture would break it
    try:
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            for stage in stages * 2:  # cuDNN sets itself up in the first calls, which cannot be captured
                stage()
            _refuse_waits(stages)
        torch.cuda.synchronize()
        for graph, stage in zip(graphs, stages):
            with torch.cuda.graph(graph, **options):
                stage()
    except Exception:
        _recover(before)
        raise
    finally:
        with suppress(RuntimeError):
            torch.cuda.set_rng_state(random_state)
    return [graph.replay for graph in graphs]


def _refuse_waits(stages: list[Callable[[], None]]) -> None:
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


def _recover(stream: Any) -> None:
    """A failed capture leaves its stream current, and the generator in capture mode until another one ends."""
    try:
        torch.cuda.set_stream(stream)
        probe, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            probe.add_(1)
            graph.capture_end()
        probe.normal_().item()
    except RuntimeError as error:
        raise DaermError(f"A failed graph capture left the GPU unusable ({error}). Set DAERM_GRAPHS=0.") from error
