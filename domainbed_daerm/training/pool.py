"""Many small runs at once, one per core."""

import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, as_completed

import torch

from ..method.progress import progress, silence_progress
from ..processes import end_with_parent, reuse_freed_memory, usable_cores
from .job import Job
from .loop import train

_MOST_PROCESSES = 8  # each holds its own torch


def train_all(jobs: list[Job]) -> None:
    if not jobs:
        return
    count = min(usable_cores(), len(jobs), _MOST_PROCESSES)
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _begin, (os.getpid(),))
    try:
        for finished in progress(
            as_completed([pool.submit(train, job, True) for job in jobs]), "Runs", total=len(jobs)
        ):
            finished.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _begin(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # stop at Ctrl-C without a traceback each
    end_with_parent(parent)
    silence_progress()
    reuse_freed_memory()
    torch.set_num_threads(1)
