"""The datasets that `daerm dataset add` has given a name: one JSON file each."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from ..core.errors import DaermError, refuse_later_version, warn
from .files import home, write_text
from .upgrades import upgraded_entry

VERSION = 3
# The names that DomainBed's `datasets` module holds, beside which an added dataset must find its place.
_RESERVED = re.compile(
    r"RotatedDigits|Debug\d*|(Colored|Rotated)?MNIST|VLCS|PACS|OfficeHome|TerraIncognita|DomainNet|SVIRO"
    r"|WILDS(Camelyon|FMoW|Dataset|Environment)|Spawrious(Benchmark|[OM]2[OM]_\w+)|DATASETS|Dataset|Image|Subset"
)


@dataclasses.dataclass(frozen=True)
class Entry:
    """Where a dataset lies, and what DomainBed must know before it opens it.

    Parameters
    ----------
    name, source
        The name that it was given, and the absolute path or pattern of its data.
    domains, classes
        Their names when it was added. `classes` is empty if they were not recorded.
    small
        Whether its inputs get a network that is trained from scratch.
    steps, checkpoint_freq
        The defaults of a run.
    skipped
        The unreadable files that it leaves out.
    reading
        The options of its `Reading`.
    """

    name: str
    source: str
    domains: list[str]
    small: bool
    steps: int
    checkpoint_freq: int
    skipped: list[str]
    classes: list[str] = dataclasses.field(default_factory=list)
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)


def check_name(name: str) -> None:
    """Refuse a name that cannot be that of a class in DomainBed's `datasets` module."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise DaermError(f"{name!r} cannot name a dataset. Start with a letter, and use only letters, digits and _.")
    if _RESERVED.fullmatch(name):
        raise DaermError(f"DomainBed already uses the name {name}. Choose another, such as My{name}.")


def add(entry: Entry) -> None:
    """Store `entry`, in place of any of the same name."""
    check_name(entry.name)
    stored = {"version": VERSION, **dataclasses.asdict(entry)}
    write_text(_file(entry.name), json.dumps(stored, indent=1))


def remove(name: str) -> None:
    """Forget the name. The data stays where it is."""
    check_name(name)
    try:
        _file(name).unlink()
    except OSError as error:
        raise DaermError(f"Cannot remove the dataset {name}: {error.strerror}. See `daerm dataset list`.") from error


def entries() -> dict[str, Entry]:
    """The added datasets, by name."""
    found = {}
    for path in sorted(_folder().glob("*.json")):
        try:
            found[path.stem] = _read_entry(path)
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            # One bad entry must not stop every DomainBed job on this machine.
            warn(f"Ignoring {path} ({error}). Add it again, or upgrade domainbed-daerm.")
    return found


def _read_entry(path: Path) -> Entry:
    stored = json.loads(path.read_bytes())
    refuse_later_version(stored["version"], VERSION, "It")
    fields = upgraded_entry(stored)
    fields["name"] = path.stem
    return Entry(**fields)


def _folder() -> Path:
    return home() / "datasets"


def _file(name: str) -> Path:
    return _folder() / f"{name}.json"
