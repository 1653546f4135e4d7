"""One job's shell command, and what can be read from it."""

import json
import shlex
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from .needs import Needs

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
