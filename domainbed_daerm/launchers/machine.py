"""How many jobs this machine takes at once, and what each one gets."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass

from ..core.errors import DaermError
from ..core.processes import WORKERS_VARIABLE
from ..storage import catalog
from .commands import Command

_GIB = 2**30
# Rough peaks of one job on a CPU. A ResNet-50 step on 96 images holds about 9 GiB of activations.
_SMALL_JOB, _MNIST_JOB, _LARGE_JOB = 1 * _GIB, 4 * _GIB, 16 * _GIB
_MOST_PER_GPU = 3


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
    """One job per GPU, or several if they are `fast`; or else one per core, as far as memory allows.

    DAERM_JOBS, DAERM_JOBS_PER_GPU and OMP_NUM_THREADS win.
    """
    wanted, per_gpu = _count("DAERM_JOBS"), _count("DAERM_JOBS_PER_GPU")
    if not per_gpu:  # without `fast` the loaders need the cores
        may_share = gpus and all(job.is_fast for job in jobs)
        per_gpu = max(min(_MOST_PER_GPU, min(cores // 2, memory // _MNIST_JOB) // len(gpus)), 1) if may_share else 1
    need = max(_memory_needed(dataset) for dataset in {job.flags.get("dataset", "RotatedDigits") for job in jobs})
    need = max(need, _MNIST_JOB * any(job.is_own_training for job in jobs))  # as for ResNet-18
    own = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    threads = int(own) if own.isdecimal() else 0
    count = min(wanted or len(gpus) * per_gpu or max(min(cores // (threads or 1), memory // need), 1), len(jobs))
    share = max(cores // count, 1)
    return [Slot(threads or share, share, gpus[i % len(gpus)] if gpus else None) for i in range(count)]


def _count(variable: str) -> int:
    text = os.environ.get(variable)
    if text and not (text.isdecimal() and int(text) > 0):
        raise DaermError(f"{variable} must be a number of jobs, 1 or more, not {text!r}.")
    return int(text or 0)


def _memory_needed(dataset: str) -> int:
    entry = catalog.entries().get(dataset)
    if dataset in ("RotatedDigits", "Debug28") or (entry and entry.small):
        return _SMALL_JOB
    return _MNIST_JOB if dataset.endswith("MNIST") else _LARGE_JOB


def gpus_here() -> dict[str, int]:
    """Each GPU's name for CUDA_VISIBLE_DEVICES, and its memory."""
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg"))):
        return {}
    # Asked in another process: once this one has touched CUDA, its forks cannot.
    code = "import torch.cuda as c; print([c.get_device_properties(i).total_memory for i in range(c.device_count())])"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    memory = json.loads(printed.splitlines()[-1])
    visible = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    return dict(zip(visible or map(str, range(len(memory))), memory))
