"""The `slurm` launcher: job arrays through submitit.

Arrays run one after the other. That keeps one cap on running jobs across all of them, and no job is
given a GPU while the pretraining that it needs is still under way. Where the cluster admits fewer tasks
than there are jobs, each task runs several.
"""

import importlib.util
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import DaermError
from . import slurm_cluster
from .attempt import set_records_aside
from .commands import Command
from .failures import LOG_NAME, Failure, last_error, report_failures
from .slurm_arrays import Array, Task, split_into_arrays
from .slurm_config import SlurmConfig
from .slurm_task import SlurmTask

_QUEUE_LIMIT_ERROR = re.compile(r"Submit\w*Limit|MaxSubmit|job submit limit", re.IGNORECASE)
_REQUEUES_PER_JOB = 3  # a generous bound for submitit, since a task gives up on a slow job by itself


@dataclass(frozen=True)
class _QueuedTask:
    jobs: Task
    slurm_id: str  # such as 1234_5, for task 5 of array 1234
    log: Path


def launch(jobs: list[Command], must_wait: bool = False) -> None:
    """Submit the jobs. With `must_wait` or the option `wait`, also wait for them, and exit non-zero if any fails."""
    config = SlurmConfig.from_environment()
    waits = must_wait or config.wait
    if importlib.util.find_spec("submitit") is None:
        raise DaermError("It needs submitit. Install this package's [slurm] extra.")
    if not shutil.which("sbatch"):
        raise DaermError("There is no sbatch on PATH. Run the sweep on the cluster's login node.")
    # The logs can lie among the runs, since collect_results passes over a folder that has no results.jsonl.
    sweep_folder = jobs[0].folder.parent if jobs[0].folder else Path()
    submission = _Submission(config, (sweep_folder / "slurm_logs").absolute())
    try:
        submission.submit(jobs)
        if waits:
            slurm_cluster.wait_for({task.slurm_id for task in submission.tasks})
    except (KeyboardInterrupt, RuntimeError) as error:
        submission.cancel()
        cause = f"Slurm refused: {error.__cause__ or error}" if isinstance(error, RuntimeError) else "Interrupted"
        raise DaermError(
            f"{cause.strip()}\nAll of this launch's jobs are cancelled; finished ones are kept."
        ) from error
    if waits:
        report_failures(_failures_in(submission.tasks), len(jobs))


class _Submission:
    """The tasks that one launch has put into the queue."""

    def __init__(self, config: SlurmConfig, logs: Path) -> None:
        self.config = config
        self.logs = logs
        self.tasks: list[_QueuedTask] = []
        self.array_ids: list[str] = []

    def submit(self, jobs: list[Command]) -> None:
        """Queue all jobs, in fewer tasks each time that sbatch refuses so many."""
        array_limit = self.config.array_size or slurm_cluster.array_limit()
        room = min(self.config.max_queued or slurm_cluster.room_in_queue(), len(jobs))
        while not self._try_to_submit(split_into_arrays(jobs, array_limit, room)):
            self.cancel()
            room //= 2
            if room == 0:
                raise DaermError("Your account admits no more jobs. Launch again when some have ended.")
            print(f"Your account admits fewer jobs than that. Trying {room} tasks.")
            time.sleep(2)  # for the cancelled ones to leave the queue
        packed = f" in {len(self.tasks)} tasks" if len(self.tasks) < len(jobs) else ""
        ids = ", ".join(self.array_ids)
        print(f"Submitted {len(jobs)} jobs{packed} as Slurm jobs {ids}. Their logs are in {self.logs}.")

    def cancel(self) -> None:
        """Take all tasks out of the queue."""
        slurm_cluster.cancel(self.array_ids)
        self.tasks = []
        self.array_ids = []

    def _try_to_submit(self, arrays: list[Array]) -> bool:
        """False if that ran into an account's or a QOS's limit on queued jobs, which only sbatch is sure to know."""
        try:
            for array in arrays:
                self._submit_array(array)
        except RuntimeError as error:
            if _QUEUE_LIMIT_ERROR.search(f"{error} {error.__cause__}"):
                return False
            raise
        return True

    def _submit_array(self, array: Array) -> None:
        from submitit import SlurmExecutor

        config = self.config
        executor = SlurmExecutor(self.logs, max_num_timeout=_REQUEUES_PER_JOB * len(array[0]))
        executor.update_parameters(**config.parameters())
        if self.array_ids:
            executor.update_parameters(dependency=f"afterany:{self.array_ids[-1]}")
        handles = []
        with _apart_from_own_job(), executor.batch():
            for task in array:
                lines = [job.line for job in task]
                handles.append(executor.submit(SlurmTask(lines, os.getcwd(), config.cpus_per_task, config.time_min)))
        self.array_ids.append(handles[0].job_id.split("_")[0])
        self.tasks += [_QueuedTask(task, handle.job_id, handle.paths.stdout) for task, handle in zip(array, handles)]


@contextmanager
def _apart_from_own_job() -> Iterator[None]:
    """If the launcher itself runs in a job, that job's variables would set the resources of those that it submits."""
    from submitit.helpers import clean_env

    # These say where the cluster is, and what the user always asks of it.
    kept = {name: value for name, value in os.environ.items() if name.startswith(("SLURM_CONF", "SBATCH_"))}
    with clean_env():
        os.environ.update(kept)
        yield


def _failures_in(tasks: list[_QueuedTask]) -> list[Failure]:
    failures = []
    for task in tasks:
        for job in task.jobs:
            if not _succeeded(job, task):
                set_records_aside(job)
                failures.append((job, _error_of(job, task)))
    return failures


def _succeeded(job: Command, task: _QueuedTask) -> bool:
    if job.folder:
        return job.is_done()
    return last_error(task.log).endswith("successful completion")  # submitit's last words


def _error_of(job: Command, task: _QueuedTask) -> str:
    own_error = last_error(job.folder / LOG_NAME) if job.folder else ""
    error = own_error or last_error(task.log) or "it never started"
    return f"{error} (see {task.log})"
