"""This machine's resources, and keeping child processes from outliving their parent."""

import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path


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
