"""Many small runs at once, one per core."""

import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, as_completed

import torch

from ..core.processes import end_with_parent, reuse_freed_memory, usable_cores
from ..core.progress import progress, silence_progress
from ..settings.job import Job
from .runs import train

_MOST_PROCESSES = 8  # each holds its own torch


def train_all(jobs: list[Job]) -> None:
    """Run each job to its end, and stop at the first that fails."""
    if not jobs:
        return
    pool = ProcessPoolExecutor(
        max_workers=min(usable_cores(), len(jobs), _MOST_PROCESSES),
        mp_context=multiprocessing.get_context("spawn"),
        initializer=_set_up_worker,
        initargs=(os.getpid(),),
    )
    try:
        futures = [pool.submit(train, job, quiet=True) for job in jobs]
        for finished in progress(as_completed(futures), "Runs", total=len(jobs)):
            finished.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _set_up_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # stop at Ctrl-C without a traceback each
    end_with_parent(parent)
    silence_progress()
    reuse_freed_memory()
    torch.set_num_threads(1)
