"""This process: the resources it may use, its memory allocator, and its tie to its parent."""

import ctypes
import multiprocessing
import os
import platform
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

WORKERS_VARIABLE = "DAERM_WORKERS"

# The option numbers of glibc's mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def usable_cores() -> int:
    """The number of cores that this process may use, given its affinity and any container's quota."""
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # there is no container, or it has no quota
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        allowed_cores = max(int(quota) // int(period), 1)
        cores = min(cores, allowed_cores)
    return cores


def usable_memory() -> int:
    """The bytes of memory that this process may use: the machine's, or a container's limit if that is lower."""
    import psutil

    memory = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # there is no container, or it has no limit
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        memory = min(memory, limit)
    return memory


def forks_workers() -> bool:
    """Whether worker processes are forked. A spawned one imports torch again, and runs the user's script again."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    return (chosen or multiprocessing.get_all_start_methods()[0]) == "fork"


def end_with_parent(parent: int, whole_group: bool = False) -> None:
    """Kill this process when its parent ends, because a parent that is killed outright cannot stop its children.

    Parameters
    ----------
    parent
        The parent's process id.
    whole_group
        Whether to kill the rest of this process's group too.
    """

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        target = 0 if whole_group else os.getpid()  # to kill(2), 0 means the caller's group
        os.kill(target, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def reuse_freed_memory() -> None:
    """Stop glibc from handing large blocks back to the system, only to fault them in again at the next step.

    On a CPU those faults can take a third of a step. This affects the whole process, so only programs that
    own theirs call it. The user's own MALLOC_* settings win.
    """
    has_glibc = platform.libc_ver()[0] == "glibc"
    is_tuned_by_user = any(name.startswith("MALLOC_") for name in os.environ)
    if not has_glibc or is_tuned_by_user:
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never shrink the heap
    libc.mallopt(_M_MMAP_MAX, 0)  # take large blocks from the heap too
