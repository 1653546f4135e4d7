"""Capturing CUDA graphs: the only code of `fast` that cannot run on a CPU. The tests put a stand-in in its place.

torch's `make_graphed_callables` does not serve. It gives out its own buffers as outputs and gradients, and goes wrong
in silence when a second forward comes before the backward, as in DomainBed's CORAL.
"""

import functools
import os
import warnings
from collections.abc import Callable, Sequence

import torch

from ...core.errors import DaermError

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
