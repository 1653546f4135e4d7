"""Finds the runs in some folders, and reads what each says about itself."""

import ast
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..core.errors import DaermError
from ..settings.metrics import ACCURACY, Metric
from ..storage import comparisons, provenance
from ..storage.models import SUPPORT_KEY
from .records import Record, names_a_job, read_run

_LITERAL_ARGS = ("trial_seed", "test_envs", "hparams_seed", "steps")


@dataclass(eq=False)
class Run:
    """One job's folder.

    Attributes
    ----------
    name
        What messages call it.
    args
        The job's flags, from its records or else from its log.
    records
        Empty if the job has not got as far as its first evaluation.
    data_digest, weights_digest
        Those of its dataset and of its backbone's weights, if it noted them.
    baseline, code_digest
        Those of its algorithm, if it noted them.
    working_folder
        The folder from which its relative paths start, or "" if that is not known.
    group
        If it belongs to a `daerm compare`, the domains on which that scores it.
    metric
        What the report selects by and shows. The job itself may have selected by another.
    unlike_rows
        The labels of the rows over which its gain is marked.
    """

    name: str
    folder: Path
    args: dict[str, Any]
    records: list[Record]
    is_done: bool
    data_digest: str | None = None
    weights_digest: str | None = None
    baseline: str | None = None
    code_digest: str | None = None
    working_folder: str = ""
    group: tuple[int, ...] | None = None
    metric: Metric = ACCURACY
    unlike_rows: set[str] = field(default_factory=set)

    @property
    def algorithm(self) -> str:
        """The algorithm's name."""
        return self.args["algorithm"]

    @property
    def is_from_domainbed(self) -> bool:
        """Whether DomainBed's train script made it, and not `daerm train`."""
        return "env_names" not in self.args

    @property
    def is_peer(self) -> bool:
        """Whether it is of one of scikit-learn's classifiers, which has neither settings nor steps."""
        return bool(self.args.get("is_peer"))

    @cached_property
    def given(self) -> dict[str, Any]:
        """Its --hparams."""
        try:
            return dict(json.loads(self.args.get("hparams") or "{}"))
        except (ValueError, TypeError):
            return {}

    @cached_property
    def hparams(self) -> dict[str, Any]:
        """All of its settings, as far as they are known."""
        recorded = self.records[0]["hparams"] if self.records else {}
        return self.given | recorded

    @property
    def support_sizes(self) -> dict[int, int]:
        """How many unlabelled inputs of each held-out domain it has seen, as far as its records say."""
        sizes = self.records[0].get(SUPPORT_KEY, self.hparams.get(SUPPORT_KEY)) if self.records else None
        return dict(zip(self.held_out, sizes)) if isinstance(sizes, list) else {}

    @property
    def held_out(self) -> tuple[int, ...]:
        """The domains that it does not train on, those that validate included."""
        return tuple(sorted(set(self.args["test_envs"])))

    @property
    def validation_envs(self) -> tuple[int, ...]:
        """The held-out domains that select its model, from `daerm train --val_envs`."""
        stated = self.args.get("val_envs")
        return tuple(env for env in self.held_out if isinstance(stated, list) and env in stated)

    @property
    def scored_envs(self) -> tuple[int, ...]:
        """The columns of the accuracy table for which it gives results."""
        if self.group is not None:
            return self.group
        if len(self.held_out) == 1 and not self.validation_envs:
            return self.held_out
        return ()

    @property
    def is_pair(self) -> bool:
        """Whether it holds out two domains, so that each can validate for the other."""
        return len(self.held_out) == 2 and not self.validation_envs and self.group is None

    def whole_path(self, path: object) -> str:
        """A path that the job was given, spelt so that it can be compared with another run's."""
        return os.path.normpath(os.path.join(self.working_folder, str(path)))

    def fate(self) -> str:
        """What became of a run that is not done, as the rest of a sentence."""
        with suppress(OSError):
            errors = (self.folder / "err.txt").read_text(errors="replace")
            if "Traceback" in errors:
                return f"failed with {errors.strip().splitlines()[-1]}"
        return "is still running, or was killed"


def find_runs(folders: Sequence[Path], warnings: list[str]) -> list[Run]:
    """Each folder is one run, or holds a run in each subfolder. A run that is given twice counts once."""
    candidates: dict[Path, Path] = {}
    for folder in folders:
        if not folder.is_dir():
            raise DaermError(f"There is no folder {folder}. Give a sweep's --output_dir.")
        subfolders = sorted(path for path in folder.iterdir() if path.is_dir())
        for candidate in [folder, *subfolders]:
            candidates.setdefault(candidate.resolve(), candidate)

    runs = []
    for candidate in candidates.values():
        records = read_run(candidate, warnings)
        args = records[0]["args"] if records else _args_in_log(candidate)
        if args is None:
            continue
        name = candidate.name if len(folders) == 1 else str(candidate)
        run = Run(name, candidate, args, records, is_done=(candidate / "done").exists())
        _add_provenance(run, warnings)
        run.group = _group_in_comparison(run)
        runs.append(run)
    return runs


def _args_in_log(folder: Path) -> dict[str, Any] | None:
    """DomainBed prints a job's arguments before anything can fail."""
    try:
        log = (folder / "out.txt").read_text(errors="replace")
        args: dict[str, Any] = dict(re.findall(r"^\t(\w+): (.*)$", log, re.MULTILINE))
        for name in args.keys() & _LITERAL_ARGS:
            args[name] = ast.literal_eval(args[name])
    except (OSError, ValueError, SyntaxError, TypeError):
        return None
    return args if names_a_job(args) else None


def _add_provenance(run: Run, warnings: list[str]) -> None:
    """Not every run has the file, and not every such file has digests."""
    try:
        about = json.loads((run.folder / provenance.NAME).read_bytes())
        identity = about.get("identity") or {}
        run.data_digest = _text_or_none(identity.get("data"))
        run.weights_digest = _text_or_none(identity.get("weights"))
        algorithm = about.get("algorithm") or {}
        run.baseline = _text_or_none(algorithm.get("baseline"))
        run.code_digest = _text_or_none(algorithm.get("code"))
        run.working_folder = _text_or_none(about.get("working_folder")) or ""
    except FileNotFoundError:
        pass
    except (OSError, ValueError, AttributeError):
        warnings.append(f"{run.name}/{provenance.NAME} cannot be read, so its data and weights are known only by name.")


def _text_or_none(value: object) -> str | None:
    return value if value and isinstance(value, str) else None


def _group_in_comparison(run: Run) -> tuple[int, ...] | None:
    if run.is_from_domainbed or run.validation_envs:
        return None
    description = comparisons.read_description(run.folder.resolve().parent)
    # The comparison's own `test_envs` are the domains that every run holds out, because they have no train rows.
    always_held_out = {int(env.removeprefix("index:")) for env in description.get("test_envs", [])}
    for group in description.get("groups", []):
        if always_held_out.union(group) == set(run.held_out):
            return tuple(group)
    return None
