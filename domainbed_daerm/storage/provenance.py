"""What a run was made with, in a file beside its records. The records themselves stay DomainBed's."""

import json
import os
import platform
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import torch

from .. import __version__
from .atomic import write_text

NAME, VERSION = "provenance.json", 1
REPEAT = "repeated-run"  # the folder of the command that repeats a run, which must not touch the original
_PACKAGES = ("torch", "torchvision", "timm", "numpy", "PIL")
_VARIABLES = ("DAERM_HOME", "DAERM_IMPORT", "DAERM_WORKERS", "DAERM_GRAPHS")


def write_provenance(folder: Path, words: list[str], device: torch.device, checkout: Path | None = None) -> None:
    """`words` follow `python`, and lack --output_dir."""
    variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    variables |= {"OMP_NUM_THREADS": str(torch.get_num_threads())} | ({"PYTHONPATH": str(checkout)} if checkout else {})
    command = ["env", *(f"{name}={value}" for name, value in variables.items()), "python", *words]
    versions = {name: str(sys.modules[name].__version__) for name in _PACKAGES if name in sys.modules}
    about = {
        "version": VERSION,
        "versions": {"domainbed-daerm": __version__, "python": platform.python_version(), **versions},
        "domainbed_commit": _commit(checkout) if checkout else None,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"cpu ({platform.machine()})",
        "working_folder": os.getcwd(),
        "command": shlex.join([*command, "--output_dir", REPEAT]),
    }
    write_text(folder / NAME, json.dumps(about, indent=2) + "\n")


def _commit(checkout: Path) -> str | None:
    """With "-modified" if a tracked file differs from it."""
    with suppress(OSError, subprocess.CalledProcessError):
        git = ["git", "--no-optional-locks", f"--git-dir={checkout / '.git'}", f"--work-tree={checkout}"]
        commit, changes = (
            subprocess.run([*git, *words], capture_output=True, text=True, check=True).stdout.strip()
            for words in (["rev-parse", "HEAD"], ["status", "--porcelain", "-uno"])
        )
        return commit + "-modified" * bool(changes)
    return None
