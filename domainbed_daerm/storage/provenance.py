"""What a run was made with, in a file beside its records. The records themselves stay DomainBed's."""

import json
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

import torch

from .. import __version__
from .atomic import write_text

NAME = "provenance.json"
VERSION = 1
REPEAT = "repeated-run"  # the folder of the command that repeats a run, which must not touch the original
_PACKAGES = ("torch", "torchvision", "timm", "numpy", "PIL")
_VARIABLES = ("DAERM_HOME", "DAERM_IMPORT", "DAERM_WORKERS", "DAERM_GRAPHS")


def write_provenance(folder: Path, words: list[str], device: torch.device, checkout: Path | None = None) -> None:
    """Record the versions, the device and a command that repeats the run.

    Parameters
    ----------
    folder
        The run's folder.
    words
        What follows `python` in the run's command, without --output_dir.
    device
        Where the run trains.
    checkout
        DomainBed's folder, if its script drives the run.
    """
    about = {
        "version": VERSION,
        "versions": _versions(),
        "domainbed_commit": _commit(checkout) if checkout else None,
        "device": _device_name(device),
        "working_folder": os.getcwd(),
        "command": _repeating_command(words, checkout),
    }
    write_text(folder / NAME, json.dumps(about, indent=2) + "\n")


def _versions() -> dict[str, str]:
    """Those of this package, of Python, and of the libraries that the run has imported."""
    versions = {"domainbed-daerm": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        if name in sys.modules:
            versions[name] = str(sys.modules[name].__version__)
    return versions


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu ({platform.machine()})"


def _repeating_command(words: list[str], checkout: Path | None) -> str:
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    variables["OMP_NUM_THREADS"] = str(torch.get_num_threads())  # the number of threads changes the rounding
    if checkout:
        variables["PYTHONPATH"] = str(checkout)
    assignments = [f"{name}={value}" for name, value in variables.items()]
    return shlex.join(["env", *assignments, "python", *words, "--output_dir", REPEAT])


def _commit(checkout: Path) -> str | None:
    """The checkout's commit, with "-modified" if a tracked file differs from it. None if git cannot tell."""
    try:
        commit = _git(checkout, "rev-parse", "HEAD")
        changes = _git(checkout, "status", "--porcelain", "--untracked-files=no")
    except (OSError, subprocess.CalledProcessError):
        return None
    return f"{commit}-modified" if changes else commit


def _git(checkout: Path, *arguments: str) -> str:
    # Naming .git keeps git from finding a repository further up. Without optional locks, it writes nothing there.
    command = ["git", "--no-optional-locks", f"--git-dir={checkout / '.git'}", f"--work-tree={checkout}", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
