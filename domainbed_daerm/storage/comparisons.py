"""The folder of `daerm compare`: the names of its runs, and the file that notes what they are made from."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.errors import DaermError, refuse_later_version
from .files import write_text

NAME = "comparison.json"
VERSION = 2
RUN_NAME = re.compile(r"(?P<algorithm>.+)-trial\d+-(without-.+|group\d+)")
_LONGEST_NAME = 40


def write_description(folder: Path, description: Mapping[str, Any]) -> None:
    """Note what the folder's runs are made from.

    `description` has the options that all runs share, the `groups` of domains, and the `data_digest`.
    """
    write_text(folder / NAME, json.dumps({"version": VERSION, **description}))


def read_description(folder: Path) -> dict[str, Any]:
    """What was noted in this folder, or nothing if it holds no comparison."""
    path = folder / NAME
    try:
        description = dict(json.loads(path.read_bytes()))
        version = int(description["version"])
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise DaermError(f"Cannot read {path} ({error}). Delete it, and repeat `daerm compare`.") from error
    refuse_later_version(version, VERSION, path)
    return description


def group_names(groups: Sequence[Sequence[int]], domains: Sequence[str]) -> dict[int, str]:
    """By the index of each group's first domain, a name that any file system takes, and that tells the groups apart."""
    names = {}
    for first, *others in groups:
        name = re.sub(r"[^\w-]+", "_", domains[first])[:_LONGEST_NAME]
        names[first] = f"{name}-and-{len(others)}-more" if others else name
    if len({name.casefold() for name in names.values()}) < len(names):
        return {first: f"{first}-{name}" for first, name in names.items()}
    return names


def run_folder(folder: Path, method: str, trial: int, first_env: int, group_name: str) -> Path:
    """The folder of one run. One that an earlier release made is named by the index of its group's first domain."""
    numbered = folder / f"{method}-trial{trial}-group{first_env}"
    return numbered if numbered.exists() else folder / f"{method}-trial{trial}-without-{group_name}"


def runs_in(folder: Path) -> dict[Path, str]:
    """The folders of the comparison's runs, each with its algorithm."""
    matches = {run: RUN_NAME.fullmatch(run.name) for run in sorted(folder.glob("*")) if run.is_dir()}
    return {run: match["algorithm"] for run, match in matches.items() if match}
