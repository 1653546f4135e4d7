"""What a run was made with, in a file beside its records. The records themselves stay DomainBed's."""

import json
import os
import platform
import shlex
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..core.errors import DaermError, refuse_later_version
from .files import write_text
from .upgrades import upgraded_provenance

NAME = "provenance.json"
VERSION = 2
REPEAT = "repeated-run"  # the folder of the command that repeats a run, which must not touch the original
_PACKAGES = ("torch", "torchvision", "timm", "numpy", "PIL")
_VARIABLES = ("DAERM_HOME", "DAERM_IMPORT", "DAERM_WORKERS", "DAERM_GRAPHS")


def write_provenance(
    folder: Path, words: list[str], device: torch.device, made_from: Mapping[str, Any], checkout: Path | None = None
) -> None:
    """Record what the run is made from, the versions, the device and a command that repeats the run.

    Parameters
    ----------
    folder
        The run's folder.
    words
        What follows `python` in the run's command, without --output_dir.
    device
        Where the run trains.
    made_from
        `identity` has the digests of the `data` and of the `weights`, and `sources` what the job calls each of them.
        `algorithm` has its `name`, its `baseline` and a digest of its `code`.
        `daerm train` adds the `settings` that it hands to the algorithm.
    checkout
        DomainBed's folder, if its script drives the run.
    """
    about = {
        "version": VERSION,
        **made_from,
        "versions": _versions(),
        "domainbed_commit": _commit(checkout) if checkout else None,
        "device": _device_name(device),
        "working_folder": os.getcwd(),
        "command": _repeating_command(words, checkout),
    }
    write_text(folder / NAME, json.dumps(about, indent=2) + "\n")


def read_provenance(folder: Path) -> dict[str, Any]:
    """The provenance of the run in this folder, in today's form. Of a run without one, nothing is known."""
    path = folder / NAME
    try:
        stored = dict(json.loads(path.read_bytes()))
        version = int(stored["version"])
    except FileNotFoundError:
        return upgraded_provenance({})
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise DaermError(f"Cannot read {path} ({error}). Restore it, or delete it to go on unchecked.") from error
    refuse_later_version(version, VERSION, path)
    return upgraded_provenance(stored)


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
