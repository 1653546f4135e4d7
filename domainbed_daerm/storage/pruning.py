"""What a pruned sweep keeps beside its runs: a ledger for each command, and the probes.

Probes lie deeper than runs, so `collect_results` does not find their records.
"""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from ..core.errors import DaermError, refuse_later_version
from .files import write_text

VERSION = 1
_LEDGERS = Path("pruning")
_PROBES = _LEDGERS / "probes"
State = Literal["undecided", "chosen", "stopped"]


@dataclass
class Entry:
    """What pruning has done with one job.

    Attributes
    ----------
    steps
        Those of the whole job.
    state
        "chosen" if it is to run to the end, "stopped" if its draw was beaten, and otherwise "undecided".
    probes
        The steps of each of its probes that has finished.
    failures, error
        In how many launches its latest probe has failed, and the last line of that probe's log.
    """

    dataset: str
    algorithm: str
    trial: int
    test_envs: tuple[int, ...]
    draw: int
    steps: int
    state: State = "undecided"
    probes: list[int] = field(default_factory=list)
    failures: int = 0
    error: str = ""


@dataclass
class Ledger:
    """The `selection` method that pruned, and an entry for each job that it reads, by the name of the job's folder."""

    selection: str
    jobs: dict[str, Entry]


def ledger_path(sweep: Path, selection: str, names: Iterable[str]) -> Path:
    """Each set of jobs has its own ledger, since several commands may launch into one folder at the same time."""
    digest = hashlib.sha256(" ".join(sorted(names)).encode()).hexdigest()[:12]
    return sweep / _LEDGERS / f"{selection}-{digest}.json"


def write_ledger(path: Path, ledger: Ledger) -> None:
    """Store the ledger at a `ledger_path`."""
    write_text(path, json.dumps({"version": VERSION, **asdict(ledger)}) + "\n")


def read_ledger(path: Path) -> Ledger:
    """The ledger in this file."""
    try:
        stored = json.loads(path.read_bytes())
        refuse_later_version(stored["version"], VERSION, path)
        return msgspec.convert(stored, Ledger)
    except DaermError:
        raise
    except (OSError, ValueError, TypeError, KeyError, msgspec.ValidationError) as error:
        raise DaermError(
            f"Cannot read {path} ({error}). Delete it, and repeat the sweep's `launch` with DAERM_PRUNE."
        ) from error


def ledgers_in(sweep: Path) -> list[Ledger]:
    """The ledgers of all commands that have pruned this sweep."""
    return [read_ledger(path) for path in sorted((sweep / _LEDGERS).glob("[!.]*.json"))]


def probe_folder(sweep: Path, name: str, steps: int) -> Path:
    """Where the job with the folder `name` runs for just so many steps."""
    return sweep / _PROBES / f"{name}-{steps}"


def folders_beside(folder: Path) -> list[Path]:
    """The folders of all runs and probes of the sweep to which this run or probe belongs."""
    is_probe = folder.parent.parts[-2:] == _PROBES.parts
    sweep = folder.parents[2] if is_probe else folder.parent
    return [*sweep.iterdir(), *(sweep / _PROBES).glob("*")]
