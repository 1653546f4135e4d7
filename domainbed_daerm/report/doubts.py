"""Runs that must not reach a table unmarked. We pool them as collect_results does, but say so."""

import itertools
from collections.abc import Iterator
from typing import Any

import pandas as pd

from ..method.algorithms.registry import registered
from ..settings.declared import ANY_JOB, DECLARED, names_in
from .variants import INCIDENTAL, given_in, name_in

JOB = ["dataset", "algorithm", "trial", "test_envs", "draw"]
_NEVER_SEARCHED = ("freeze_bn", "data_augmentation", "class_balanced", "resnet18", "resnet50_augmix", "vit")
_FLAGS = ("holdout_fraction", "task", "layout", "columns", "env_names")


def doubt_about_run(records: list[dict[str, Any]], is_done: bool) -> str | None:
    steps, planned = [record["step"] for record in records], records[0]["args"].get("steps")
    gaps = [b - a for a, b in itertools.pairwise(steps)]
    if not is_done:
        return f"is unfinished, and counts up to step {steps[-1]}"
    every = records[0]["args"].get("checkpoint_freq")
    every = every if isinstance(every, int) else max(gaps[:1], default=0)
    is_even = set(gaps[:-1]) <= {every} and all(gap <= every for gap in gaps[-1:])
    if steps[0] != 0 or not is_even or (isinstance(planned, int) and steps[-1] != planned - 1):
        return "is marked done but lacks records, as after `delete_incomplete` on a live sweep. Delete it and relaunch"
    return None


def doubts_about_pooling(runs: pd.DataFrame) -> Iterator[tuple[list[str], str]]:
    """`runs` has a record of each. Gives the runs concerned, and the reason."""
    for _, same in runs.groupby(JOB):
        if len(same) > 1:
            yield list(same["run"]), f"{' and '.join(same['run'])} are the same job, and are pooled. Keep just one."
    for (dataset, algorithm), group in runs.groupby(["dataset", "algorithm"]):
        records = list(group["record"])
        flags = [f"--{name}" for name in _FLAGS if _differ(r["args"].get(name) for r in records)]
        if names := flags + _other_settings(algorithm, group):
            yield (
                list(group["run"]),
                f"The runs of {algorithm} on {dataset} differ in {', '.join(names)}, and are pooled.",
            )
    firsts = {(row.dataset, row.algorithm): row.record for row in runs.itertuples()}
    for (dataset, algorithm, baseline), group in runs.groupby(["dataset", "algorithm", "baseline"]):
        if (theirs := firsts.get((dataset, baseline))) and (names := _unlike(firsts[dataset, algorithm], theirs)):
            yield (
                list(group["run"]),
                f"{algorithm} and its baseline {baseline} on {dataset} differ in {', '.join(names)}.",
            )


def _unlike(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    """What was given to one of two runs, and makes it another task or budget."""
    flags = [name for name in ("steps", "epochs", *_FLAGS[:-1]) if ours["args"].get(name) != theirs["args"].get(name)]
    a, b = (given_in(record["args"]) for record in (ours, theirs))
    shared = {*names_in(ANY_JOB), *_NEVER_SEARCHED, "batch_size"} - INCIDENTAL
    return [f"--{name}" for name in flags] + sorted(name for name in shared if a.get(name) != b.get(name))


def _other_settings(algorithm: str, runs: pd.DataFrame) -> list[str]:
    """The settings in which runs differ although no search explains it: as when they are of two releases."""
    kind, fixed = registered().get(name_in(algorithm)), {*names_in(ANY_JOB), *_NEVER_SEARCHED}
    fixed |= {name for name, setting in kind.declared().items() if not setting.draw} if kind else set()
    # Draw 0 is the defaults in every trial. Any other draw is the same for all test domains of its trial.
    draws = [group for _, group in runs.groupby([runs["draw"], runs["trial"].where(runs["draw"] > 0, 0)])]
    differing = set()
    for group in [runs, *draws]:
        tables = [
            {name: DECLARED[name].default for name in ("backbone", "image_size")} | r["hparams"]
            for r in group["record"]
        ]
        names = fixed if group is runs else set().union(*tables)
        differing |= {name for name in names - INCIDENTAL if _differ(t[name] for t in tables if name in t)}
    return sorted(differing)


def _differ(values: Any) -> bool:
    first, *others = [*values] or [None]
    return any(value != first for value in others)
