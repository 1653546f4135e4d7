"""The file in which `daerm compare` notes what the runs in its folder are made from."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..core.errors import DaermError
from .atomic import write_text

NAME = "comparison.json"
VERSION = 1


def write_description(folder: Path, description: Mapping[str, Any]) -> None:
    """`description` has the options that all runs share, the data's fingerprints, and the `groups` of domains."""
    write_text(folder / NAME, json.dumps({"version": VERSION, **description}))


def read_description(folder: Path) -> dict[str, Any]:
    """What was noted in this folder, or nothing if it holds no comparison."""
    path = folder / NAME
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise DaermError(f"Cannot read {path} ({error}). Delete it, and repeat `daerm compare`.") from error


def differences(folder: Path, description: Mapping[str, Any]) -> list[str]:
    """The entries in which the comparison in this folder differs from `description`."""
    as_stored = json.loads(json.dumps({"version": VERSION, **description}))
    return [name for name, value in read_description(folder).items() if value != as_stored.get(name)]
