"""A job as both launchers see it: its command and needs, its attempts, and its failure."""

import json
import math
import re
import shlex
import sys
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..core.progress import note
from ..storage.files import Lock

# What a job needs of the machine, and of other jobs. It follows from the job's resolved settings.

GIB = 2**30
# Rough peaks of one job on a CPU. A ResNet-50 step on 96 images of 224 by 224 holds about 9 GiB of activations.
SMALL_JOB = 1 * GIB
MEDIUM_JOB = 4 * GIB
LARGE_JOB = 16 * GIB
_ROWS_OF_A_USUAL_STEP = 96
_USUAL_SIDE = 224
# These say how a prototype is used, so jobs that differ only in them share one Φ.
_AFTER_PRETRAINING = ("proto_standardize", "proto_scale", "proto_gain", "proto_redraw")


@dataclass(frozen=True)
class Needs:
    """What a launcher must know of a job before it starts.

    Attributes
    ----------
    memory
        The job's peak on a CPU, in bytes.
    rows_per_step
        The inputs in one training step. The job's memory on a GPU grows with them.
    pretraining
        A key that is equal among the jobs that share one cached pretraining, or None if the job has none to share.
    wants_gpu
        False if the job was told to stay on the CPU.
    """

    memory: int = SMALL_JOB
    rows_per_step: int = 1
    pretraining: str | None = None
    wants_gpu: bool = True


def memory_with_backbone(backbone: str, rows_per_step: int, side: int) -> int:
    """The peak on a CPU, in bytes, of a job that trains a pretrained backbone on images of `side` by `side`."""
    if side <= _USUAL_SIDE // 2:
        usual_peak = MEDIUM_JOB  # a quarter of the pixels, or fewer
    else:
        usual_peak = MEDIUM_JOB if backbone.startswith("resnet18") else LARGE_JOB
    # Activations grow with the pixels of a step.
    relative_pixels = (rows_per_step / _ROWS_OF_A_USUAL_STEP) * (side / _USUAL_SIDE) ** 2
    return int(usual_peak * max(relative_pixels, 1))


def pretraining_key(hparams: Mapping[str, Any], training_data: object) -> str | None:
    """The `pretraining` of an adaptive algorithm's job.

    Parameters
    ----------
    hparams
        The job's settings, with its algorithm's defaults for its network filled in.
    training_data
        Any JSON value that is equal among jobs with the same training inputs.
    """
    if not hparams.get("proto_steps"):
        return None
    if hparams.get("proto_source") in ("none", "mean"):
        return None  # the first has no Φ, and the second's depends on the job's draw
    names = [name for name in hparams if name.startswith("proto_") and name not in _AFTER_PRETRAINING]
    names += ["backbone", "backbone_weights", "image_size"]
    return json.dumps([training_data, {name: hparams.get(name) for name in names}], sort_keys=True)


# One job's shell command, and what can be read from it.

TRAIN_MODULE = "domainbed.scripts.train"


@dataclass(frozen=True)
class Command:
    """The shell line that starts a job. It may be any command, though most call one of the two drivers."""

    line: str
    needs: Needs = field(default_factory=Needs)

    @cached_property
    def words(self) -> list[str]:
        """The line as the shell splits it, or nothing if its quotes do not match."""
        try:
            return shlex.split(self.line)
        except ValueError:
            return []

    @cached_property
    def flags(self) -> dict[str, str]:
        """Each flag's name without its dashes, and its values joined by spaces."""
        flags: dict[str, list[str]] = {}
        values: list[str] = []
        for word in self.words:
            if word.startswith("--"):
                name, equals_sign, value = word.removeprefix("--").partition("=")
                values = [value] if equals_sign else []
                flags[name] = values
            else:
                values.append(word)
        return {name: " ".join(values) for name, values in flags.items()}

    @property
    def is_domainbed_training(self) -> bool:
        """Whether it calls DomainBed's train script."""
        return self.words[:3] == ["python", "-m", TRAIN_MODULE]

    @property
    def is_own_training(self) -> bool:
        """Whether it calls `daerm train`."""
        return self.words[:4] == ["python", "-m", "domainbed_daerm", "train"]

    @property
    def call(self) -> list[str] | None:
        """The module and its arguments, if the line calls a driver and leaves nothing for a shell to expand."""
        calls_a_driver = self.is_domainbed_training or self.is_own_training
        if calls_a_driver and shlex.join(self.words) == self.line:
            return self.words[2:]
        return None

    @property
    def folder(self) -> Path | None:
        """The job's --output_dir."""
        output_dir = self.flags.get("output_dir")
        return Path(output_dir) if output_dir else None

    @property
    def is_fast(self) -> bool:
        """Whether its --hparams turn `fast` on."""
        try:
            return bool(json.loads(self.flags.get("hparams") or "{}").get("fast"))
        except (ValueError, AttributeError):
            return False  # the job itself will say what is wrong with them

    @property
    def shell_command(self) -> str:
        """The line with this Python in place of the one on PATH, which may not have the plugin."""
        program, space, rest = self.line.partition(" ")
        if program != "python":
            return self.line
        return shlex.quote(sys.executable) + space + rest

    def __str__(self) -> str:
        if self.is_own_training:
            return str(self.folder)
        flags = self.flags
        if "algorithm" not in flags:
            return self.line
        details = [f"{name} {flags[name]}" for name in ("test_envs", "hparams_seed", "trial_seed") if name in flags]
        return f"{flags['algorithm']} on {flags.get('dataset')}, {', '.join(details)} ({self.folder})"

    def is_done(self) -> bool:
        """Whether the job has left the `done` file that both drivers write last."""
        return self.folder is not None and (self.folder / "done").exists()

    def release(self) -> None:
        """Remove the folder if the job never started, so that the next `sweep launch` picks it up."""
        if self.folder is not None:
            with suppress(OSError):
                self.folder.rmdir()


