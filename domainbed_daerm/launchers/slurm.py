"""The `slurm` launcher: its options, what it asks of the cluster, and the job arrays that it submits."""

import importlib.util
import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core.errors import DaermError
from ..core.progress import progress
from ..data.text import read_config
from ..settings.validation import Setting, declarations, declare, validated
from .commands import LOG_NAME, Command, Failure, in_two_waves, last_error, report_failures, set_records_aside
from .slurm_task import SlurmTask

# The `slurm` launcher's options: a TOML or JSON file named by DAERM_SLURM_CONFIG, then DAERM_SLURM_<OPTION>.

_PREFIX = "DAERM_SLURM_"


@dataclass(frozen=True)
class SlurmConfig:
    """What each job asks of the cluster, and how the jobs are queued. sweeps/slurm.toml explains the options."""

    partition: str = ""
    account: str = ""
    qos: str = ""
    constraint: str = ""
    gpus: int = declare(1, ge=0)
    cpus: int = declare(8, ge=1)
    mem_gb: int = declare(32, ge=0)
    time_min: int = declare(720, ge=1)
    max_running: int = declare(64, ge=1)
    array_size: int = declare(0, ge=0)  # 0: ask the cluster
    max_queued: int = declare(0, ge=0)  # 0: ask the cluster
    wait: bool = False
    setup: list[str] = field(default_factory=list)  # shell lines to run before each job
    sbatch: dict[str, Any] = field(default_factory=dict)  # any other sbatch options

    @classmethod
    def from_environment(cls) -> "SlurmConfig":
        """The file's options, with those of the environment variables on top."""
        variables = {}
        for variable, text in os.environ.items():
            if variable.startswith(_PREFIX) and text:
                variables[variable.removeprefix(_PREFIX).lower()] = text
        file = variables.pop("config", None)
        options = read_config(Path(file).expanduser()) if file else {}
        declared = declarations(cls)
        for name, text in variables.items():
            options[name] = _parsed(text, declared.get(name))
        return cls(**validated(options, declared, "Slurm option"))

    @property
    def cpus_per_task(self) -> int:
        """The cores of one job, whichever option gives them."""
        return int(self._own_options.get("cpus_per_task", self.cpus))

    @property
    def _own_options(self) -> dict[str, Any]:
        """`sbatch`, in submitit's spelling. In another, an option would stand in the script beside ours."""
        return {name.lstrip("-").replace("-", "_"): value for name, value in self.sbatch.items()}

    def parameters(self) -> dict[str, Any]:
        """The arguments of submitit's `SlurmExecutor.update_parameters`. What `sbatch` gives replaces ours."""
        own = self._own_options
        if "time" in own:
            raise DaermError("Give the time limit as `time_min`, and not in `sbatch`, since a task plans by it.")
        parameters = {
            "job_name": "daerm",
            "time": self.time_min,
            "cpus_per_task": self.cpus_per_task,
            "srun_args": [f"--cpus-per-task={self.cpus_per_task}"],  # since Slurm 22.05, srun does not inherit it
            "array_parallelism": self.max_running,
            "setup": self.setup,
            "stderr_to_stdout": True,
            "additional_parameters": {"requeue": True, **own},
        }
        # An empty name, or a size of 0, leaves the choice to the cluster.
        optional = {
            "partition": self.partition,
            "account": self.account,
            "qos": self.qos,
            "constraint": self.constraint,
            "gpus_per_node": self.gpus,
            "mem": f"{self.mem_gb}G" if self.mem_gb else None,
        }
        if own.keys() & {"gpus", "gpus_per_task"} or "gpu" in str(own.get("gres")):
            del optional["gpus_per_node"]
        if own.keys() & {"mem_per_cpu", "mem_per_gpu"}:
            del optional["mem"]
        return parameters | {name: value for name, value in optional.items() if value}


def _parsed(text: str, option: Setting | None) -> Any:
    """A variable's value. Text that does not parse stays text, and validation then says what was expected."""
    if option is None or option.kind is str:
        return text
    try:
        return json.loads(text.lower() if option.kind is bool else text)
    except ValueError:
        return text


# What we ask of a Slurm cluster through its own commands: its limits, its queue, and to cancel.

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


# Packs jobs into Slurm's tasks, and tasks into its job arrays.

Task = list[Command]  # jobs that run one after the other in one allocation
Array = list[Task]


def split_into_arrays(jobs: list[Command], limit: int, room: int) -> list[Array]:
    """The arrays, in the order in which they are to run.

    Parameters
    ----------
    limit
        The most tasks in one array.
    room
        The most tasks in all arrays together.
    """
    first_wave, second_wave = in_two_waves(jobs)
    has_two_waves = bool(second_wave) and room > 1
    waves = [first_wave, second_wave] if has_two_waves else [first_wave + second_wave]

    jobs_per_task = 1
    while sum(math.ceil(len(wave) / jobs_per_task) for wave in waves) > room:
        jobs_per_task += 1

    arrays = []
    for wave in waves:
        task_count = math.ceil(len(wave) / jobs_per_task)
        # Dealt like cards, so that the jobs at the head of the wave, which pretrain, start at once.
        tasks = [wave[start::task_count] for start in range(task_count)]
        arrays += [tasks[start : start + limit] for start in range(0, task_count, limit)]
    return arrays


# The `slurm` launcher: job arrays through submitit.
#
# Arrays run one after the other. That keeps one cap on running jobs across all of them, and no job is
# given a GPU while the pretraining that it needs is still under way. Where the cluster admits fewer tasks
# than there are jobs, each task runs several.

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
            wait_for({task.slurm_id for task in submission.tasks})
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
        largest_array = self.config.array_size or array_limit()
        room = min(self.config.max_queued or room_in_queue(), len(jobs))
        while not self._try_to_submit(split_into_arrays(jobs, largest_array, room)):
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
        cancel(self.array_ids)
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
