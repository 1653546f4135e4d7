"""Reads a run's records, which are the lines of DomainBed's results.jsonl."""

import json
import math
from pathlib import Path
from typing import Any

from ..core.errors import DaermError
from ..settings.metrics import ACCURACY, AUROC, Metric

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
