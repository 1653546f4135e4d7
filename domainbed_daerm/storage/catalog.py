"""The datasets that `daerm dataset add` has given a name: one JSON file each."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from ..core.errors import DaermError, warn
from .atomic import write_text
from .home import home

VERSION = 2
_RESERVED = re.compile(
    r"RotatedDigits|Debug\d*|(Colored|Rotated)?MNIST|VLCS|PACS|OfficeHome|TerraIncognita|DomainNet|SVIRO"
    r"|WILDS(Camelyon|FMoW|Dataset|Environment)|Spawrious(Benchmark|[OM]2[OM]_\w+)|DATASETS|Dataset|Image|Subset"
)


@dataclasses.dataclass(frozen=True)
class Entry:
    """Where a dataset lies, and what DomainBed must know before it opens it. `skipped` are unreadable files.

    `reading` holds the options of a Reading. Version 1 had neither that nor `classes`.
    """

    name: str
    source: str
    domains: list[str]
    small: bool
    steps: int
    checkpoint_freq: int
    skipped: list[str]
    classes: list[str] = dataclasses.field(default_factory=list)
    reading: dict[str, Any] | None = None


def _file(name: str) -> Path:
    return home() / "datasets" / f"{name}.json"


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise DaermError(f"{name!r} cannot name a dataset. Start with a letter, and use only letters, digits and _.")
    if _RESERVED.fullmatch(name):
        raise DaermError(f"DomainBed already uses the name {name}. Choose another, such as My{name}.")


def add(entry: Entry) -> None:
    check_name(entry.name)
    write_text(_file(entry.name), json.dumps({"version": VERSION, **dataclasses.asdict(entry)}, indent=1))


def remove(name: str) -> None:
    check_name(name)
    try:
        _file(name).unlink()
    except OSError as error:
        raise DaermError(f"Cannot remove the dataset {name}: {error.strerror}. See `daerm dataset list`.") from error


def entries() -> dict[str, Entry]:
    found = {}
    for path in sorted(_file("any").parent.glob("*.json")):
        try:
            stored = json.loads(path.read_bytes())
            if stored.pop("version") > VERSION:
                raise ValueError("it comes from a later release")
            found[path.stem] = Entry(**{**stored, "name": path.stem})
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            # One bad entry must not stop every DomainBed job on this machine.
            warn(f"Ignoring {path} ({error}). Add it again, or upgrade domainbed-daerm.")
    return found
