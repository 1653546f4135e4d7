"""Reads why a job failed from its log, and tells the user."""

import re
from pathlib import Path

from .commands import Command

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
