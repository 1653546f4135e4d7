"""The file in which `daerm compare` notes what the runs in its folder are made from."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.errors import DaermError
from .atomic import write_text

NAME = "comparison.json"
VERSION = 2
RUN_NAME = re.compile(r"(?P<algorithm>.+)-trial\d+-group\d+")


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
    if version > VERSION:
        raise DaermError(f"{path} has a format version from a later release. Upgrade domainbed-daerm.")
    return description


def runs_in(folder: Path) -> dict[Path, str]:
    """The folders of the comparison's runs, each with its algorithm."""
    matches = {run: RUN_NAME.fullmatch(run.name) for run in sorted(folder.glob("*")) if run.is_dir()}
    return {run: match["algorithm"] for run, match in matches.items() if match}
