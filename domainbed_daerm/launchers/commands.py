"""A sweep's commands: what they say, their order, and their errors."""

import json
import re
import shlex
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

TRAIN_MODULE, LOG_NAME = "domainbed.scripts.train", "launcher.log"
_SRUN_EPILOGUE = re.compile(r"srun: (error: .*Exited with exit code|launch/slurm|Terminating)")
_DECIDE_PRETRAINING = ("dataset", "data_dir", "trial_seed", "test_envs", "holdout_fraction", "hparams")


@dataclass(frozen=True)
class Command:
    line: str

    @cached_property
    def call(self) -> list[str] | None:
        """The module and its arguments, if the command is a plain call of either driver."""
        with suppress(ValueError):
            words = shlex.split(self.line)
            if (words[:3] == ["python", "-m", TRAIN_MODULE] or self.is_own_training) and shlex.join(words) == self.line:
                return words[2:]
        return None

    @property
    def arguments(self) -> list[str] | None:
        """Those of DomainBed's train script."""
        return self.call[1:] if self.call and not self.is_own_training else None

    @cached_property
    def flags(self) -> dict[str, str]:
        flags: dict[str, list[str]] = {}
        values: list[str] = []
        with suppress(ValueError):
            for word in shlex.split(self.line):
                if word.startswith("--"):
                    name, equals, value = word[2:].partition("=")
                    values = flags[name] = [value] if equals else []
                else:
                    values.append(word)
        return {name: " ".join(values) for name, values in flags.items()}

    @property
    def folder(self) -> Path | None:
        return Path(self.flags["output_dir"]) if self.flags.get("output_dir") else None

    @property
    def is_own_training(self) -> bool:
        return self.line.startswith("python -m domainbed_daerm train ")

    @property
    def is_fast(self) -> bool:
        with suppress(ValueError, AttributeError):  # the job itself will say what is wrong with them
            return bool(json.loads(self.flags.get("hparams") or "{}").get("fast"))
        return False

    @property
    def shell_command(self) -> str:
        """With this Python in place of the one on PATH, which may not have the plugin."""
        program, space, rest = self.line.partition(" ")
        return shlex.quote(sys.executable) + space + rest if program == "python" else self.line

    def __str__(self) -> str:
        shown = [f"{key} {self.flags[key]}" for key in ("test_envs", "hparams_seed", "trial_seed") if key in self.flags]
        if "algorithm" not in self.flags or self.is_own_training:
            return str(self.folder) if self.is_own_training else self.line
        return f"{self.flags['algorithm']} on {self.flags.get('dataset')}, {', '.join(shown)} ({self.folder})"

    def is_done(self) -> bool:
        return self.folder is not None and (self.folder / "done").exists()

    def release(self) -> None:
        """Remove the folder if the job never started, so that the next `sweep launch` picks it up."""
        if self.folder is not None:
            with suppress(OSError):
                self.folder.rmdir()


def in_two_waves(jobs: list[Command]) -> tuple[list[Command], list[Command]]:
    """The second wave holds the jobs whose pretraining one of the first will have cached.

    In the first, the jobs that pretrain come ahead of those that need no pretraining.
    """
    from ..method.algorithms.registry import registered  # not at the top, which a compute node imports

    pretrain = {n for n, k in registered().items() if n != k.baseline and k.default_hparams(True)["proto_steps"]}
    leaders: dict[tuple[object, ...], Command] = {}
    independent, followers = [], []
    for job in jobs:
        if job.flags.get("algorithm") not in pretrain:
            independent.append(job)
        elif leaders.setdefault(tuple(job.flags.get(name) for name in _DECIDE_PRETRAINING), job) is not job:
            followers.append(job)
    return [*leaders.values(), *independent], followers


def log_tail(log: Path) -> str:
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(log.stat().st_size - 4000, 0))
        return file.read().decode(errors="replace")
    return ""


def last_error(log: Path) -> str:
    """For a Python job, its exception."""
    lines = [line.strip() for line in log_tail(log).splitlines() if line.strip()]
    return next((line for line in reversed(lines) if not _SRUN_EPILOGUE.match(line)), "")


def how_to_go_on(job: Command) -> str:
    return "repeat the command" if job.is_own_training else "run the sweep with `delete_incomplete`, then with `launch`"


def report_failures(failures: list[tuple[Command, str]], total: int) -> None:
    """Exits non-zero if there are any, which DomainBed's sweep never does by itself."""
    if failures:
        listed = "".join(f"\n  {job}\n    {error}" for job, error in failures)
        raise SystemExit(
            f"{len(failures)} of {total} jobs failed:{listed}\nFix the cause, then {how_to_go_on(failures[0][0])}."
        )
