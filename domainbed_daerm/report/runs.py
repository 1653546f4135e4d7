"""Finds the runs in some folders, and reads their records and what they say of their data."""

import ast
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from ..core.errors import DaermError
from ..settings.job import ACCURACY, AUROC, Metric
from ..storage import catalog, comparisons, provenance
from ..storage.models import SUPPORT_KEY

# Reads a run's records, which are the lines of DomainBed's results.jsonl.

Record = dict[str, Any]


def read_run(run: Path, warnings: list[str]) -> list[Record]:
    """The records of the run's last attempt, in the order of their steps.

    Parameters
    ----------
    run
        The run's folder.
    warnings
        Gets a sentence for each line that is skipped, and for each earlier attempt.
    """
    records: list[Record] = []
    for number, line in enumerate(_lines_of(run / "results.jsonl"), start=1):
        if not line.strip():
            continue
        record = _parsed(line)
        if record is None:
            warnings.append(f"{run.name}/results.jsonl, line {number}: skipped, since it is torn or is not a record.")
            continue
        if records and not _continues(records[-1], record):
            warnings.append(f"{run.name}/results.jsonl starts again at line {number}. Only the last attempt counts.")
            records = []
        records.append(record)
    return records


def env_count(record: Record) -> int:
    """The number of domains in the record's dataset."""
    count = 0
    while f"env{count}_out_acc" in record:
        count += 1
    return count


def score(record: Record, env: int, split: str, metric: Metric) -> float:
    """A metric, from 0 to 1, on a domain's "in" or "out" split. The AUROC of a split with one class is NaN."""
    value = record[f"env{env}_{split}_{metric.ending}"]
    return math.nan if value is None else value


def holds(record: Record, metric: Metric) -> bool:
    """Whether the record has this metric for every split, and for validation. DomainBed's have the accuracy alone."""
    if metric == ACCURACY:
        return True
    keys = [f"env{env}_{split}_{metric.ending}" for env in range(env_count(record)) for split in ("in", "out")]
    has_splits = all(key in record and (record[key] is None or _is_share(record[key])) for key in keys)
    return has_splits and _is_share(record.get(f"val_{metric.ending}"))


def has_auroc(record: Record, env: int) -> bool:
    """Whether a test domain has two classes or more. The record must hold the AUROC."""
    return not math.isnan(score(record, env, "in", AUROC))


def training_envs(record: Record) -> list[int]:
    """The domains that the run trained on."""
    return [env for env in range(env_count(record)) if env not in record["args"]["test_envs"]]


def names_a_job(args: dict[str, Any]) -> bool:
    """Whether a record's `args` say which job it is of."""
    test_envs = args.get("test_envs")
    if not isinstance(test_envs, list):
        return False
    has_names = isinstance(args.get("dataset"), str) and isinstance(args.get("algorithm"), str)
    numbers = [args.get("trial_seed"), args.get("hparams_seed"), *test_envs]
    return has_names and all(_is_index(number) for number in numbers)


def _lines_of(path: Path) -> list[bytes]:
    try:
        return path.read_bytes().splitlines()
    except FileNotFoundError:
        return []
    except OSError as error:
        raise DaermError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def _parsed(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict):
        return None
    record.setdefault("hparams", {})
    return record if _is_whole(record) else None


def _is_whole(record: Record) -> bool:
    args = record.get("args")
    if not isinstance(args, dict) or not names_a_job(args):
        return False
    if not isinstance(record["hparams"], dict) or not _is_index(record.get("step")):
        return False
    envs = range(env_count(record))
    if not set(args["test_envs"]) < set(envs):  # at least one domain is trained on
        return False
    scores = [record.get(f"env{env}_{split}_acc") for env in envs for split in ("in", "out")]
    return all(_is_share(score) for score in scores)


