"""Reads run folders into pandas."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from ..core.errors import DaermError
from .doubts import JOB, doubt_about_run, doubts_about_pooling
from .variants import labelled


@dataclass
class Sweep:
    """`records` has a row per record: the JOB columns, `baseline`, `run`, `step`, `done`, `marked`, `record`.

    `failures` gives, for jobs that began but did not finish, what their logs say. `doubts` says why runs are marked.
    """

    records: pd.DataFrame
    failures: dict[tuple[Any, ...], str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


def read_sweep(*folders: Path) -> Sweep:
    """Each folder is one run, or holds a run in each subfolder."""
    warnings: list[str] = []
    found = [(name, run, read_run(run, warnings)) for run, name in _runs_in(folders).items()]
    known = [(*run, args) for run in found if (args := run[2][0]["args"] if run[2] else _args_in_log(run[1]))]
    rows, failures, doubts = [], {}, list[tuple[list[str], str]]()
    for (name, run, records, args), (label, baseline) in zip(known, labelled([run[3] for run in known])):
        done = (run / "done").exists()
        rows += [(*_job_of(r["args"] | {"algorithm": label}), baseline, name, r["step"], done, r) for r in records]
        if not done:
            failures[_job_of(args | {"algorithm": label})] = f"{name} {_fate(run)}"
        if records and (doubt := doubt_about_run(records, done)):
            doubts.append(([name], f"{name} {doubt}."))
    if empty := [folder for folder in folders if not any(r and folder in (run, run.parent) for _, run, r in found)]:
        causes = "".join(f"\n  {text}" for text in [*failures.values(), *warnings][:10])
        message = f"There are no records in {empty[0]} or its subfolders."
        if not rows:
            raise DaermError(f"{message} Give a sweep's --output_dir.{causes}")
        warnings.append(message)
    table = pd.DataFrame(rows, columns=[*JOB, "baseline", "run", "step", "done", "record"])
    runs = table.drop_duplicates("run")
    for dataset, group in runs.groupby("dataset"):
        if len({env_count(record) for record in group["record"]}) > 1:
            raise DaermError(f"The runs on {dataset} differ in their number of domains. Report on them separately.")
    doubts += doubts_about_pooling(runs)
    marked = table["run"].isin({run for concerned, _ in doubts for run in concerned})
    return Sweep(table.assign(marked=marked), failures, warnings, [reason for _, reason in doubts])


def _runs_in(folders: tuple[Path, ...]) -> dict[Path, str]:
    """With a name for each. One that is given twice counts once."""
    runs: dict[Path, Path] = {}
    for folder in folders:
        if not folder.is_dir():
            raise DaermError(f"There is no folder {folder}. Give a sweep's --output_dir.")
        for run in [folder, *sorted(path for path in folder.iterdir() if path.is_dir())]:
            runs.setdefault(run.resolve(), run)
    return {run: run.name if len(folders) == 1 else str(run) for run in runs.values()}


def read_run(run: Path, warnings: list[str]) -> list[dict[str, Any]]:
    """The records of the run's last attempt."""
    records: list[dict[str, Any]] = []
    for number, line in _lines(run / "results.jsonl"):
        record = _parse(line)
        if record is None:
            warnings.append(f"{run.name}/results.jsonl, line {number}: skipped, since it is torn or is not a record.")
            continue
        if records and record["step"] <= records[-1]["step"]:
            warnings.append(f"{run.name}/results.jsonl starts again at line {number}. Only the last attempt counts.")
            records = []
        records.append(record)
    return records


def env_count(record: dict[str, Any]) -> int:
    return next(env for env in range(len(record) + 1) if f"env{env}_out_acc" not in record)


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return
    except OSError as error:
        raise DaermError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    yield from ((number, line) for number, line in enumerate(content.splitlines(), start=1) if line.strip())


def _parse(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        record = json.loads(line)
        dataset, algorithm, trial, test_envs, draw = _job_of(record["args"])
        count = env_count(record)
        scores = [record[f"env{env}_{split}_acc"] for env in range(count) for split in ("in", "out")]
        if (
            all(type(number) is int and 0 <= number < 2**63 for number in (trial, draw, record["step"], *test_envs))
            and all(isinstance(name, str) for name in (dataset, algorithm))
            and max(test_envs, default=0) < count > len(test_envs)
            and all(type(score) in (int, float) and 0 <= score <= 1 for score in scores)
            and isinstance(record.setdefault("hparams", {}), dict)
        ):
            return record
    return None


def _job_of(args: dict[str, Any]) -> tuple[Any, ...]:
    test_envs = tuple(sorted(set(args["test_envs"])))
    return args["dataset"], args["algorithm"], args["trial_seed"], test_envs, args["hparams_seed"]


def _args_in_log(run: Path) -> dict[str, Any] | None:
    """DomainBed prints a job's arguments before anything can fail."""
    with suppress(OSError, KeyError, ValueError, SyntaxError, TypeError):
        args: dict[str, Any] = dict(re.findall(r"^\t(\w+): (.*)$", (run / "out.txt").read_text(errors="replace"), re.M))
        numbers = [name for name in ("trial_seed", "test_envs", "hparams_seed", "steps") if name in args]
        args |= {name: ast.literal_eval(args[name]) for name in numbers}
        return args if _job_of(args) else None
    return None


def _fate(run: Path) -> str:
    with suppress(OSError):
        text = (run / "err.txt").read_text(errors="replace")
        if "Traceback" in text:
            return f"failed with {text.strip().splitlines()[-1]}"
    return "is still running, or was killed"
