"""The process behind the `parallel` launcher. It reads a request, imports what the jobs use, and schedules them."""

import gc
import json
import os
import pkgutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

import msgspec

from ..algorithm.registry import registered
from ..core.errors import DaermError
from ..core.processes import usable_cores, usable_memory
from .cards import Cards
from .failures import JobsFailed, how_to_go_on, report_failures
from .gpus import gpus_here
from .machine import slots_for
from .request import SOME_JOBS_FAILED, Request
from .scheduler import Scheduler


def main() -> None:
    """Serve the request on standard input."""
    request = msgspec.convert(json.load(sys.stdin), Request)
    jobs = request.jobs
    sys.path[:] = request.import_path
    try:
        # Until the scheduler takes over, a stop must still hand the empty folders back.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped before any job began."))
        gpu_memory = gpus_here() if any(job.needs.wants_gpu for job in jobs) else {}
        slots = slots_for(request.whole or jobs, list(gpu_memory), usable_cores(), usable_memory())
        _import_for_all_jobs(request.preload)
    except BaseException as error:
        for job in jobs:
            job.release()
        if isinstance(error, DaermError):
            sys.exit(f"parallel launcher: {error}")
        raise

    # A user who gives the number of jobs is not held to our estimate of their memory.
    cards = Cards({} if os.environ.get("DAERM_JOBS") else gpu_memory)
    with tempfile.TemporaryDirectory() as scratch:
        scheduler = Scheduler(jobs, slots, cards, Path(scratch), request.parent)
        scheduler.run()
    gc.unfreeze()  # extensions that are built with nanobind list every object that is left at the exit as a leak
    if scheduler.has_jobs_left:
        sys.exit(f"Stopped. Finished jobs are kept: {how_to_go_on(jobs[0])}.")
    try:
        report_failures(scheduler.failures, len(jobs))
    except JobsFailed as failed:
        print(failed, file=sys.stderr)
        sys.exit(SOME_JOBS_FAILED)


def _import_for_all_jobs(preload: str | None) -> None:
    registered()  # a module of the user's that does not import stops the launch here, and not each job
    if preload is not None:
        pkgutil.resolve_name(preload)()
    # wilds looks for updates in a thread, and a fork would inherit the locks that it holds.
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join(timeout=2)
    gc.freeze()  # or each job's collector would touch, and so copy, every page of the imports


if __name__ == "__main__":
    main()