def _is_index(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_share(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 1


def _continues(previous: Record, record: Record) -> bool:
    """DomainBed appends to the file, also when a job starts over or another job is given the same folder."""
    names = ("dataset", "algorithm", "trial_seed", "hparams_seed", "test_envs")
    is_same_job = all(record["args"][name] == previous["args"][name] for name in names)
    return is_same_job and env_count(record) == env_count(previous) and record["step"] > previous["step"]


# Finds the runs in some folders, and reads what each says about itself.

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


# Which data each run was made from, and what the tables call that data and its domains.

# Where DomainBed's own image datasets lie in its --data_dir.
DOMAINBED_FOLDERS = {
    "PACS": "PACS",
    "VLCS": "VLCS",
    "OfficeHome": "office_home",
    "DomainNet": "domain_net",
    "TerraIncognita": "terra_incognita",
    "SVIRO": "sviro",
}
_DOMAIN_NAMES = {
    "RotatedDigits": [str(angle) for angle in range(0, 360, 30)],
    "RotatedMNIST": ["0", "15", "30", "45", "60", "75"],
    "ColoredMNIST": ["+90%", "+80%", "-90%"],
    "VLCS": ["C", "L", "S", "V"],
    "PACS": ["A", "C", "P", "S"],
    "OfficeHome": ["A", "C", "P", "R"],
    "TerraIncognita": ["L100", "L38", "L43", "L46"],
    "DomainNet": ["clip", "info", "paint", "quick", "real", "sketch"],
}
SHORT_DIGEST = 8  # characters


def dataset_labels(runs: Sequence[Run]) -> dict[Run, str]:
    """Each run's dataset in the tables.

    That is its name. Where digests show that one name stands for several datasets, each gets an addition that
    tells it from the others, as in "features (weak)".
    """
    by_name = defaultdict(list)
    for run in runs:
        by_name[run.args["dataset"]].append(run)

    labels: dict[Run, str] = {}
    for name, namesakes in by_name.items():
        by_digest = _grouped_by_digest(namesakes)
        if len(by_digest) == 1:
            labels |= dict.fromkeys(namesakes, name)
            continue
        for group, addition in zip(by_digest.values(), _telling_additions(by_digest)):
            labels |= dict.fromkeys(group, f"{name} ({addition})")
    return labels


def data_path(run: Run) -> str | None:
    """The file or folder that the run read, or None if it knew its data by name alone."""
    name = run.args["dataset"]
    data_dir = run.args.get("data_dir")
    if not data_dir:
        return None
    if run.is_from_domainbed:
        return run.whole_path(f"{data_dir}/{DOMAINBED_FOLDERS[name]}") if name in DOMAINBED_FOLDERS else None
    is_named = data_dir == name and (name in _DOMAIN_NAMES or name in catalog.entries())
    return None if is_named and name not in DOMAINBED_FOLDERS else run.whole_path(data_dir)


def domain_names(records: pd.DataFrame, dataset: str) -> list[str]:
    """The names of a dataset's domains, or their numbers if those are not known. `dataset` is as in the tables."""
    record = records[records["dataset"] == dataset]["record"].iloc[0]
    name = record["args"]["dataset"]
    entry = catalog.entries().get(name)
    names = record["args"].get("env_names") or (entry.domains if entry else _DOMAIN_NAMES.get(name))
    count = env_count(record)
    if isinstance(names, list) and len(names) == count:
        return [str(name) for name in names]
    return [str(env) for env in range(count)]


def _grouped_by_digest(runs: list[Run]) -> dict[str | None, list[Run]]:
    """A run without a digest joins the only dataset that it can be of. If several could be, it joins none."""
    groups: dict[str | None, list[Run]] = defaultdict(list)
    for run in runs:
        if run.data_digest is not None:
            groups[run.data_digest].append(run)
    paths = {digest: {data_path(run) for run in group} for digest, group in groups.items()}
    for run in runs:
        if run.data_digest is None:
            candidates = [digest for digest in paths if data_path(run) in paths[digest]] or list(paths)
            groups[candidates[0] if len(candidates) == 1 else None].append(run)
    return groups


def _telling_additions(by_digest: dict[str | None, list[Run]]) -> list[str]:
    """The data's folders if those differ, else the folders of the runs, else the starts of the digests."""
    first_runs = [group[0] for group in by_digest.values()]
    data_paths = [data_path(run) for run in first_runs]
    data_folders = [Path(path).parent for path in data_paths if path is not None]
    run_folders = [run.folder.resolve() for run in first_runs]
    sweep_folders = [folder.parent for folder in run_folders]
    choices = [data_folders, sweep_folders]
    if all(len(group) == 1 for group in by_digest.values()):
        choices.append(run_folders)
    for folders in choices:
        if len(set(folders)) == len(by_digest):
            return _shortest_distinct_ends(folders)
    return [f"digest {digest[:SHORT_DIGEST]}" if digest else "no digest" for digest in by_digest]


def _shortest_distinct_ends(folders: list[Path]) -> list[str]:
    """For /a/x/data and /a/y/data, that is x/data and y/data. The folders must differ."""
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return [str(Path(*folder.parts[-depth:])) for folder in folders]
