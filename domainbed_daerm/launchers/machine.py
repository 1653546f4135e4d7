"""How many jobs this machine takes at once, and what each one gets."""

import os
from dataclasses import dataclass

from ..core.errors import DaermError
from ..core.processes import WORKERS_VARIABLE
from .commands import Command
from .gpus import VISIBLE_VARIABLE
from .needs import MEDIUM_JOB

_MOST_JOBS_PER_GPU = 3
_CORES_PER_FAST_JOB = 2


@dataclass(frozen=True)
class Slot:
    """Room for one job at a time: torch's threads, its share of the cores, and the name of its GPU."""

    threads: int
    cores: int
    gpu: str | None

    def environment(self) -> dict[str, str]:
        """The variables that hold a job to this slot. The user's own numbers of threads and workers win."""
        workers = self.cores - 1 if self.gpu is None else max(self.cores // 2, 1)
        sizes = {"OMP_NUM_THREADS": self.threads, "MKL_NUM_THREADS": self.threads, WORKERS_VARIABLE: workers}
        variables = {name: os.environ.get(name) or str(size) for name, size in sizes.items()}
        if self.gpu is not None:
            variables[VISIBLE_VARIABLE] = self.gpu
        return variables


def slots_for(jobs: list[Command], gpus: list[str], cores: int, memory: int) -> list[Slot]:
    """One slot per GPU, or several if the jobs are `fast`; or else one per core, as far as memory allows.

    DAERM_JOBS, DAERM_JOBS_PER_GPU and OMP_NUM_THREADS win.

    Parameters
    ----------
    jobs
        All jobs of the launch.
    gpus
        The GPUs' names.
    cores, memory
        The host's cores, and its memory in bytes.
    """
    wanted_jobs = _count_in("DAERM_JOBS")
    wanted_per_gpu = _count_in("DAERM_JOBS_PER_GPU")
    wanted_threads = _wanted_threads()
    if wanted_jobs:
        count = wanted_jobs
    elif gpus:
        count = len(gpus) * (wanted_per_gpu or _jobs_per_gpu(jobs, len(gpus), cores, memory))
    else:
        by_cores = cores // (wanted_threads or 1)
        by_memory = memory // max(job.needs.memory for job in jobs)
        count = max(min(by_cores, by_memory), 1)
    count = min(count, len(jobs))

    cores_each = max(cores // count, 1)
    slots = []
    for number in range(count):
        gpu = gpus[number % len(gpus)] if gpus else None
        slots.append(Slot(wanted_threads or cores_each, cores_each, gpu))
    return slots


def _jobs_per_gpu(jobs: list[Command], gpu_count: int, cores: int, memory: int) -> int:
    if not all(job.is_fast for job in jobs):
        return 1  # without `fast` the loaders need the cores
    host_limit = min(cores // _CORES_PER_FAST_JOB, memory // MEDIUM_JOB)
    return max(min(host_limit // gpu_count, _MOST_JOBS_PER_GPU), 1)


def _count_in(variable: str) -> int | None:
    text = os.environ.get(variable)
    if not text:
        return None
    if not text.isdecimal() or int(text) < 1:
        raise DaermError(f"{variable} must be a number of jobs, 1 or more, not {text!r}.")
    return int(text)


def _wanted_threads() -> int | None:
    """OMP_NUM_THREADS may list a number for each level of nesting. The first is torch's."""
    first = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(first) if first.isdecimal() else None
