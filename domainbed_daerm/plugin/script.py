"""What can be seen of DomainBed's train and sweep scripts while they run."""

import argparse
import errno
import json
import os
import sys
from pathlib import Path
from typing import Any

from ..core.errors import DaermError
from ..storage.models import SUPPORT_KEY


def in_stock_script() -> bool:
    """Whether this process is one of DomainBed's own jobs, whose numbers end up in tables."""
    main = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "").absolute()
    return main.name.startswith("train") and main.parent.parts[-2:] == ("domainbed", "scripts")


def script_variable(name: str) -> Any:
    """One of the script's global variables, or None if it has not set that yet or is not running."""
    return getattr(sys.modules["__main__"], name, None) if in_stock_script() else None


def script_args() -> argparse.Namespace | None:
    """The script's parsed flags."""
    return script_variable("args")


def given_hparams() -> dict[str, Any]:
    """The job's --hparams. DomainBed lays them over its registry's values, and then the two cannot be told apart."""
    text = getattr(script_args(), "hparams", None)
    return json.loads(text) if text and isinstance(text, str) else {}


def all_sweep_lines() -> list[str]:
    """The commands of all jobs of the running sweep. Its launcher gets only those that have no folder yet."""
    jobs = getattr(sys.modules["__main__"], "jobs", None)
    if not isinstance(jobs, list) or not all(hasattr(job, "command_str") for job in jobs):
        raise DaermError("It works only under `python -m domainbed.scripts.sweep launch`. Unset it for this script.")
    return [job.command_str for job in jobs]


def stop_if_folder_was_deleted() -> None:
    """The script would make its folder's files again, and end as done with part of its records."""
    if in_stock_script() and _log_is_deleted(sys.stdout) and _log_is_deleted(sys.stderr):
        raise DaermError(
            "This job's folder was deleted while it ran, as `sweep delete_incomplete` does to a live sweep. It stops, "
            "since it would end as done with part of its records. Launch the sweep again."
        )


def _log_is_deleted(stream: Any) -> bool:
    """DomainBed copies each stream to a log, which it holds open from the start as `stream.file`."""
    try:
        return hasattr(stream, "file") and os.fstat(stream.file.fileno()).st_nlink == 0
    except OSError as error:
        return error.errno in (errno.ESTALE, errno.ENOENT)  # it was deleted from another node


def note_supports(sizes: list[int]) -> None:
    """Put the sizes of the held-out domains' supports into the running job's `hparams`, and so into its records."""
    hparams = script_variable("hparams")
    if isinstance(hparams, dict):
        hparams[SUPPORT_KEY] = sizes
