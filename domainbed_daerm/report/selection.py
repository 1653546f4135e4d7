"""DomainBed's three ways to choose a draw and a step (Gulrajani and Lopez-Paz, 2021), ties included."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .records import env_count

Record = dict[str, Any]
Candidates = list[tuple[float, Record]]  # each with its validation accuracy


def _alone(records: list[Record]) -> list[Record]:
    return [record for record in records if len(record["args"]["test_envs"]) == 1]


def _others(record: Record, env: int) -> list[int]:
    return [other for other in range(env_count(record)) if other != env]


def _training_domain(records: list[Record], env: int) -> Candidates:
    """Every step, by the mean over the training domains' `out` splits."""
    return [(np.mean([r[f"env{other}_out_acc"] for other in _others(r, env)]), r) for r in _alone(records)]


def _oracle(records: list[Record], env: int) -> Candidates:
    """The last step alone, by the test domain's `out` split."""
    return [(r[f"env{env}_out_acc"], r) for r in sorted(_alone(records), key=lambda r: r["step"])[-1:]]


def _leave_one_out(records: list[Record], env: int) -> Candidates:
    """Every step, by the mean over the runs that hold out a second domain, on that domain."""
    candidates = []
    for step in sorted({record["step"] for record in records}):
        at_step = [record for record in records if record["step"] == step]
        pairs = (record for record in at_step if len(record["args"]["test_envs"]) == 2)
        second = {other: r[f"env{other}_in_acc"] for r in pairs for other in r["args"]["test_envs"] if other != env}
        alone = _alone(at_step)
        if len(alone) == 1 and sorted(second) == _others(alone[0], env):
            candidates.append((np.sum([second[other] for other in sorted(second)]) / len(second), alone[0]))
    return candidates


@dataclass(frozen=True)
class Method:
    title: str
    candidates: Callable[[list[Record], int], Candidates]
    needs_pairs: bool = False


METHODS = {
    "training-domain": Method("training-domain validation", _training_domain),
    "leave-one-out": Method("leave-one-domain-out validation", _leave_one_out, needs_pairs=True),
    "oracle": Method("test-domain validation (oracle)", _oracle),
}


def select(records: pd.DataFrame, method: Method) -> pd.DataFrame:
    """One row per dataset, algorithm, trial and test `env`: the chosen draw and step, and its `val` and `test`.

    It is `marked` if any run that the choice was made from is.
    """
    cell = ["dataset", "algorithm", "trial", "env"]
    by_env = records.assign(env=records["test_envs"]).explode("env").dropna(subset=["env"])
    best: dict[tuple[Any, ...], tuple[float, int, Record]] = {}
    for (*key, draw), group in by_env.groupby([*cell, "draw"]):
        if candidates := method.candidates(list(group["record"]), int(key[-1])):
            val, record = max(candidates, key=lambda candidate: candidate[0])  # of equal steps, the first
            if tuple(key) not in best or val >= best[tuple(key)][0]:  # of equal draws, the last
                best[tuple(key)] = val, draw, record
    used = by_env if method.needs_pairs else by_env[by_env["test_envs"].map(len) == 1]
    marked = set(used[used["marked"]][cell].itertuples(index=False, name=None))
    rows = [(*key, draw, val, record, key in marked) for key, (val, draw, record) in best.items()]
    return _as_frame(rows, records)


def select_each_run(records: pd.DataFrame) -> pd.DataFrame:
    """The same for runs of `daerm train` with no search, which may each hold out several domains."""
    rows = []
    for _, run in records.groupby("run"):
        row = max(run.itertuples(), key=lambda row: row.record["val_acc"])
        chosen = row.draw, row.record["val_acc"], row.record, row.marked
        rows += [(row.dataset, row.algorithm, row.trial, env, *chosen) for env in row.test_envs]
    return _as_frame(rows, records)


def _as_frame(rows: list[tuple[Any, ...]], records: pd.DataFrame) -> pd.DataFrame:
    baselines = dict(zip(zip(records["dataset"], records["algorithm"]), records["baseline"]))
    whole = [
        (*row, baselines[row[:2]], r["step"], r[f"env{row[3]}_in_acc"], r["hparams"]) for row in rows for r in [row[6]]
    ]
    columns = ["dataset", "algorithm", "trial", "env", "draw", "val", "record", "marked"]
    return pd.DataFrame(whole, columns=[*columns, "baseline", "step", "test", "hparams"])
