"""This process: the resources it may use, its memory allocator, and its tie to its parent."""

import ctypes
import os
import platform
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

WORKERS_VARIABLE = "DAERM_WORKERS"


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # a container's quota
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, max(int(quota) // int(period), 1))
    return cores


def usable_memory() -> int:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory


def end_with_parent(parent: int, whole_group: bool = False) -> None:
    """Die when `parent` does. One that is killed outright cannot clean up after itself."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.kill(0 if whole_group else os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def reuse_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the system, only to fault them in again at the next step.

    On a CPU those faults can take a third of a step. This affects the whole process, so only programs that
    own theirs call it. The user's own MALLOC_* settings win.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        libc, trim_threshold, mmap_max = ctypes.CDLL(None), -1, -4  # the option numbers of mallopt(3)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_max, 0)
