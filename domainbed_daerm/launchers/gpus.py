"""Finds this machine's GPUs. It asks in other processes: once this one has touched CUDA, its forks cannot."""

import json
import os
import re
import shutil
import subprocess
import sys

from ..core.errors import DaermError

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
