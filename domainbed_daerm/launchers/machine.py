"""This machine's cores, memory and GPUs, and which jobs may share them."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..core.errors import DaermError
from ..core.processes import WORKERS_VARIABLE
from .commands import GIB, MEDIUM_JOB, Command

# Finds this machine's GPUs. It asks in other processes: once this one has touched CUDA, its forks cannot.

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's and WSL's
_MIG_PREFIX = "MIG-"
_PRINT_MEMORY = """
from torch import cuda
print([cuda.get_device_properties(number).total_memory for number in range(cuda.device_count())])
"""


def gpus_here() -> dict[str, int]:
    """Each GPU's name for CUDA_VISIBLE_DEVICES, and its memory in bytes. A MIG instance counts as a GPU."""
    if not any(os.path.exists(path) for path in _DRIVER_FILES):
        return {}
    if VISIBLE_VARIABLE in os.environ:
        names = [name.strip() for name in os.environ[VISIBLE_VARIABLE].split(",") if name.strip()]
    else:
        names = _listed_devices()
    if any(name.startswith(_MIG_PREFIX) for name in names):
        return _measured_one_by_one(names)
    sizes = _memory_seen_with({})
    if VISIBLE_VARIABLE not in os.environ:
        names = [str(number) for number in range(len(sizes))]
    return dict(zip(names, sizes))


def _listed_devices() -> list[str]:
    """The UUIDs of NVIDIA's cards, with a partitioned card's MIG instances in its place."""
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    devices: list[str] = []
    for uuid in re.findall(r"\(UUID: ([^)]+)\)", listing):
        # A card's instances are listed right after it.
        if uuid.startswith(_MIG_PREFIX) and devices and not devices[-1].startswith(_MIG_PREFIX):
            devices.pop()
        devices.append(uuid)
    return devices


def _measured_one_by_one(names: list[str]) -> dict[str, int]:
    """CUDA shows a process only one MIG instance, however many are visible to it."""
    memory = {}
    for name in names:
        sizes = _memory_seen_with({VISIBLE_VARIABLE: name})
        if sizes:
            memory[name] = sizes[0]
    return memory


def _memory_seen_with(variables: dict[str, str]) -> list[int]:
    """The bytes of each GPU that torch sees with these environment variables."""
    command = [sys.executable, "-c", _PRINT_MEMORY]
    answer = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    if answer.returncode != 0:
        # The exception's message may run over several lines.
        exceptions = re.findall(r"^[\w.]*Error: .*", answer.stderr, re.MULTILINE)
        cause = exceptions[-1] if exceptions else f"exit code {answer.returncode}"
        raise DaermError(
            f"torch cannot use this machine's GPU ({cause.strip()}). Update the driver, or install a torch that was "
            f"built for it. To run on the CPU, set {VISIBLE_VARIABLE} to nothing."
        )
    return json.loads(answer.stdout.splitlines()[-1])


# How many jobs this machine takes at once, and what each one gets.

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


# Several jobs on one GPU, as far as the memory that finished jobs were measured to take allows.

_SAFETY_FACTOR = 1.15
_CUDA_CONTEXT = 1 * GIB  # which is not in what torch measures


class _Measurement(NamedTuple):
    rows_per_step: int
    peak: int


class Cards:
    """Decides which jobs may share a GPU.

    Parameters
    ----------
    memory
        Each GPU's bytes, by its name. A GPU that is not listed takes any number of jobs.
    """

    def __init__(self, memory: Mapping[str, int]) -> None:
        self._memory = memory
        self._kept_alone: set[Command] = set()
        self._measurements: dict[tuple[str | None, ...], list[_Measurement]] = defaultdict(list)

    def measured(self, job: Command, peak: int) -> None:
        """Note the most bytes that a finished job held on its GPU."""
        self._measurements[_kind(job)].append(_Measurement(job.needs.rows_per_step, peak))

    def keep_alone(self, job: Command) -> None:
        """Give a job a whole card from now on, since it ran out of memory while it shared one."""
        self._kept_alone.add(job)

    def admits(self, gpu: str | None, job: Command, others: Sequence[Command]) -> bool:
        """Whether `job` may join the `others` that run on `gpu`."""
        if gpu is None or not others:
            return True
        together = [job, *others]
        if self._kept_alone.intersection(together):
            return False
        if gpu not in self._memory:
            return True
        return sum(self._expected_peak(each) for each in together) <= self._memory[gpu]

    def _expected_peak(self, job: Command) -> float:
        measurements = self._measurements[_kind(job)]
        if not measurements:
            return math.inf  # so the first job of a kind gets a card to itself
        # Memory grows at most in proportion to the rows of a step, so each measurement gives an upper bound.
        rows = job.needs.rows_per_step
        bounds = [known.peak * max(rows / known.rows_per_step, 1) for known in measurements]
        return _CUDA_CONTEXT + _SAFETY_FACTOR * min(bounds)


def _kind(job: Command) -> tuple[str | None, ...]:
    """Jobs of one kind train the same network, and differ only in their draw and their domains."""
    return tuple(job.flags.get(name) for name in ("dataset", "algorithm", "hparams"))
