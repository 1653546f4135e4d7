"""What we ask of a Slurm cluster through its own commands: its limits, its queue, and to cancel."""

import os
import re
import subprocess
import sys
import time

from ..core.errors import DaermError
from ..core.progress import progress

# Slurm's own defaults, for a cluster that does not show its configuration.
_DEFAULT_MAX_ARRAY_SIZE = 1001
_DEFAULT_MAX_JOB_COUNT = 10_000
_LIST_TASKS = ("squeue", "--noheader", "--all", "--array", "--format=%i")
_LONGEST_PAUSE_SECONDS = 60


def array_limit() -> int:
    """The most tasks that one job array may have."""
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", _configuration())
    lowest = min((int(limit) for limit in limits), default=_DEFAULT_MAX_ARRAY_SIZE)
    return max(lowest, 1)


def room_in_queue() -> int:
    """How many more tasks the cluster admits. Past that, sbatch waits in silence."""
    stated = re.search(r"MaxJobCount\s*=\s*(\d+)", _configuration())
    limit = int(stated[1]) if stated else _DEFAULT_MAX_JOB_COUNT
    held = _run(*_LIST_TASKS, "--states=all").stdout.split()  # tasks that have ended count for a while
    room = limit - len(held)
    if room < 2:
        raise DaermError(f"The cluster holds its limit of {limit} jobs (MaxJobCount). Launch again in some minutes.")
    return room * 3 // 4  # other users need some, and squeue may hide theirs


def cancel(array_ids: list[str]) -> None:
    """Cancel the arrays, the last first, so that none starts because the one before it has ended."""
    if array_ids:
        subprocess.run(["scancel", *reversed(array_ids)], check=False)


def wait_for(task_ids: set[str]) -> None:
    """Return when none of the tasks is in the queue.

    This asks squeue. submitit asks sacct, and waits for ever for a killed job on a cluster without accounting.
    """
    began = time.monotonic()
    left = task_ids
    with progress(None, "Tasks", total=len(task_ids), smoothing=0) as bar:
        while left:
            # The pause grows by a second each minute, to spare the controller during a long sweep.
            minutes_waited = (time.monotonic() - began) / 60
            time.sleep(min(1 + minutes_waited, _LONGEST_PAUSE_SECONDS))
            queue = _run(*_LIST_TASKS, f"--user={os.getuid()}")
            if queue.returncode != 0:
                print(f"squeue failed, trying again: {queue.stderr.strip()}", file=sys.stderr)
                continue
            left = task_ids.intersection(queue.stdout.split())
            bar.update(len(task_ids) - len(left) - bar.n)


def _configuration() -> str:
    return _run("scontrol", "show", "config").stdout


def _run(*words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(words, capture_output=True, text=True)