# The order of jobs, such that none holds a GPU while it waits for another's pretraining.


def in_two_waves(jobs: list[Command]) -> tuple[list[Command], list[Command]]:
    """Split the jobs into those that can start at once, and those that are better started later.

    Returns
    -------
    first
        One job for each pretraining, followed by the jobs that need none.
    second
        The jobs whose pretraining one of the first wave will have cached.
    """
    leaders: dict[str, Command] = {}
    independent = []
    followers = []
    for job in jobs:
        pretraining = job.needs.pretraining
        if pretraining is None:
            independent.append(job)
        elif pretraining in leaders:
            followers.append(job)
        else:
            leaders[pretraining] = job
    return [*leaders.values(), *independent], followers


# Reads why a job failed from its log, and tells the user.

LOG_NAME = "launcher.log"
Failure = tuple[Command, str]  # a job, and its error

_TAIL_BYTES = 4000
_SRUN_EPILOGUE = re.compile(r"srun: (error: .*Exited with exit code|launch/slurm|Terminating)")


class JobsFailed(SystemExit):
    """Every job has had its turn, and some have failed. Any other exit of a launcher means that it was cut short."""


def log_tail(log: Path) -> str:
    """The end of a log, or nothing if it cannot be read."""
    try:
        with log.open("rb") as file:
            file.seek(max(log.stat().st_size - _TAIL_BYTES, 0))
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def last_error(log: Path) -> str:
    """The last line that the job itself wrote. For a Python job, that is its exception."""
    for line in reversed(log_tail(log).splitlines()):
        text = line.strip()
        if text and not _SRUN_EPILOGUE.match(text):
            return text
    return ""


def how_to_go_on(job: Command) -> str:
    """What the user does to run the jobs that have not finished."""
    if job.is_own_training:
        return "repeat the command"
    return "run the sweep with `delete_incomplete`, then with `launch`"


def report_failures(failures: list[Failure], total: int) -> None:
    """List the failed jobs and exit non-zero, which DomainBed's sweep never does by itself."""
    if not failures:
        return
    listed = "".join(f"\n  {job}\n    {error}" for job, error in failures)
    first_job, _ = failures[0]
    raise JobsFailed(f"{len(failures)} of {total} jobs failed:{listed}\nFix the cause, then {how_to_go_on(first_job)}.")


# One try at a job, and its hold on the job's folder.
#
# `sweep delete_incomplete` removes the folders of queued and running jobs too, and the next `launch` starts them again.
# So two commands can meet in one folder, and neither may touch the other's records.

_LOCK_NAME = ".attempt.lock"
_TOKEN_NAME = ".attempt"


class Attempt:
    """Holds the folder's lock from `begin` to `end`.

    It also writes a token there. If the token has changed by the end, the folder was deleted and made anew, and now
    belongs to another attempt.
    """

    def __init__(self, job: Command) -> None:
        self.job = job
        self._token = uuid.uuid4().hex
        self._lock = Lock(job.folder / _LOCK_NAME) if job.folder else None

    def begin(self) -> bool:
        """Claim the folder. Returns False if the job is done, or another attempt is at work on it."""
        folder = self.job.folder
        if folder is None or self._lock is None:
            return True
        with suppress(OSError):  # the job will meet the same fault, and report it
            folder.mkdir(parents=True, exist_ok=True)
            if self.job.is_done() or not self._lock.acquire(0):
                return False
            (folder / _TOKEN_NAME).write_text(self._token)
            self._set_partial_records_aside(folder)
        return not self.job.is_done()

    def end(self) -> None:
        """Give the folder back. If the job did not finish, its records are set aside."""
        folder = self.job.folder
        if folder is None or self._lock is None:
            return
        with suppress(OSError):
            token = (folder / _TOKEN_NAME).read_text()
            if token in (self._token, ""):  # on a full disk the token could not be written
                self._set_partial_records_aside(folder)
                (folder / _TOKEN_NAME).unlink()
        self._lock.release()

    def _set_partial_records_aside(self, folder: Path) -> None:
        """DomainBed appends to results.jsonl, and collect_results counts unfinished jobs like finished ones."""
        records = folder / "results.jsonl"
        if self.job.is_done() or not records.exists():
            return
        number = 1
        while (folder / f"results.attempt{number}.jsonl").exists():
            number += 1
        records.rename(folder / f"results.attempt{number}.jsonl")


def set_records_aside(job: Command) -> None:
    """Do what an attempt could not, because it was killed outright. A live attempt's records stay."""
    attempt = Attempt(job)
    if attempt.begin():
        attempt.end()


def wait_for_attempt(job: Command) -> None:
    """Return when no attempt is at work on the job."""
    if job.folder is None or job.is_done():
        return
    lock = Lock(job.folder / _LOCK_NAME)
    with suppress(OSError):  # it has no folder, and so no attempt
        if not lock.acquire(0):
            note(f"Waiting for {job}, which another launch is running.")
            lock.acquire(math.inf)
    lock.release()
