"""What the benchmarks share: the DomainBed checkout, its commands, and the machine's description."""

import json
import os
import platform
import sys
from pathlib import Path
from typing import Any

import torch

from domainbed_daerm.core.processes import usable_cores
from domainbed_daerm.plugin.fit import find_checkout


def use_domainbed() -> None:
    """Make the checkout importable, here and in the jobs that this Python will run."""
    checkout = find_checkout()
    if checkout is None:
        sys.exit("No DomainBed checkout was found. Set DOMAINBED_DIR.")
    sys.path.insert(0, str(checkout))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def command(module: str, *words: str, **flags: Any) -> list[str]:
    """True gives a bare flag, a list several values, and a dict JSON."""
    parts = ["python", "-m", module, *words]
    for name, value in flags.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        parts += [f"--{name}", *(json.dumps(v) if isinstance(v, dict) else str(v) for v in values)]
    return parts


def hardware() -> str:
    """The machine and the versions, for a table's title."""
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    return f"{usable_cores()} {platform.machine()} cores, {gpu}, {versions}"
