"""The `slurm` launcher: job arrays through submitit.

Arrays run one after the other. That keeps one cap on running jobs across all of them, and no job is
given a GPU while the pretraining that it needs is still under way. Where the cluster admits fewer tasks
than there are jobs, each task runs several.
"""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from ..core.errors import DaermError
from ..core.progress import progress
from .attempt import Attempt
from .commands import LOG_NAME, Command, in_two_waves, last_error, report_failures
from .slurm_config import SlurmConfig
from .slurm_task import SlurmTask

_DEFAULT_ARRAY_LIMIT = 1001
_TOO_MANY = re.compile(r"Submit\w*Limit|MaxSubmit|job submit limit", re.I)  # an account's or a QOS's limit
Submitted = list[tuple[list[Command], Any]]  # each task's jobs, and its handle


def launch(jobs: list[Command]) -> None:
    config = SlurmConfig.from_environment()
    try:
        import submitit  # noqa: F401
    except ImportError as error:
        raise DaermError("It needs submitit. Install this package's [slurm] extra.") from error
    if not shutil.which("sbatch"):
        raise DaermError("There is no sbatch on PATH. Run the sweep on the cluster's login node.")
    # DomainBed's collect_results passes over a folder that has no results.jsonl.
    logs = ((jobs[0].folder or Path("job")).parent / "slurm_logs").absolute()
    shown = subprocess.run(["scontrol", "show", "config"], capture_output=True, text=True).stdout
    room, submitted = min(config.max_queued or _room(shown), len(jobs)), Submitted()
    try:
        while not _submit(
            split_into_arrays(jobs, config.array_size or _array_limit(shown), room), config, logs, submitted
        ):
            _cancel(submitted)
            if (room := room // 2) == 0:
                raise DaermError("Your account admits no more jobs. Launch again when some have ended.")
            print(f"Your account admits fewer jobs than that. Trying {room} tasks.")
            time.sleep(2)  # for the cancelled ones to leave the queue
        packed = f" in {len(submitted)} tasks" if len(submitted) < len(jobs) else ""
        print(
            f"Submitted {len(jobs)} jobs{packed} as Slurm jobs {', '.join(_ids(submitted))}. Their logs are in {logs}."
        )
        if config.wait:
            _wait(submitted)
    except (KeyboardInterrupt, RuntimeError) as error:
        _cancel(submitted)
        cause = f"Slurm refused: {error.__cause__ or error}" if isinstance(error, RuntimeError) else "Interrupted"
        raise DaermError(
            f"{cause.strip()}\nAll of this launch's jobs are cancelled; finished ones are kept."
        ) from error
    if config.wait:
        failed = [(job, handle) for task, handle in submitted for job in task if not _succeeded(job, handle)]
        for attempt in (Attempt(job) for job, _ in failed):
            if attempt.begin():  # sets aside the records of one that was killed outright
                attempt.end()
        report_failures([(job, _error_of(job, handle)) for job, handle in failed], len(jobs))


def split_into_arrays(jobs: list[Command], limit: int, room: int) -> list[list[list[Command]]]:
    """Arrays of at most `limit` tasks, and at most `room` tasks in all. A task is a list of jobs."""
    first, second = in_two_waves(jobs)
    waves = [first, second] if second and room > 1 else [first + second]
    size = next(size for size in range(1, len(jobs) + 1) if sum(-(-len(wave) // size) for wave in waves) <= room)
    tasks = [[wave[start::count] for start in range(count)] for wave in waves for count in [-(-len(wave) // size)]]
    return [wave[start : start + limit] for wave in tasks for start in range(0, len(wave), limit)]


def _submit(arrays: list[list[list[Command]]], config: SlurmConfig, logs: Path, submitted: Submitted) -> bool:
    """Adds to `submitted`. False if that ran into a limit on queued jobs, which only sbatch is sure to know."""
    from submitit import SlurmExecutor

    for array in arrays:
        executor = SlurmExecutor(logs, max_num_timeout=3 * len(array[0]))  # a task gives up on a job by itself
        executor.update_parameters(**config.parameters())
        if submitted:
            executor.update_parameters(dependency=f"afterany:{_array_id(submitted[-1][1])}")
        tasks = (SlurmTask([job.line for job in task], os.getcwd(), config.cpus, config.time_min) for task in array)
        try:
            with executor.batch():
                handles = [executor.submit(task) for task in tasks]
        except RuntimeError as error:
            if _TOO_MANY.search(f"{error} {error.__cause__}"):
                return False
            raise
        submitted += zip(array, handles)
    return True


def _cancel(submitted: Submitted) -> None:
    if submitted:
        subprocess.run(["scancel", *reversed(_ids(submitted))], check=False)
    submitted.clear()


def _room(config: str) -> int:
    """How many more tasks the cluster admits. Past that, sbatch waits in silence. Ended ones count for a while."""
    listing = ["squeue", "--noheader", "--all", "--array", "--states=all", "--format=%i"]
    most = int(next(iter(re.findall(r"MaxJobCount\s*=\s*(\d+)", config)), 10_000))
    room = most - len(subprocess.run(listing, capture_output=True, text=True).stdout.split())
    if room < 2:
        raise DaermError(f"The cluster holds its limit of {most} jobs (MaxJobCount). Launch again in some minutes.")
    return room * 3 // 4  # others need some, and squeue may hide theirs


def _array_limit(config: str) -> int:
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)
    return max(min(map(int, limits), default=_DEFAULT_ARRAY_LIMIT), 1)


def _array_id(handle: Any) -> str:
    return handle.job_id.partition("_")[0]


def _ids(submitted: Submitted) -> list[str]:
    return list(dict.fromkeys(_array_id(handle) for _, handle in submitted))


def _wait(submitted: Submitted) -> None:
    """Asks squeue. submitit asks sacct, and waits for ever for a killed job on a cluster without accounting."""
    ours, began = {handle.job_id for _, handle in submitted}, time.monotonic()
    with progress(None, "Tasks", total=len(ours), smoothing=0) as bar:
        while bar.n < len(ours):
            time.sleep(min(1 + (time.monotonic() - began) / 60, 60))
            listing = ["squeue", "--noheader", "--all", "--array", "--format=%i", f"--user={os.getuid()}"]
            queue = subprocess.run(listing, capture_output=True, text=True)
            if queue.returncode == 0:
                bar.update(len(ours - set(queue.stdout.split())) - bar.n)
            else:
                print(f"squeue failed, trying again: {queue.stderr.strip()}", file=sys.stderr)


def _succeeded(job: Command, handle: Any) -> bool:
    return job.is_done() if job.folder else last_error(handle.paths.stdout).endswith("successful completion")


def _error_of(job: Command, handle: Any) -> str:
    own = job.folder and last_error(job.folder / LOG_NAME)
    return f"{own or last_error(handle.paths.stdout) or 'it never started'} (see {handle.paths.stdout})"
