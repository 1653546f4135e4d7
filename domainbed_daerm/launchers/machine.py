"""How many jobs this machine takes at once, and what each one gets."""

import os
import subprocess
import sys
from dataclasses import dataclass

from ..core.errors import DaermError
from ..core.processes import WORKERS_VARIABLE, usable_cores, usable_memory
from ..storage import catalog
from .commands import Command

_GIB = 2**30
# Rough peaks of one job on a CPU. A ResNet-50 step on 96 images holds about 9 GiB of activations.
_SMALL_JOB, _MNIST_JOB, _LARGE_JOB = 1 * _GIB, 4 * _GIB, 16 * _GIB


@dataclass(frozen=True)
class Slot:
    threads: int
    cores: int
    gpu: str | None

    def environment(self) -> dict[str, str]:
        workers = self.cores - 1 if self.gpu is None else max(self.cores // 2, 1)
        return {
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(self.threads),
            "MKL_NUM_THREADS": os.environ.get("MKL_NUM_THREADS") or str(self.threads),
            WORKERS_VARIABLE: os.environ.get(WORKERS_VARIABLE) or str(workers),
            **({} if self.gpu is None else {"CUDA_VISIBLE_DEVICES": self.gpu}),
        }


def slots_for(jobs: list[Command], gpus: list[str], cores: int, memory: int) -> list[Slot]:
    """One job per GPU, or else per core as far as memory allows. DAERM_JOBS and OMP_NUM_THREADS win."""
    wanted = os.environ.get("DAERM_JOBS")
    if wanted and not (wanted.isdecimal() and int(wanted) > 0):
        raise DaermError(f"DAERM_JOBS must be a number of jobs, 1 or more, not {wanted!r}.")
    need = max(_memory_needed(dataset) for dataset in {job.flags.get("dataset", "RotatedDigits") for job in jobs})
    own = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    threads = int(own) if own.isdecimal() else 0
    count = min(int(wanted) if wanted else len(gpus) or max(min(cores // (threads or 1), memory // need), 1), len(jobs))
    share = max(cores // count, 1)
    return [Slot(threads or share, share, gpus[i % len(gpus)] if gpus else None) for i in range(count)]


def slots_here(jobs: list[Command]) -> list[Slot]:
    return slots_for(jobs, _gpus(), usable_cores(), usable_memory())


def _memory_needed(dataset: str) -> int:
    entry = catalog.entries().get(dataset)
    if dataset in ("RotatedDigits", "Debug28") or (entry and entry.small):
        return _SMALL_JOB
    return _MNIST_JOB if dataset.endswith("MNIST") else _LARGE_JOB


def _gpus() -> list[str]:
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))):
        return []
    # Asked in another process: once this one has touched CUDA, its forks cannot.
    probe = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    count = int(subprocess.run(probe, capture_output=True, text=True, check=True).stdout.split()[-1])
    visible = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    return visible[:count] or [str(number) for number in range(count)]
